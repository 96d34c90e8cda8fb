"""The output folder: which one a job gets, and what becomes of the results that it holds.

A folder holds parts: `results`, each classifier, each study, and the `table` of `collect`. Each is
on record with hashes of what it was made from, and these decide whether it stays beside a new one.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import yaml

from lightning_clip.config.load import SHIPPED
from lightning_clip.config.run import SPEED_OPTIONS, Config
from lightning_clip.config.section import Section
from lightning_clip.data.locations import public
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import digest_json
from lightning_clip.utils.files import check_writable
from lightning_clip.utils.ownership import (
    RECORDS,
    Files,
    Folder,
    Part,
    locked,
    part_of,
    read_record,
    unrecorded_files,
)

if TYPE_CHECKING:  # coverage and collect run without torch
    from lightning_clip.embedding.encoded import Encoded

About = dict[str, str]
"""Hashes by kind, such as `data` or `labels val`. A kind that only one side has is not compared."""

OTHER_JOB = {"config", "data", "model"}  # it does not get the same default folder
OTHER_RUN = {"data", "model", "images", "weights"}  # it never shares a folder
EDITS = {"task", "labels"}  # the same job, tried again: it replaces its own results
UNKNOWN = "unknown"

SOURCE = {"root", "dataset", "metadata", "embeddings", "row_column", "file_column", "label_column"}
NOT_COMPARED = {
    "prediction_columns",
    "more_labels",
    "url",
    "evaluate",
    "max_per_group",
    "skip_unreadable",
    *SPEED_OPTIONS,
}


def check_output(config: Config, parts: Files, uses_model: bool = True) -> None:
    """Fail now, and not after the work, if these parts cannot be saved."""
    about = _about_job(config, uses_model)
    _check_early(_choose(config, parts, about), parts, about, "output_dir")


@contextmanager
def saving(
    config: Config, parts: Files, data: "Encoded | None" = None, uses_model: bool = True
) -> Iterator[tuple[Config, Path]]:
    """Yield the config with the folder that was chosen, and a place to write the parts to.

    They move into the folder if the block succeeds.
    """
    about = _about_job(config, uses_model) | (_about_data(config, data) if data else {})
    while True:
        path = _choose(config, parts, about)
        with locked(path) as staged:
            if path != _choose(config, parts, about):  # another run was quicker
                continue
            yield config.model_copy(update={"output_dir": path}), staged
            _commit(_open(path), staged, parts, about, "output_dir")
        if path != config.output_dir:
            log.warning("%s holds other results, so these are in %s.", config.output_dir, path)
        return


def check_folder(path: Path, parts: Files) -> None:
    """As `check_output`, for parts that belong to no one run."""
    _check_early(path, parts, {}, "--output")


@contextmanager
def saving_in(path: Path, parts: Files) -> Iterator[Path]:
    """As `saving`, for parts that belong to no one run."""
    with locked(path) as staged:
        yield staged
        _commit(_open(path), staged, parts, {}, "--output")


def _choose(config: Config, parts: Files, about: About) -> Path:
    """output_dir if it was set. Else the first of NAME, NAME-2, ... that is this job's or free."""
    first = config.output_dir
    if "output_dir" in config.model_fields_set:
        return first

    def is_usable(path: Path) -> bool:
        folder = _open(path)
        if folder.parts:
            return not any(_differences(part, about) & OTHER_JOB for part in folder.parts.values())
        return not (path.is_file() or folder.theirs(_flat(parts)))

    others = (first.with_name(f"{first.name}-{number}") for number in count(2))
    return next(filter(is_usable, chain([first], others)))


def _check_early(path: Path, parts: Files, about: About, option: str) -> None:
    check_writable(path, option)
    with locked(path) if (path / RECORDS).exists() else nullcontext():
        folder = _open(path)
        foreign = [part for part in folder.parts.values() if _differences(part, about) & OTHER_RUN]
        folder.check([*_flat(parts), *(file for part in foreign for file in part.files)], option)
    for name in _flat(parts):
        check_writable((path / name).parent, option)


def _commit(folder: Folder, staged: Path, parts: Files, about: About, option: str) -> None:
    new = {name: part_of(staged, _written(staged, files), about) for name, files in parts.items()}
    folder.check([*_flat(parts), *(file for part in new.values() for file in part.files)], option)
    if leaving := _leaving(folder, parts, about):
        place = folder.set_aside(leaving)
        log.warning("Earlier results in %s were moved to %s.", folder.path, place)
    folder.move_in(staged, new)


