"""Fetching one file over HTTP or from an object store, with retries and without a shell."""

import errno
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import fsspec
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from lightning_clip.data.remote.partial import Partial, version_of
from lightning_clip.data.remote.urls import is_http, public, split_url
from lightning_clip.errors import HOW_TO_GO_OFFLINE, UserError

ATTEMPTS = 4
FIRST_WAIT_SECONDS = 0.5
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
S3 = ("s3", "s3a")
ANONYMOUS = {"anon": True}
BAD_CREDENTIALS = re.compile("Credential|Token|Profile")  # in the names of botocore's exceptions

Result = TypeVar("Result")


class RefusedError(UserError):
    """The server answered that the file is not there, or not for us."""


class UnreachableError(UserError):
    """The server gave no usable answer in any attempt."""


class DiskError(UserError):
    """The fault lies with our own disk, so another source would not help."""


def version(url: str) -> str | None:
    """Text that changes when the file does, if the server tells that much."""
    return version_of(_attempt(url, lambda filesystem, path: filesystem.info(path)))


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


def forget(url: str) -> None:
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
