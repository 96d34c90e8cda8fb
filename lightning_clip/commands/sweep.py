"""sweep: a grid over one method's settings."""

from lightning_clip import pipeline
from lightning_clip.analysis.sweep import sweep
from lightning_clip.config.method_settings import method_class
from lightning_clip.config.run import Config
from lightning_clip.data.prepare import refuse_leaks
from lightning_clip.outputs import check_output, saving
from lightning_clip.report import tracking
from lightning_clip.report.sweep.files import write_sweep
from lightning_clip.report.sweep.terminal import print_sweep
from lightning_clip.report.sweep.tracking import log_sweep


def run(config: Config) -> None:
    options = config.sweep
    points = options.points(config.settings.get(options.method, {}))
    methods = [method_class(options.method)(**settings) for settings in points]
    refuse_leaks(methods, "test")  # val is held out in folds, so a pool may hold it
    check_output(config, ["sweep"])
    tracking.check(config)
    test = config.data.evaluate == "test"
    data = pipeline.encode(config, methods, ["val", "test"] if test else ["val"])
    if data is None:
        return
    result = sweep(data, options.method, methods, list(options.grid), options.folds, test)
    with saving(config, ["sweep"], data) as (config, staged):
        write_sweep(result, staged / "sweep")
    folder = config.output_dir / "sweep"
    log_sweep(result, config, folder)
    print_sweep(result, folder)
