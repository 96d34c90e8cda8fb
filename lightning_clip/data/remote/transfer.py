"""Fetching one file over HTTP or from an object store, with retries and without a shell."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import fsspec
from fsspec.callbacks import Callback
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from lightning_clip.console import progress
from lightning_clip.data.remote.urls import is_http, public, split_url
from lightning_clip.errors import HOW_TO_GO_OFFLINE, UserError
from lightning_clip.files import replacing

ATTEMPTS = 4
FIRST_WAIT_SECONDS = 0.5
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime")

Result = TypeVar("Result")


class RefusedError(UserError):
    """The server answered that the file is not there, or not for us."""


class UnreachableError(UserError):
    """The server gave no usable answer in any attempt."""


def version(url: str) -> str | None:
    """Text that changes when the file does, if the server tells that much."""
    info = _attempt(url, lambda filesystem, path: filesystem.info(path))
    marks = [str(info[field]) for field in VERSION_FIELDS if info.get(field)]
    return f"{info.get('size')} {marks[0]}" if marks else None


def matches(pattern: str) -> list[str]:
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


def fetch(url: str, target: Path) -> None:
    """Write the whole file to `target`, or leave `target` as it was."""

    def copy(filesystem: Any, path: str) -> None:
        with (
            replacing(target) as temporary,
            progress(f"Downloading {target.name}", None, "B", unit_scale=True, delay=1) as bar,
        ):

            def show(size: int | None, value: int, **_: Any) -> None:
                bar.total = size
                bar.update(value - bar.n)

            filesystem.get_file(path, str(temporary), callback=Callback(hooks={"bar": show}))

    _attempt(url, copy)


def _attempt(url: str, action: Callable[[Any, str], Result]) -> Result:
    """The libraries' own messages quote whole URLs, so neither they nor their causes are shown."""

    def once() -> Result:
        try:
            return action(*_filesystem(url))
        except Exception as error:  # each object store has its own exceptions
            raise _explain(url, error) from None

    return Retrying(
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential(FIRST_WAIT_SECONDS),
        retry=retry_if_exception_type(UnreachableError),
        reraise=True,
    )(once)


def _filesystem(url: str) -> tuple[Any, str]:
    if is_http(url):
        # A signature holds only for the exact spelling of the URL that was signed.
        options = {"timeout": TIMEOUT, "trust_env": True}
        return fsspec.filesystem("http", client_kwargs=options, encoded="?" in url), url
    try:
        fsspec.get_filesystem_class(split_url(url).scheme or "file")
    except (ImportError, ValueError) as error:
        raise UserError(f"{public(url)} cannot be opened: {error}.") from None
    return fsspec.url_to_fs(url)


def _explain(url: str, error: Exception) -> UserError:
    if isinstance(error, UserError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EROFS, errno.EACCES):
        return UserError(f"Cannot store {public(url)}: {error.strerror}. Set another cache_dir.")
    cause = (error.__cause__ or error) if is_http(url) else error
    if isinstance(cause, aiohttp.ClientResponseError):
        reason = f"HTTP status {cause.status}"
        is_final = cause.status < 500 and cause.status not in (408, 429)
    else:
        reason = type(cause).__name__
        is_final = isinstance(cause, FileNotFoundError | PermissionError)
    if is_final:
        return RefusedError(
            f"Cannot fetch {public(url)} ({reason}). Check the URL and your access."
        )
    return UnreachableError(
        f"Cannot fetch {public(url)} ({reason}, {ATTEMPTS} attempts). Check the connection. "
        + HOW_TO_GO_OFFLINE
    )
