"""The main job: images -> shards -> embeddings and captions -> fitted methods -> results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_clip.analysis.evaluate import evaluate
from lightning_clip.classifier import Classifier
from lightning_clip.config.method_settings import make_method
from lightning_clip.config.run import Config
from lightning_clip.data.prepare import prepare
from lightning_clip.encoded import Encoded, Run
from lightning_clip.encoding import ImageEmbeddings
from lightning_clip.methods.base import Method
from lightning_clip.methods.prompts import Prompts
from lightning_clip.models import hardware
from lightning_clip.models.backbone import load_backbone
from lightning_clip.models.classifier import score
from lightning_clip.models.ranks import Ranks, single_device_trainer
from lightning_clip.models.text import TextEmbedder, check_lengths
from lightning_clip.outputs import check_output_dir, save_run
from lightning_clip.report import tracking


@dataclass(frozen=True)
class Results:
    run: Run
    metrics: dict[str, Any]  # the content of metrics.json
    classifiers: dict[str, Classifier]


def predict(config: Config) -> Results | None:
    """Score the config's methods and save the results. Ranks other than 0 get None."""
    check_output_dir(config.output_dir)
    tracking.check(config)
    methods = {name: make_method(name, config.settings.get(name, {})) for name in config.methods}
    split = config.data.evaluate

    data = encode(config, list(methods.values()), [split])
    if data is None:
        return None

    trainer = single_device_trainer(config.trainer)
    scores = {}
    for name, method in methods.items():
        method.fit(data.prompts, data.pool(method))
        scores[name] = score(method, data.queries(method, split), trainer)

    run = Run(_resolved(config, data, methods), data, methods, scores)
    results = Results(run, evaluate(run), {name: Classifier.of(run, name) for name in methods})
    save_run(run, results.metrics, results.classifiers)
    tracking.log_run(run, results.metrics)
    return results


def encode(config: Config, methods: Sequence[Method], splits: Iterable[str]) -> Encoded | None:
    """Encode `splits` and the methods' pools, on every device. Ranks other than 0 get None."""
    dataset = prepare(config, methods, splits)
    captioned = _captioned_splits(methods, config.data.evaluate)
    with Ranks(config) as ranks:
        if captioned:
            from lightning_clip import captioning  # transformers' models take seconds to import

            captioning.check(config)
        backbone = load_backbone(config.model, config.cache_dir)
        check_lengths(dataset.task.all_texts(), backbone)
        prompts = Prompts(dataset.task, TextEmbedder(backbone, config.cache_dir, ranks.device))

        images = ImageEmbeddings(config, backbone, ranks)
        images.fill(dataset.table)
        if not (ranks.is_first or captioned):
            return None
        table, embeddings, skipped = images.read(dataset.table)
        data = Encoded(
            table,
            embeddings,
            prompts,
            dataset.train_counts,
            partial(images.picture, table),
            skipped,
            seed=config.seed,
            weights=backbone.weights,
        )
        if captioned:
            rows = data.rows(captioned)
            captions = captioning.caption(config, table, rows, embeddings, prompts, ranks)
            data = replace(data, captions=captions)
        return data if ranks.is_first else None


def _captioned_splits(methods: Sequence[Method], evaluated: str) -> set[str]:
    pools = {split for method in methods if "captions" in method.uses for split in method.pool}
    return pools | {evaluated for method in methods if "test captions" in method.uses}


def _resolved(config: Config, data: Encoded, methods: dict[str, Method]) -> Config:
    """The config with everything that the run filled in or chose."""
    trainer = config.trainer.model_copy(update={"precision": hardware.precision(config.trainer)})
    settings = config.settings | {name: method.settings() for name, method in methods.items()}
    return config.model_copy(update={"task": data.task, "settings": settings, "trainer": trainer})
