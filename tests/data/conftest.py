import io
import json
import logging
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zlib import crc32

import pytest
import yaml

from lightning_clip.config.run import Config
from lightning_clip.data.load import list_dataset, split_dataset
from lightning_clip.data.shards.index import addresses, read_image
from lightning_clip.data.shards.packing import with_addresses


@pytest.fixture
def root(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    return folder


@pytest.fixture
def configure(tmp_path):
    """A Config from data options, on top of a shipped config if one is named."""

    def configure(root=None, task=None, shipped=None, seed=0, **data):
        path = Path(__file__).parents[2] / "configs" / f"{shipped}.yaml"
        values = yaml.safe_load(path.read_text("utf-8")) if shipped else {}
        values["data"] = values.get("data", {}) | data | {"root": root and str(root)}
        values["task"] = values.get("task", {}) | (task or {})
        return Config(**values, seed=seed, cache_dir=tmp_path / "cache")

    return configure


@pytest.fixture
def load(configure):
    def load(*args, **options):
        config = configure(*args, **options)
        return split_dataset(list_dataset(config), config)

    return load


@pytest.fixture
def named():
    """{key: (class, attribute, split)} of a Dataset, with None for blanks."""

    def named(dataset):
        classes, attributes = [*dataset.task.classes, None], [*dataset.task.attributes, None]
        rows = dataset.table[["key", "label", "attribute", "split"]].itertuples(index=False)
        return {key: (classes[y], attributes[a], split) for key, y, a, split in rows}

    return named


@pytest.fixture
def contents(tmp_path):
    """{key: the image's bytes} of a table."""

    def contents(table):
        table = with_addresses(table, "any", tmp_path / "cache")
        return dict(zip(table["key"], map(read_image, addresses(table)), strict=True))

    return contents


@pytest.fixture
def notes(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning_clip"), "propagate", True)
    caplog.set_level(logging.INFO, "lightning_clip")
    return caplog


@pytest.fixture
def touch():
    def touch(folder, *names):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(b"pixels")

    return touch


@pytest.fixture
def listed(root, touch):
    """Write metadata.csv from its lines, and a file for each first cell."""

    def listed(*lines):
        (root / "metadata.csv").write_text("\n".join(lines), "utf-8")
        touch(root, *(line.split(",")[0] for line in lines[1:]))
        return root

    return listed


@pytest.fixture
def tar_bytes():
    def tar_bytes(members, mode="w"):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode=mode) as tar:
            for name, text in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(text.encode())
                tar.addfile(member, io.BytesIO(text.encode()))
        return buffer.getvalue()

    return tar_bytes


@pytest.fixture
def shard_bytes(tar_bytes):
    """A shard from {key: its members beside the image}."""

    def shard_bytes(samples):
        members = {}
        for key, sample in samples.items():
            for suffix, value in ({"jpg": f"pixels of {key}"} | sample).items():
                members[f"{key}.{suffix}"] = value if isinstance(value, str) else json.dumps(value)
        return tar_bytes(members)

    return shard_bytes


@pytest.fixture
def write_shard(root, shard_bytes):
    def write_shard(name, samples):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(shard_bytes(samples))

    return write_shard


class FileHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.partition("?")[0].lstrip("/")
        body = self.server.files.get(name)
        if body is None or (self.server.token and not self.path.endswith(self.server.token)):
            self.send_error(404 if body is None else 403)
            return None
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        if self.server.sends_etag:
            self.send_header("ETag", f'"{crc32(body)}"')
        self.end_headers()
        return name

    def do_GET(self):
        if name := self.do_HEAD():
            body = self.server.files[name]
            self.server.sent.append(name)
            is_cut = len(self.server.sent) <= self.server.drops
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *args):
        pass


class FileServer(ThreadingHTTPServer):
    """Serves `files` on loopback, and drops the first `drops` downloads half way."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.files, self.sent, self.drops, self.token, self.sends_etag = {}, [], 0, "", True
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_down = False

    def verify_request(self, request, client_address):
        return not self.is_down  # hangs up without a word


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("lightning_clip.data.remote.transfer.FIRST_WAIT_SECONDS", 0)
    with FileServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
