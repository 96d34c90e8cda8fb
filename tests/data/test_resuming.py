"""A broken download goes on where it stopped, and never joins two versions of a file."""

import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from zlib import crc32

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from lightning_clip.data.remote.transfer import fetch
from lightning_clip.utils.errors import UserError

OLD, NEW = (random.Random(seed).randbytes(1000) for seed in (0, 1))


class Source:
    """One file, of which each answer carries the next of `limits` bytes at most."""

    def __init__(self):
        self.body, self.limits, self.sent = OLD, [], 0
        self.after_answer = lambda: None

    def part(self, start):
        part = self.body[start:][: self.limits.pop(0) if self.limits else None]
        self.sent += len(part)
        return part


class RangeHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        source, habits = self.server.source, self.server.habits
        field, size = habits.get("mark", "ETag"), len(source.body)
        mark = f'{habits.get("prefix", "")}"{crc32(source.body)}"'
        is_same = self.headers["If-Range"] == mark or habits.get("ignores_if_range")
        is_part = self.headers["Range"] and is_same and not habits.get("ignores_range")
        start = int(self.headers["Range"][6:-1]) if is_part else 0
        if start >= size:
            self.send_error(416)
            return
        start -= habits.get("starts_early", 0) * bool(is_part)
        self.send_response(206 if is_part else 200)
        self.send_header(field, mark)
        self.send_header("Content-Length", str(size - start))
        if is_part:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        part = source.part(start)
        source.after_answer()
        self.wfile.write(part)

    def log_message(self, *args):
        pass


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setattr("lightning_clip.data.remote.transfer.FIRST_WAIT_SECONDS", 0)
    return Source()


@pytest.fixture
def web(source, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler) as server:
        server.source, server.habits = source, {}
        server.url = f"http://127.0.0.1:{server.server_port}/file"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def store(source, monkeypatch):
    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            if source.limits and not source.limits.pop(0):
                raise ConnectionError
            part = source.body[start:end]
            source.sent += len(part)
            source.after_answer()
            return part

    class Store(fsspec.AbstractFileSystem):
        def info(self, path, **_):
            return {"size": len(source.body), "type": "file", "etag": crc32(source.body)}

        def _open(self, path, mode, **_):
            return File(self, path, mode, cache_type="none")

    monkeypatch.setattr("lightning_clip.data.remote.transfer.BLOCK_BYTES", 100)
    fsspec.register_implementation("flaky", Store, clobber=True)
    return "flaky://bucket/file"


@pytest.fixture(params=["web", "store"])
def url(request):
    found = request.getfixturevalue(request.param)
    return getattr(found, "url", found)


def test_a_download_that_keeps_breaking_fetches_each_byte_once(source, url, tmp_path):
    source.limits = [100, 0] * 9
    fetch(url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == OLD
    assert source.sent == len(OLD)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("then", [OLD, NEW, NEW[:50]], ids=["same", "changed", "shorter"])
def test_the_next_run_goes_on_only_with_the_same_file(source, url, tmp_path, then):
    source.limits = [100] + [0] * 20
    with pytest.raises(UserError, match="Cannot fetch"):
        fetch(url, tmp_path / "file")
    assert not (tmp_path / "file").exists()
    source.limits, source.body, source.sent = [], then, 0
    fetch(url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == then
    assert source.sent == (900 if then == OLD else len(then))


def test_a_file_that_changes_between_two_blocks_is_fetched_again(source, store, tmp_path):
    source.after_answer = lambda: setattr(source, "body", NEW)
    fetch(store, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == NEW


@pytest.mark.parametrize("then", [OLD, NEW, NEW[:50]], ids=["same", "changed", "shorter"])
@pytest.mark.parametrize(
    "habits",
    [
        {"ignores_range": True},
        {"ignores_if_range": True},
        {"ignores_if_range": True, "mark": "X-Nothing"},
        {"starts_early": 10},
        {"mark": "Last-Modified"},
        {"prefix": "W/"},
    ],
    ids=str,
)
def test_no_servers_habits_lead_to_a_spliced_file(source, web, tmp_path, habits, then):
    web.habits, source.limits = habits, [100]
    source.after_answer = lambda: setattr(source, "body", then)
    fetch(web.url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == then
