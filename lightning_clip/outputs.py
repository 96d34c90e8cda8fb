"""The output folder. Earlier results stay whole until the new ones are."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_clip.classifier import Classifier
from lightning_clip.config.load import dump_config
from lightning_clip.encoded import Run
from lightning_clip.errors import UserError
from lightning_clip.files import PARTIAL, check_writable
from lightning_clip.report.predict.files import write_results

HEADER = "# The resolved config of a lightning_clip run. Pass it to --config to repeat the run.\n"


def check_output_dir(folder: Path) -> None:
    """Fail now, and not after encoding, if results cannot go there."""
    config = folder / "config.yaml"
    if config.exists() and not config.read_bytes().startswith(HEADER.rstrip().encode()):
        raise UserError(f"{config} is not from a run, and would be lost. Set another output_dir.")
    check_writable(folder, "output_dir")


def save_run(run: Run, metrics: dict[str, Any], classifiers: Mapping[str, Classifier]) -> None:
    folder = run.config.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(PARTIAL, ".", folder) as name:
        staged = Path(name)
        write_results(run, metrics, staged)
        (staged / "config.yaml").write_text(HEADER + dump_config(run.config), "utf-8")
        for method, classifier in classifiers.items():
            classifier.save(staged / "classifiers" / method)
        _move_in(staged, folder)


def _move_in(staged: Path, folder: Path) -> None:
    """Renames only, which need no space. While metrics.json is there, the files are of one run."""
    (folder / "classifiers").mkdir(exist_ok=True)
    files = sorted(
        (path for path in staged.iterdir() if path.is_file()),
        key=lambda p: p.name == "metrics.json",
    )
    (folder / "metrics.json").unlink(missing_ok=True)
    for classifier in list((staged / "classifiers").iterdir()):
        target = folder / "classifiers" / classifier.name
        if target.exists():
            target.rename(staged / f"replaced-{classifier.name}")
        classifier.rename(target)
    for path in files:
        path.replace(folder / path.name)
