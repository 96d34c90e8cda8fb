"""Local copies of remote files, kept current while the server answers and usable when not.

Copies lie in a tree like the server's, so that they are read like any local folder. Each has a
note of its version and hash, and each location a note of the files that it stood for.

The caches of fsspec and pooch would not do: they keep serving a file that a web server has changed.
"""

import posixpath
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lightning_clip.data.archives import several_archives, starts_as_zip
from lightning_clip.data.layouts import check_one_dataset, is_columnar
from lightning_clip.data.locations import (
    expand_braces,
    is_http,
    is_pattern,
    is_shard,
    is_zip,
    natural_order,
    public,
    split_url,
)
from lightning_clip.data.remote.transfer import (
    RefusedError,
    UnreachableError,
    fetch,
    forget_listings,
    remote_version,
    search_store,
)
from lightning_clip.data.shards import sidecars
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import (
    digest_file,
    digest_json,
    note_beside,
    read_note,
    source_lock,
    write_note,
)
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.versions import part_folder


def _holds_images(name: str) -> bool:
    return is_shard(name) or is_zip(name) or is_columnar(name)


class Mirror:
    def __init__(self, location: str, cache_dir: Path) -> None:
        self.location = location
        self.url, mark, query = location.partition("?") if is_http(location) else (location, "", "")
        self.query = mark + query
        self.home = part_folder(cache_dir, "remote")
        self.cache_dir = cache_dir
        self.is_folder = not (_holds_images(self.url) or is_pattern(split_url(self.url).path))
        self.updated: list[Path] = []
        forget_listings(location)

    def file(self) -> Path:
        """The copy of the one file that the location names."""
        try:
            return self._update(self.url)
        except UnreachableError:
            if not self._intact(self._path(self.url)):
                raise
            self._note_offline()
            return self._path(self.url)

    def files(self) -> tuple[Path, list[Path]]:
        """The copy of the folder at which the location starts, and of its files of images."""
        base = self._base()
        note = self.home / f"{digest_json(public(self.url))}.note"
        try:
            paths = [self._update(url) for url in self._urls(base)] or [self._download_link()]
        except UnreachableError:
            paths, every = ([self.home / n for n in names] for names in read_note(note) or [[], []])
            if not (paths and all(map(self._intact, every))):
                raise
            self._note_offline()
        else:
            names = [
                [p.relative_to(self.home).as_posix() for p in of] for of in (paths, self.updated)
            ]
            if names != read_note(note):
                write_note(note, names)
        return self._path(base), paths

    def _base(self) -> str:
        if self.is_folder:
            return self.url.rstrip("/")
        base = self.url.rpartition("/")[0]
        while is_pattern(split_url(base).path):
            base = base.rpartition("/")[0]
        return base

    def _urls(self, base: str) -> list[str]:
        """Also updates the files that describe shards. There are none for a web server's link."""
        if not (is_zip(self.url) or is_columnar(self.url)):
            top = base.rpartition("/")[0] if sidecars.is_split_folder(self._path(base)) else base
            for name in sidecars.FOLDER_FILES:
                self._update_optional(f"{top}/{name}")
        if not self.is_folder:
            urls = [url for pattern in expand_braces(self.url) for url in self._search(pattern)]
            urls = list(filter(is_shard, urls)) or urls
        elif named := sidecars.expected_shards(self._path(base)):
            urls = [f"{base}/{path.relative_to(self._path(base)).as_posix()}" for path in named]
        elif is_http(base):
            return []
        else:
            urls = self._in_folder(base)
        if not urls:
            raise UserError(
                f"{public(self.location)} matches no .tar shard, Parquet file or archive. "
                "Check the URL. If it holds image files, download them and give their folder."
            )
        for url in urls:
            if stats := sidecars.stats_name(url.rpartition("/")[2]):
                self._update_optional(f"{url.rpartition('/')[0]}/{stats}")
        return sorted(set(urls), key=natural_order)

    def _in_folder(self, base: str) -> list[str]:
        """Its shards, or else its dataset or archive. Any choice is asked for before a download."""
        near = [*self._search(f"{base}/*"), *self._search(f"{base}/*/*")]
        if shards := list(filter(is_shard, near)):
            return shards
        found = {url: url.removeprefix(f"{base}/") for url in near + self._search(f"{base}/*/*/*")}
        if columnar := {url: name for url, name in found.items() if is_columnar(url)}:
            check_one_dataset(list(columnar.values()), public(base))
            return list(columnar)
        if len(found) > 1:
            raise UserError(several_archives(public(base), list(found.values())))
        return list(found)

    def _download_link(self) -> Path:
        """Kaggle's and Roboflow's links to an archive end in no suffix."""
        path = self._path(self.url.rstrip("/"))
        with suppress(RefusedError):
            if starts_as_zip(copy := self._update(self.url, path / path.name)):
                return copy
        raise self._unsearchable()

    def _search(self, pattern: str) -> list[str]:
        if not is_pattern(split_url(pattern).path):
            return [pattern]
        if is_http(pattern):
            raise self._unsearchable()
        return list(filter(_holds_images, search_store(pattern)))

    def _unsearchable(self) -> UserError:
        return UserError(
            f"{public(self.location)}: a web server cannot be searched for files. "
            "Name an archive, or name the shards, as in test/{000..007}.tar."
        )

    def _update(self, url: str, path: Path | None = None) -> Path:
        path, current = path or self._path(url), remote_version(url + self.query)
        if not (current and self._intact(path).get("version") == current):
            with source_lock(["copy", path], self.cache_dir):
                try:
                    fetch(url + self.query, path)
                except UnreachableError as error:  # the old copy is known to be out of date
                    raise UserError(str(error)) from None
                found = digest_file(path, self.cache_dir)
                write_note(note_beside(path), {"version": current, "digest": found})
        self.updated.append(path)
        return path

    def _intact(self, path: Path) -> dict[str, Any]:
        """The copy's note. It is empty if either is missing or damaged."""
        note = read_note(note_beside(path))
        is_intact = note and path.is_file() and note["digest"] == digest_file(path, self.cache_dir)
        return note if is_intact else {}

    def _update_optional(self, url: str) -> None:
        try:
            self._update(url)
        except RefusedError:
            self._path(url).unlink(missing_ok=True)

    def _path(self, url: str) -> Path:
        parts = split_url(public(url))
        inside = posixpath.normpath(f"/{parts.path}").lstrip("/")  # ".." cannot climb out
        return self.home / digest_json([parts.scheme, parts.netloc]) / quote(inside, safe="/%= ")

    def _note_offline(self) -> None:
        log.warning(f"{public(self.location)} does not answer, so its last copy is used.")
