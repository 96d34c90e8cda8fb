"""The record of what we wrote in a folder. Nothing else is ever replaced, moved or deleted."""

import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

from filelock import FileLock

from lightning_clip.utils.digests import digest_content, read_note, write_note
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.files import would_be_lost
from lightning_clip.utils.versions import PREFIX, RECORD_VERSION

RECORDS = ".lightning_clip"
RECORD = f"{RECORDS}/record.json"
EARLIER = "earlier_runs"
LABELLING = "labelling"  # tables to fill in. They are on no record, since they become the user's.
LAST = "metrics.json"  # leaves first and arrives last: while it is there, its part is whole
CONFIG_HEADER = "# The resolved config of a lightning_clip run."

Files = Mapping[str, Sequence[str]]
"""For each part, the files that it may have, as paths from the output folder."""


def in_folder(part: str, *names: str) -> dict[str, list[str]]:
    """The `Files` of a part that has a folder of its name."""
    return {part: [f"{part}/{name}" for name in names]}


@dataclass(frozen=True)
class Part:
    """Files that are written together, such as a diagnosis or one classifier."""

    about: dict[str, str]  # hashes of what it was made from
    files: dict[str, list[str]]  # path from the folder -> its hash; two while it is being replaced
    is_adopted: bool = False  # found without a record, so the user may have edited it before


def part_of(folder: Path, names: Iterable[str], about: dict[str, str]) -> Part:
    return Part(about, {name: [digest_content(folder / name)] for name in names})


def read_record(folder: Path) -> dict[str, Part] | None:
    """The parts that are still there, by name. None if the record is missing or damaged."""
    if not (folder / RECORD).is_file() or (record := read_note(folder / RECORD)) is None:
        return None
    if record["version"] != RECORD_VERSION:
        raise UserError(f"{folder} was written by a later release. Upgrade lightning_clip.")
    parts = {name: Part(**part) for name, part in record["parts"].items()}
    return {name: part for name, part in parts.items() if _present(folder, part)}


def _write_record(folder: Path, parts: dict[str, Part]) -> None:
    listed = {name: asdict(part) for name, part in parts.items()}
    write_note(folder / RECORD, {"version": RECORD_VERSION, "parts": listed})


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Keep other runs out, and yield an empty place for new files on the folder's own disk."""
    staged = folder / RECORDS / "staged"
    staged.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / RECORDS / "lock"):
        shutil.rmtree(staged, ignore_errors=True)  # a killed run's
        staged.mkdir()
        try:
            yield staged
        finally:
            shutil.rmtree(staged, ignore_errors=True)


@dataclass
class Folder:
    path: Path
    parts: dict[str, Part]

    def theirs(self, names: Iterable[str]) -> Path | None:
        """The first thing of the user's that stands in the way of writing these files."""
        hashes = {name: known for p in self.parts.values() for name, known in p.files.items()}
        for name in names:
            for above in reversed(Path(name).parents[:-1]):
                if (path := self.path / above).is_symlink() or path.is_file():
                    return path
            path = self.path / name
            if path.is_symlink() or (path.exists() and not _is_one_of(path, hashes.get(name))):
                return path
        return None

    def check(self, names: Iterable[str], option: str) -> None:
        if path := self.theirs([*names, f"{EARLIER}/{RECORDS}"]):
            raise would_be_lost(path, option)

    def set_aside(self, names: Collection[str]) -> Path:
        """Move these parts into a new numbered folder, and return that."""
        target = next(p for n in count(1) if not (p := self.path / EARLIER / str(n)).exists())
        _write_record(target, {name: self.parts[name] for name in names})
        files = [file for name in names for file in _present(self.path, self.parts.pop(name))]
        for file in sorted(files, key=lambda file: file != LAST):
            self._move(file, self.path, target)
            for above in Path(file).parents[:-1]:
                with suppress(OSError):  # it is not empty
                    (self.path / above).rmdir()
        return target

    def move_in(self, staged: Path, new: dict[str, Part]) -> None:
        """Renames only, which need no space. A kill at any moment leaves every file on record."""
        old = {name: self.parts[name] for name in new if name in self.parts}
        _write_record(self.path, self.parts | new | {n: _either(old[n], new[n]) for n in old})
        arriving = [file for part in new.values() for file in part.files]
        for file in (file for part in old.values() for file in part.files):
            if file == LAST or file not in arriving:
                (self.path / file).unlink(missing_ok=True)
        for file in sorted(arriving, key=lambda file: file == LAST):
            self._move(file, staged, self.path)
        self.parts |= new
        _write_record(self.path, self.parts)

    @staticmethod
    def _move(name: str, source: Path, target: Path) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)