def _leaving(folder: Folder, parts: Files, about: About) -> list[str]:
    """The parts that may neither be replaced nor stay, with the rest of their run."""

    def must_leave(name: str, part: Part) -> bool:
        differences = _differences(part, about)
        if name in parts:
            return part.is_adopted or bool(differences - EDITS)
        # New results define the run. A study that tries other prompts or seeds does not.
        return bool(differences - {"config"} if "results" in parts else differences & OTHER_RUN)

    ours = {name: part for name, part in folder.parts.items() if not folder.theirs(part.files)}
    leaving = [name for name, part in ours.items() if must_leave(name, part)]
    rest = [name for name in parts if name in ours and _differences(ours[name], about)]
    return list(dict.fromkeys(leaving + rest)) if leaving else []


def _differences(part: Part, about: About) -> set[str]:
    shared = part.about.keys() & about.keys()
    return {kind.split()[0] for kind in shared if part.about[kind] != about[kind]}


def _flat(parts: Files) -> list[str]:
    return [file for files in parts.values() for file in files]


def _written(staged: Path, files: Sequence[str]) -> list[str]:
    """All that was written into a part's folder."""
    paths = sorted((staged / files[0]).parent.iterdir())
    return [path.relative_to(staged).as_posix() for path in paths if path.is_file()]


def _about_job(config: Config, uses_model: bool) -> About:
    """What is known before the work."""
    about = _about_options(config) | _about_file(config)
    if not uses_model:  # then it may do without the data, too
        kinds = ["config", "data"] if config.data.root else ["config"]
        about = {kind: about[kind] for kind in kinds if kind in about}
    return about | ({"classes": digest_json(config.task.classes)} if config.task.classes else {})


def _about_options(config: Config) -> About:
    source = {name: public(value) for name, value in _given(config.data, include=SOURCE).items()}
    return {
        "data": digest_json(source),
        "model": digest_json(_given(config.model)),
        "split": digest_json([config.seed, _given(config.data, exclude=SOURCE | NOT_COMPARED)]),
    }


def _about_file(config: Config) -> About:
    """A run's own config.yaml stands for the file that the run came from."""
    file = config.file
    if file == config.output_dir / "config.yaml":
        results = (read_record(config.output_dir) or {}).get("results")
        return {k: v for k, v in results.about.items() if k == "config"} if results else {}
    return {"config": digest_json(file.name if file and file.parent in SHIPPED else file)}


def _about_data(config: Config, data: "Encoded") -> About:
    """Rows are compared only between runs that drew the same sample of the data."""
    options = _given(config.data, exclude={*SOURCE, "url", "prediction_columns", *SPEED_OPTIONS})
    sample = digest_json([config.seed, options])
    about = {
        "classes": digest_json(data.task.classes),
        "task": digest_json(_given(data.task)),
        "weights": digest_json(data.backbone),
        "labels counted": digest_json(data.train_counts.tolist()),  # even if train was not read
    }
    for split, rows in data.table.groupby("split"):
        images = rows.filter(["key", "_digest"])
        about[f"labels {split} {sample}"] = digest_rows(images.join(rows[["label", "attribute"]]))
        if split == config.data.evaluate:
            about[f"images {sample}"] = digest_rows(images)
    return about


def digest_rows(rows: pd.DataFrame) -> str:
    """The same in any order of the rows."""
    return f"{pd.util.hash_pandas_object(rows, index=False, categorize=False).sum():x}"


def _given(section: Section, **selection: Any) -> dict[str, Any]:
    """Without defaults, so that an option which a later release adds changes no hash."""
    return section.model_dump(mode="json", exclude_defaults=True, **selection)


def _open(path: Path) -> Folder:
    parts = read_record(path)
    return Folder(path, _adopt(path) if parts is None else parts)


def _adopt(path: Path) -> dict[str, Part]:
    """The parts of a folder without a record, and what its config.yaml says about them."""
    found = unrecorded_files(path)
    job: About = {}
    saved: dict[str, Any] = {}
    if "config.yaml" in found.get("results", ()):
        job = {"data": UNKNOWN}
        with suppress(ValueError, LookupError, TypeError, yaml.YAMLError):
            saved = yaml.safe_load((path / "config.yaml").read_bytes())
            config = Config(**{name: saved[name] for name in ("data", "task", "model", "seed")})
            job = _about_options(config) | {"task": digest_json(_given(config.task))}
    unknown = job | {"task": UNKNOWN}  # those releases left parts of other runs in place
    abouts = {name: unknown for name in found if "/" not in name} | {"results": job, "table": {}}
    for name in found.keys() - abouts.keys():
        with suppress(OSError, ValueError, LookupError, TypeError):
            own = json.loads((path / name / "classifier.json").read_bytes())
            if name == f"classifiers/{own['method']['name']}":  # else it is the user's copy
                fits = all(own["config"][key] == saved.get(key) for key in ("task", "model"))
                abouts[name] = job if fits else unknown
    return {
        name: replace(part_of(path, files, abouts[name]), is_adopted=True)
        for name, files in found.items()
        if name in abouts
    }
