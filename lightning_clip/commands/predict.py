"""Score methods by group, and save the results and classifiers."""

from lightning_clip.config.run import Config
from lightning_clip.pipeline import predict
from lightning_clip.report.predict.terminal import print_results


def run(config: Config) -> None:
    if (results := predict(config)) is not None:
        print_results(results.run, results.metrics)
