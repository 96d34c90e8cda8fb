"""compare: `predict` for each config and seed, and then the table of `collect`."""

import inspect
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_clip import __version__, pipeline
from lightning_clip.config.run import SPEED_OPTIONS, Config
from lightning_clip.data.dataset import Dataset
from lightning_clip.methods.registry import method_class
from lightning_clip.models.backbone import Backbone
from lightning_clip.report.folder import check_folder, check_output, digest_rows
from lightning_clip.report.results import run_files
from lightning_clip.studies.collect import command as collect
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import (
    digest_content,
    digest_json,
    read_note,
    stamp,
    write_note,
)
from lightning_clip.utils.errors import GateError, UserError, some
from lightning_clip.utils.ownership import RECORDS

FINISHED = f"{RECORDS}/finished"  # in a run's folder: a hash of its inputs and its results
RESULTS = ("metrics.json", "config.yaml", "predictions.parquet")  # what `collect` reads
NOT_HASHED: dict[str, Any] = dict.fromkeys(["seed", "output_dir", "wandb"], True) | {
    "data": set(SPEED_OPTIONS)
}


@dataclass(frozen=True)
class Job:
    """One config with one seed."""

    config: Config
    backbone: Backbone
    inputs: str  # a hash of what its results depend on

    @property
    def folder(self) -> Path:
        return self.config.output_dir

    @property
    def name(self) -> str:
        return self.folder.name

    def has_passed(self) -> bool:
        """By its saved results, which an earlier command may have made."""
        metrics = self.folder / "metrics.json"
        return not self.config.gate.methods or json.loads(metrics.read_bytes())["gate"]["passed"]

    def state(self) -> str:
        paths = [self.folder / name for name in RESULTS]
        return digest_json([self.inputs, *(p.is_file() and digest_content(p) for p in paths)])


def run(configs: list[Config], seeds: list[int] | None, output: Path, rerun: bool) -> None:
    """Each run gets the folder output/CONFIG-seedN. Without `seeds`, a config keeps its own."""
    if not all(0 <= seed < 2**63 for seed in seeds or ()):
        raise UserError("--seeds takes whole numbers from 0, as in --seeds 0 1 2.")
    check_folder(output, collect.FILES)
    jobs = list(_checked_jobs(configs, seeds, output.resolve()))
    # Decided before the first run, so that all ranks decide alike.
    waiting = [job for job in jobs if rerun or read_note(job.folder / FINISHED) != job.state()]
    if len(waiting) < len(jobs):
        done = len(jobs) - len(waiting)
        log.info("%d of %d runs are finished already. --rerun repeats them.", done, len(jobs))

    failed, unsaved, is_first_rank = [], set(), True
    for number, job in enumerate(waiting, start=1):
        log.info("Run %d of %d: %s", number, len(waiting), job.name)
        unsaved.add(job.name)
        try:
            if (results := pipeline.predict(job.config, job.backbone, labelling=False)) is None:
                is_first_rank = False
                continue
            unsaved.remove(job.name)
            results.raise_failures()  # of single methods; the others' results are saved
            write_note(job.folder / FINISHED, job.state())
        except Exception as error:
            is_bug = not isinstance(error, UserError | OSError)
            log.error("%s failed: %s", job.name, error, exc_info=is_bug)
            failed.append(job.name)
        results = None  # its embeddings may be large

    if is_first_rank and (folders := [job.folder for job in jobs if job.name not in unsaved]):
        collect.run(folders, output)
    if failed:
        raise UserError(
            f"{len(failed)} of {len(jobs)} runs failed, in whole or in part: {some(failed)}. "
            "The causes are above. Run the command again, which repeats only these."
        )
    if is_first_rank and (beyond := [job.name for job in jobs if not job.has_passed()]):
        log.error("The gate failed in %s. Each run's report.html says why.", some(beyond))
        raise GateError


def _checked_jobs(configs: list[Config], seeds: list[int] | None, output: Path) -> Iterator[Job]:
    backbones: dict[str, Backbone] = {}
    for name, config in _by_name(configs).items():
        if config.find_groups == "auto":  # they differ by run, so the table has none
            report = config.report.model_copy(update={"find_groups": False})
            config = config.model_copy(update={"report": report})
        runs = [
            config.model_copy(update={"seed": seed, "output_dir": output / f"{name}-seed{seed}"})
            for seed in dict.fromkeys(seeds or [config.seed])
        ]
        model = config.model.model_dump_json()
        log.info("Checking %s", name)
        try:
            listed, backbone = pipeline.check(runs[0], backbones.get(model))
        except UserError as error:
            raise UserError(f"{config.file}: {error}") from error
        backbones[model] = backbone
        inputs = _inputs(config, listed, backbone)
        for seeded in runs:
            check_output(seeded, run_files([]))
            yield Job(seeded, backbone, f"{inputs} {seeded.seed}")


def _by_name(configs: list[Config]) -> dict[str, Config]:
    """By their files' names. Namesakes also get their folders'."""
    files = {config.file or Path("run"): config for config in configs}
    stems, named = Counter(file.stem for file in files), {}
    for file, config in files.items():
        name = file.stem if stems[file.stem] == 1 else f"{file.parent.name}-{file.stem}"
        if name in named:
            raise UserError(f"{file}: another config's runs would share its folder. Rename one.")
        named[name] = config
    return named


def _inputs(config: Config, listed: Dataset, backbone: Backbone) -> str:
    """The options, the labels, the image files, the weights and the code of the methods."""
    images = map(Path, listed.table.get("_path", ()))
    plug_ins = [inspect.getfile(method_class(name)) for name in config.methods if "." in name]
    return digest_json(
        [
            __version__,
            config.model_dump(mode="json", exclude=NOT_HASHED),
            listed.task.model_dump(mode="json"),
            digest_rows(listed.table),
            [stamp(path) for path in images if path.exists()],
            backbone.identity,
            [digest_content(Path(file)) for file in plug_ins],
        ]
    )
