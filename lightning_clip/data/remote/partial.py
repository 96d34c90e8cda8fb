"""The start of a download, which a later attempt or run goes on with if the file is unchanged."""

import asyncio
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tqdm.utils import CallbackIOWrapper

from lightning_clip.console import progress
from lightning_clip.data.remote.urls import is_http
from lightning_clip.digests import digest_json, read_note, write_note

BLOCK_BYTES = 32 * 2**20  # of one request to an object store
VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "xet_hash"),
    *("Last-Modified", "LastModified", "mtime"),
)


class ChangedFileError(Exception):
    """What has arrived is not one whole version of the file."""


def version_of(info: Mapping[str, Any]) -> str | None:
    """Text that changes when the file does, if the server tells that much."""
    marks = [str(info[field]) for field in VERSION_FIELDS if info.get(field)]
    return f"{info.get('size')} {marks[0]}" if marks else None


class Partial:
    """Lies beside `target`, with a note of the version that it is the start of."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self.path = target.with_name(f".{digest_json(target.name)}.download")
        self.note = self.path.with_suffix(".version")

    def size(self) -> int:
        """The bytes that need not be fetched again."""
        return self.path.stat().st_size if read_note(self.note) and self.path.exists() else 0

    def complete(self, filesystem: Any, path: str) -> None:
        """Fetch the rest, and move the whole to `target`."""
        try:
            size = (self._from_server if is_http(path) else self._from_store)(filesystem, path)
            if size is not None and self.path.stat().st_size != size:
                raise ChangedFileError if self.path.stat().st_size > size else EOFError
            self.path.replace(self.target)
            self._discard()
        except BaseException as error:
            if isinstance(error, ChangedFileError) or not self.size():
                self._discard()
            raise

    def _from_server(self, filesystem: Any, url: str) -> int | None:
        job = asyncio.run_coroutine_threadsafe(self._get(filesystem, url), filesystem.loop)
        try:
            return job.result()
        finally:
            job.cancel()  # after Ctrl-C, fsspec's thread must not go on writing

    async def _get(self, filesystem: Any, url: str) -> int | None:
        """fsspec would not show if the answer is the rest or the whole, nor of which version."""
        start, begun = self.size(), read_note(self.note)
        headers = {"Accept-Encoding": "identity"}
        if start:
            headers |= {"Range": f"bytes={start}-", "If-Range": begun[0]}
        session = await filesystem.set_session()
        async with session.get(filesystem.encode_url(url), headers=headers) as response:
            if start and response.status == 416:  # the file is shorter than what we have
                raise ChangedFileError
            response.raise_for_status()
            mark, size = _mark_and_size(response)
            if response.status != 206:
                self._discard()
            elif [mark, size] != begun or _range(response)[0] != start:
                raise ChangedFileError
            with self._appending(mark and [mark, size], size) as file:
                async for chunk in response.content.iter_any():
                    file.write(chunk)
        return size

    def _from_store(self, filesystem: Any, path: str) -> int:
        def look() -> Mapping[str, Any]:
            filesystem.invalidate_cache()
            return filesystem.info(path)

        info = look()
        if (version := version_of(info)) is None or version != read_note(self.note):
            self._discard()
        start = self.size()
        with (
            filesystem.open(path, "rb", cache_type="none") as source,
            self._appending(version, info["size"]) as file,
        ):
            if start:
                source.seek(start)
            shutil.copyfileobj(source, file, BLOCK_BYTES)
        if version_of(look()) != version:
            raise ChangedFileError
        return info["size"]

    @contextmanager
    def _appending(self, version: object, size: int | None) -> Iterator[IO[bytes]]:
        write_note(self.note, version)
        shown = {"unit_scale": True, "delay": 1, "initial": self.size()}
        with self.path.open("ab") as file, progress("Downloading", size, "B", **shown) as bar:
            yield CallbackIOWrapper(bar.update, file, "write")

    def _discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self.note.unlink(missing_ok=True)


def _mark_and_size(response: Any) -> tuple[str | None, int | None]:
    """Of the whole file. The mark is one that promises the same bytes, as a weak ETag does not."""
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return None, None  # it is decoded as it arrives, so no position in it is known
    etag = response.headers.get("ETag")
    mark = etag if etag and not etag.startswith("W/") else response.headers.get("Last-Modified")
    return mark, _range(response)[1] if response.status == 206 else response.content_length


def _range(response: Any) -> tuple[int | None, int | None]:
    """The first byte and the total, from `bytes 5-9/10`."""
    found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    return (int(found[1]), int(found[2])) if found else (None, None)
