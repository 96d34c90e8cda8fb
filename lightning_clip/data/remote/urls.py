"""Telling URLs from paths, and showing them without their secrets."""

from urllib.parse import SplitResult, urlsplit

from lightning_clip.errors import UserError


def is_url(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def public(location: str) -> str:
    """A location without the login and query that may hold a secret."""
    if not is_url(location):
        return location
    parts = split_url(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def split_url(url: str) -> SplitResult:
    """In an object store, ? is a wildcard and # is part of a name."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError("A URL's host or login is malformed. Check its brackets.") from error
    path = url.partition("://")[2].removeprefix(parts.netloc)
    return parts if is_http(url) else parts._replace(path=path, query="", fragment="")
