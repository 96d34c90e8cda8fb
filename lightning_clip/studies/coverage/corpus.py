"""Streaming the captions of a corpus, and counting whole words and phrases in them."""

import gzip
import json
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_clip.data.locations import SHARD_SUFFIXES, expand
from lightning_clip.data.shards.index import check_end, members_of
from lightning_clip.data.tables import find_column
from lightning_clip.utils.console import progress
from lightning_clip.utils.errors import UserError, some, suggest

KINDS = {"*.txt": (".txt", ".txt.gz"), "*.parquet": (".parquet",), "*.tar": SHARD_SUFFIXES}
BLOCK = 4 * 2**20  # characters of text in a batch
ROWS = 2**15  # captions in a batch from Parquet or shards
MAX_CAPTION = 2**20
USUAL_COLUMNS = ("caption", "text")

_BREAK = "\0"  # between captions, so that no phrase spans two
_TOKEN = re.compile(rf"[^\W_]+|{_BREAK}")
_GAP = "[^a-z0-9]"  # holds every character that ends a word
_MAX_PATTERN = 30_000  # characters; a far larger automaton outgrows its memory, and is no faster


def corpus_files(location: Path) -> list[Path]:
    """The files behind a name, a pattern or a folder. They must be of one kind."""
    if location.is_dir():
        files = sorted(path for path in location.rglob("[!.]*") if _kind(path) and path.is_file())
    else:
        files = expand(location)[1]
    kinds = {_kind(path) for path in files}
    if not files or None in kinds:
        where = next((path for path in files if not _kind(path)), location)
        raise UserError(
            f"{where} holds no captions in a known format. Set coverage.corpus to .txt or .txt.gz "
            "files with one caption a line, .parquet files, or .tar shards."
        )
    if len(kinds) > 1:
        raise UserError(
            f"{location} has {some(sorted(map(str, kinds)))} files, which may repeat each other's "
            f"captions. Set coverage.corpus to a pattern for one kind, as in DIR/{kinds.pop()}."
        )
    return files


def read_captions(files: list[Path], field: str | None) -> Iterator[pa.Array]:
    """Batches of captions that are not empty."""
    with progress("Reading captions", None, " captions", unit_scale=True, delay=2) as bar:
        for number, path in enumerate(files, start=1):
            bar.set_postfix_str(f"file {number:,} of {len(files):,}", refresh=False)
            try:
                for captions in _batches(path, field):
                    bar.update(len(captions))
                    yield captions.filter(pc.greater(pc.binary_length(captions), 0))
            except (OSError, EOFError, zlib.error, tarfile.TarError, pa.ArrowException) as error:
                cause = " ".join(str(error).split())
                raise UserError(f"Cannot read {path}: {cause}. Copy it again.") from error


def _kind(path: Path) -> str | None:
    return next((kind for kind, ends in KINDS.items() if path.name.lower().endswith(ends)), None)


def _opener(path: Path) -> Any:
    return gzip.open if path.name.lower().endswith("gz") else open


def _batches(path: Path, field: str | None) -> Iterator[pa.Array]:
    if _kind(path) == "*.txt":
        yield from _lines(path)
    elif _kind(path) == "*.parquet":
        yield from _column(path, field)
    else:
        captions = _shard_captions(path, field)
        while batch := list(islice(captions, ROWS)):
            yield pa.array(batch, pa.large_string())


def _lines(path: Path) -> Iterator[pa.Array]:
    with _opener(path)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        while block := file.read(BLOCK):
            rest = file.readline(MAX_CAPTION)
            if len(rest) == MAX_CAPTION or "\0" in block:
                raise UserError(
                    f"{path} is binary, UTF-16, or has a line of over {MAX_CAPTION:,} characters. "
                    "Save it as UTF-8 with one caption a line."
                )
            yield pc.split_pattern(pa.array([block + rest]), "\n").flatten()


def _column(path: Path, field: str | None) -> Iterator[pa.Array]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        columns = file.schema_arrow.names
        wanted = [field] if field else USUAL_COLUMNS
        column = next(filter(None, (find_column(columns, name) for name in wanted)), None)
        if column is None:
            raise UserError(
                f"{path} has no column {wanted[0]!r}. {suggest(wanted[0], columns)} "
                "Set coverage.caption_field."
            )
        for batch in file.iter_batches(ROWS, columns=[column], use_threads=False):
            captions = batch[column]
            if pa.types.is_list(captions.type) or pa.types.is_large_list(captions.type):
                captions = captions.flatten()  # several captions for each image
            yield captions.cast(pa.large_string())


def _shard_captions(path: Path, field: str | None) -> Iterator[str]:
    suffix = ".json" if field else ".txt"
    found = False
    with _opener(path)(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for entry in members_of(tar):
            member = entry["data"]
            if member.isreg() and member.name.endswith(suffix):
                if member.size > MAX_CAPTION:
                    raise UserError(f"{path}: {member.name!r} is too long to be a caption.")
                text = tar.extractfile(member).read().decode(errors="replace")  # type: ignore[union-attr]
                for caption in _field(text, field, f"{path}: {member.name}") if field else [text]:
                    found = True
                    yield caption
        check_end(file, tar.offset)
    if not found:
        missing = f"JSON field {field!r}" if field else "txt member"
        raise UserError(
            f"{path}: no sample has a {missing}. Set coverage.caption_field to the captions' field."
        )


def _field(text: str, field: str, source: str) -> list[str]:
    try:
        value = json.loads(text).get(field)
    except (ValueError, AttributeError) as error:
        raise UserError(f"{source} is not a JSON object. Pack the shard again.") from error
    captions = value if isinstance(value, list) else [value]
    # JSON can spell half of a surrogate pair, which Arrow refuses.
    return [c.encode(errors="replace").decode() for c in captions if isinstance(c, str)]


def words_of(text: str) -> tuple[str, ...]:
    """Lower-case runs of letters and digits."""
    return tuple(_TOKEN.findall(text.lower()))


def count_terms(terms: Sequence[str], batches: Iterable[pa.Array]) -> tuple[list[int], int]:
    """How often each term occurs, and the number of captions.

    Few captions hold any term. An automaton finds those that may, and only they are split.
    """
    phrases = [words_of(term) for term in terms]
    wanted, lengths = set(phrases), {len(phrase) for phrase in phrases}
    options = "|".join(f"{_GAP}+".join(phrase) for phrase in sorted(wanted))
    pattern = f"(?:^|{_GAP})(?:{options})(?:$|{_GAP})"
    counts: Counter[tuple[str, ...]] = Counter()
    total = 0
    for captions in batches:
        total += len(captions)
        if len(pattern) <= _MAX_PATTERN:
            captions = captions.filter(
                pc.match_substring_regex(captions, pattern, ignore_case=True)
            )
        words = words_of(_BREAK.join(captions.to_pylist()))
        for length in lengths:
            runs = zip(*(islice(words, start, None) for start in range(length)), strict=False)
            counts.update(filter(wanted.__contains__, runs))
    return [counts[phrase] for phrase in phrases], total