def _present(folder: Path, part: Part) -> list[str]:
    return [name for name in part.files if (folder / name).exists()]


def _is_one_of(path: Path, hashes: list[str] | None) -> bool:
    return hashes is not None and path.is_file() and digest_content(path) in hashes


def _either(old: Part, new: Part) -> Part:
    names = old.files | new.files
    return replace(old, files={n: old.files.get(n, []) + new.files.get(n, []) for n in names})


def our_entries(folder: Path, names: Collection[str]) -> set[str]:
    """Which of a folder's entries are results or a cache of ours, and so no part of a dataset."""
    ours = {name for name in names if name.startswith(PREFIX)}
    if (folder / RECORDS).is_dir() or not _UNRECORDED_ENTRIES.isdisjoint(names):
        recorded = {name: list(part.files) for name, part in (read_record(folder) or {}).items()}
        if parts := recorded or unrecorded_files(folder):
            ours |= {Path(file).parts[0] for files in parts.values() for file in files}
            ours |= {EARLIER, LABELLING, "wandb"}
    return ours


# What 0.1.0 and 0.2.0 wrote, which kept no record, and words from the start of each text file.
# This is history: a new file needs no line here.
_FIGURES = ("words", "rivalry", "pca", "modality_gap", "distance_from_mean", "mahalanobis")
_UNRECORDED = {
    "results": [
        *("config.yaml", "metrics.json", "predictions.parquet", "report.html"),
        *("left_out.csv", "copies.csv"),
    ],
    "table": ["table.csv", "table.md", "table.tex"],
    **in_folder("sweep", "sweep.json", "sweep.parquet", "curves.pdf", "curves.png"),
    **in_folder("coverage", "coverage.json", "coverage.csv", "coverage.pdf", "coverage.png"),
    **in_folder(
        "diagnose", "diagnose.html", *(f"{n}.{s}" for n in _FIGURES for s in ("json", "pdf", "png"))
    ),
}
_UNRECORDED_ENTRIES = {Path(file).parts[0] for files in _UNRECORDED.values() for file in files}
_MARKS = {
    "config.yaml": CONFIG_HEADER,
    "metrics.json": '"format_version": ',
    "report.html": " · lightning_clip</title>",
    "left_out.csv": '"key","reason","format_version"',
    "copies.csv": '"picture","key","split","format_version"',
    "classifier.json": '"version": ',
    "diagnose.html": '<meta name="format_version"',
    "sweep.json": '{"format_version": ',
    "coverage.json": '{"format_version": ',
    "table.csv": ',"format_version"',
    "table.md": "<!-- format_version: ",
    "table.tex": "% format_version: ",
}


def unrecorded_files(folder: Path) -> dict[str, list[str]]:
    """Our files in a folder without a record. A part counts if one of its files has our mark."""
    candidates = dict(_UNRECORDED)
    for path in folder.glob("classifiers/*/"):
        part = f"classifiers/{path.name}"
        candidates |= in_folder(part, "classifier.json", "tensors.safetensors")
    found = {}
    for part, names in candidates.items():
        marks = {name: _has_mark(folder / name) for name in names if (folder / name).is_file()}
        if any(marks.values()):
            found[part] = [name for name, mark in marks.items() if mark is not False]
    return found


def _has_mark(path: Path) -> bool | None:
    """None for a kind of file that has no mark."""
    if path.name not in _MARKS:
        return None
    with path.open("rb") as file:
        return _MARKS[path.name].encode() in file.read(4096)
