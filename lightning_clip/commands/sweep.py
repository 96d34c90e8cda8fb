"""sweep: a grid over one method's settings."""

from copy import copy

from lightning_clip import pipeline
from lightning_clip.analysis.sweep import sweep
from lightning_clip.config.method_settings import method_class
from lightning_clip.config.run import Config
from lightning_clip.files import check_writable
from lightning_clip.methods.base import Method
from lightning_clip.report import tracking
from lightning_clip.report.sweep.files import write_sweep
from lightning_clip.report.sweep.terminal import print_sweep
from lightning_clip.report.sweep.tracking import log_sweep


def run(config: Config) -> None:
    options = config.sweep
    points = options.points(config.settings.get(options.method, {}))
    methods = [method_class(options.method)(**settings) for settings in points]
    folder = config.output_dir / "sweep"
    check_writable(folder, "output_dir")
    tracking.check(config)
    test = config.data.evaluate == "test"
    checked = methods if test else list(map(_without_val, methods))
    data = pipeline.encode(config, checked, ["val", "test"] if test else ["val"])
    if data is None:
        return
    result = sweep(data, options.method, methods, list(options.grid), options.folds, test)
    write_sweep(result, folder)
    log_sweep(result, config, folder)
    print_sweep(result, folder)


def _without_val(method: Method) -> Method:
    """Val is encoded anyway and held out in folds, so a pool may hold it even if it is scored."""
    if "val" in method.pool and "captions" not in method.uses:  # only a pool gets captions
        method = copy(method)
        method.pool = tuple(split for split in method.pool if split != "val")
    return method
