"""One Parquet or Arrow file of a Hugging Face dataset, read a few rows at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_clip.data.layouts import ARROW
from lightning_clip.data.locations import suffix_of
from lightning_clip.data.shards.in_place import OnRead
from lightning_clip.data.shards.packing import cached_copies
from lightning_clip.data.tables import as_text, frame_of, is_label_like
from lightning_clip.utils.digests import stamp
from lightning_clip.utils.errors import UserError

IMAGE_COLUMNS = frozenset({"image", "img", "image_bytes", "jpg", "jpeg", "png", "webp"})
BYTES = (pa.binary(), pa.large_binary())
ROWS_AT_ONCE = 32
BUFFER_BYTES = 2**20  # without a buffer, Parquet is read by whole row groups
STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


class ColumnarFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_arrow = suffix_of(path.name) == ARROW
        with self._naming_damage():
            if self.is_arrow:
                with pa.memory_map(str(path)) as file:
                    self.schema = _open_stream(file).schema
            else:
                self.schema = pq.read_schema(path)
            described = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features") or {}
        self.features: dict[str, Any] = {k: v for k, v in features.items() if isinstance(v, dict)}

    def image_columns(self, chosen: str) -> list[str]:
        """Image features, and in other programs' files what looks like one or is `chosen`."""
        found = []
        for field in self.schema:
            feature = self.features.get(field.name, {}).get("_type")
            if pa.types.is_struct(field.type):
                is_image = feature in ("Image", None) and "bytes" in field.type.names
            else:
                is_image = field.type in BYTES and field.name.lower() in {
                    *IMAGE_COLUMNS,
                    chosen.lower(),
                }
            found += [field.name] * is_image
        return found

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        """For each ClassLabel column."""
        return {
            name: list(map(str, feature["names"]))
            for name, feature in self.features.items()
            if feature.get("_type") == "ClassLabel"
            and feature.get("names")
            and name in self.schema.names
        }

    def cells(self, images: str) -> tuple[pd.Series, pd.DataFrame]:
        """The path in each cell of `images`, if any, and the other columns. All are text."""
        kind = self.schema.field(images).type
        names = [field.name for field in self.schema if is_label_like(field.type)]
        has_paths = pa.types.is_struct(kind) and "path" in kind.names
        with self._naming_damage():
            if self.is_arrow:  # mapped, so the images' bytes are not touched
                with pa.memory_map(str(self.path)) as file:
                    table = _open_stream(file).read_all()
            else:
                with self._open_parquet() as file:
                    table = file.read(
                        [*names, f"{images}.path"][: len(names) + has_paths], use_threads=False
                    )
            paths = pc.struct_field(table[images], "path") if has_paths else pa.nulls(len(table))
            small = table.select(names).replace_schema_metadata().append_column(images, paths)
            small.validate(full=True)
            text = as_text(frame_of(small), self.path)
        return text.pop(images), text

    def addresses(self, images: str, count: int, cache_dir: Path, on_read: OnRead) -> pd.DataFrame:
        """Of each row's bytes, copied into the cache: Parquet cannot be read from the middle."""

        def read(new: pd.Series) -> Iterator[tuple[str, bytes]]:
            wanted = set(new)
            with self._naming_damage():
                for row, data in enumerate(self._bytes(images)):
                    if str(row) in wanted:
                        yield str(row), data or b""

        keys = pd.Series(range(count)).astype("str")
        found = cached_copies(keys, read, [stamp(self.path), images], cache_dir, on_read)
        with self._naming_damage():
            if found["_digest"].isna().any():
                raise ValueError("it has fewer images than rows")
        return found

    def _bytes(self, images: str) -> Iterator[bytes | None]:
        with pa.OSFile(str(self.path)) if self.is_arrow else self._open_parquet() as file:
            if self.is_arrow:
                batches = _open_stream(file)
            else:
                batches = file.iter_batches(ROWS_AT_ONCE, columns=[images], use_threads=False)
            for batch in batches:
                (column := batch[images]).validate(full=True)
                for cell in column if column.type in BYTES else pc.struct_field(column, "bytes"):
                    yield cell.as_py()

    def _open_parquet(self) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.path, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (pa.ArrowException, OSError, ValueError, AttributeError) as error:
            cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
            fix = "Download or save it again."
            with suppress(OSError), self.path.open("rb") as file:
                if file.read(32).startswith(b"version https://git-lfs"):
                    cause, fix = "it is only a pointer of Git LFS", "Run git lfs pull."
            raise UserError(f"{self.path} cannot be read ({cause}). {fix}") from error


def _open_stream(file: pa.NativeFile) -> pa.RecordBatchStreamReader:
    """pyarrow takes a stream that is cut between two batches for a whole one."""
    if file.read_at(len(STREAM_END), max(file.size() - len(STREAM_END), 0)) != STREAM_END:
        raise ValueError("it is cut short, or no Arrow stream")
    file.seek(0)
    return pa.ipc.open_stream(file)
