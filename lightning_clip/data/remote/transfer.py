"""Fetching one file over HTTP or from an object store, and going on where an attempt stopped.

fsspec, pooch and cached-path start a broken download anew, and show signed URLs in their errors.
"""

import asyncio
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import aiohttp
import fsspec
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential
from tqdm.utils import CallbackIOWrapper

from lightning_clip.data.locations import is_http, public, split_url
from lightning_clip.utils.console import progress
from lightning_clip.utils.digests import digest_json, read_note, write_note
from lightning_clip.utils.errors import HOW_TO_GO_OFFLINE, UserError
from lightning_clip.utils.files import DISK_FAULTS

ATTEMPTS = 4
FIRST_WAIT_SECONDS = 0.5
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
S3 = ("s3", "s3a")
ANONYMOUS = {"anon": True}
BAD_CREDENTIALS = re.compile("Credential|Token|Profile")  # in the names of botocore's exceptions
BLOCK_BYTES = 32 * 2**20  # of one request to an object store
VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "xet_hash"),
    *("Last-Modified", "LastModified", "mtime"),
)

Result = TypeVar("Result")


class RefusedError(UserError):
    """The server answered that the file is not there, or not for us."""


class UnreachableError(UserError):
    """The server gave no usable answer in any attempt."""


class DiskError(UserError):
    """The fault lies with our own disk, so another source would not help."""


class ChangedFileError(Exception):
    """What has arrived is not one whole version of the file."""


def remote_version(url: str) -> str | None:
    """Text that changes when the file does, if the server tells that much."""
    return _version_in(_attempt(url, lambda filesystem, path: filesystem.info(path)))


def _version_in(info: Mapping[str, Any]) -> str | None:
    marks = [str(info[field]) for field in VERSION_FIELDS if info.get(field)]
    return f"{info.get('size')} {marks[0]}" if marks else None


def search_store(pattern: str) -> list[str]:
    """The URLs that a pattern with wildcards matches in an object store."""
    parts = split_url(pattern)
    login = "".join(parts.netloc.rpartition("@")[:2])

    def search(filesystem: Any, path: str) -> list[str]:
        # What a file system cuts from the front of the pattern is missing from its matches too.
        front = (
            pattern.removesuffix(path) if pattern.endswith(path) else f"{parts.scheme}://{login}"
        )
        return [front + found for found in filesystem.glob(path)]

    return _attempt(pattern, search)


def forget_listings(url: str) -> None:
    """Drop the listings that an object store's client remembers from earlier in this process."""
    _attempt(url, lambda filesystem, _: filesystem.invalidate_cache())
    if split_url(url).scheme in S3:
        _filesystem(url, **ANONYMOUS)[0].invalidate_cache()


def fetch(url: str, target: Path) -> None:
    """Write the whole file to `target`, or leave `target` as it was. One process at a time."""
    partial = Partial(target)
    while True:
        before = partial.size()
        try:
            return _attempt(url, partial.complete)
        except UnreachableError:
            if partial.size() <= before:  # a long download may break often, so long as it advances
                raise


def _attempt(url: str, action: Callable[[Any, str], Result]) -> Result:
    """The libraries' own messages quote whole URLs, so neither they nor their causes are shown."""

    def once() -> Result:
        try:
            return _with_or_without_credentials(url, action)
        except Exception as error:  # each object store has its own exceptions
            raise _explain(url, error) from None

    return Retrying(
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential(FIRST_WAIT_SECONDS),
        retry=retry_if_exception_type(UnreachableError),
        reraise=True,
    )(once)


def _with_or_without_credentials(url: str, action: Callable[[Any, str], Result]) -> Result:
    """S3's client will not ask even a public bucket without credentials, unless told to."""
    try:
        return action(*_filesystem(url))
    except Exception as error:
        if type(error).__name__ != "NoCredentialsError":  # botocore may not be installed
            raise
    try:
        return action(*_filesystem(url, **ANONYMOUS))
    except PermissionError as error:
        if error.errno in DISK_FAULTS:
            raise
        raise RefusedError(
            f"Cannot fetch {public(url)}: it is not public, and there are no AWS credentials. "
            "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None


def _filesystem(url: str, **store_options: Any) -> tuple[Any, str]:
    if is_http(url):
        # A signature holds only for the exact spelling of the URL that was signed.
        options = {"timeout": TIMEOUT, "trust_env": True}
        return fsspec.filesystem("http", client_kwargs=options, encoded="?" in url), url
    try:
        fsspec.get_filesystem_class(split_url(url).scheme or "file")
    except (ImportError, ValueError) as error:
        raise UserError(f"{public(url)} cannot be opened: {error}.") from None
    return fsspec.url_to_fs(url, **store_options)


def _explain(url: str, error: Exception) -> UserError:
    if isinstance(error, UserError):
        return error
    if isinstance(error, OSError) and error.errno in DISK_FAULTS:
        return DiskError(
            f"Cannot store {public(url)}: {error.strerror}. Make room, or set another cache_dir."
        )
    cause = (error.__cause__ or error) if is_http(url) else error
    if BAD_CREDENTIALS.search(kind := type(cause).__name__):
        return UnreachableError(f"Cannot fetch {public(url)} ({kind}). Check your credentials.")
    if status := _status(cause):
        reason = f"HTTP status {status}"
        is_final = status < 500 and status not in (408, 429)
    else:
        reason = kind
        is_final = isinstance(cause, FileNotFoundError | PermissionError)
    if is_final:
        return RefusedError(
            f"Cannot fetch {public(url)} ({reason}). Check the URL and your access."
        )
    advice = "Try later." if status else f"Check the connection. {HOW_TO_GO_OFFLINE}"
    return UnreachableError(
        f"Cannot fetch {public(url)} ({reason}, {ATTEMPTS} attempts). "
        f"Its host may be down. {advice}"
    )


def _status(error: BaseException) -> int | None:
    """Of aiohttp's exceptions, and of the Hugging Face Hub's."""
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status
    return getattr(getattr(error, "response", None), "status_code", None)


class Partial:
    """What has arrived so far. It lies beside `target`, with a note of the file's version."""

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
        if (version := _version_in(info)) is None or version != read_note(self.note):
            self._discard()
        start = self.size()
        with (
            filesystem.open(path, "rb", cache_type="none") as source,
            self._appending(version, info["size"]) as file,
        ):
            if start:
                source.seek(start)
            shutil.copyfileobj(source, file, BLOCK_BYTES)
        if _version_in(look()) != version:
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
