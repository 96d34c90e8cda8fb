"""Shards and datasets on the Hugging Face Hub and on S3."""

import io
import json
import os
import socket
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import PurePosixPath
from threading import Thread
from urllib.parse import unquote

import fsspec
import pytest
from datasets import ClassLabel, Dataset, Features, Image
from fsspec.implementations.memory import MemoryFileSystem

from lightning_clip.utils.errors import UserError

PETS = {"classes": ["cat", "dog"]}


class HubHandler(BaseHTTPRequestHandler):
    """The calls that HfFileSystem makes, for one dataset."""

    def do_GET(self):
        path, files = unquote(self.path.partition("?")[0]), self.server.files
        if "/resolve/" in path:
            self.server.sent.append(name := path.partition("/resolve/main/")[2])
            self.answer(403 if self.server.is_gated else 200, files[name])
        elif "/tree/main" in path:
            listing = self.listing(path.partition("/tree/main")[2].strip("/"))
            self.answer(200 if listing else 404, json.dumps(listing or {}).encode())
        else:
            self.answer(200, b'{"id": "me/pets"}')

    def listing(self, folder):
        entries = {}
        for name, body in self.server.files.items():
            entries[name] = {"type": "file", "size": len(body), "oid": sha1(body).hexdigest()}
            for parent in PurePosixPath(name).parents[:-1]:
                entries[str(parent)] = {"type": "directory", "oid": "0"}
        is_deep = "recursive=true" in self.path.lower()
        return [
            entry | {"path": name}
            for name, entry in entries.items()
            if PurePosixPath(folder) in PurePosixPath(name).parents[: None if is_deep else 1]
        ]

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, shard_bytes):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    look_up = socket.getaddrinfo

    def loopback_only(host, *args, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} is not the imitation")
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("lightning_clip.data.remote.transfer.FIRST_WAIT_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {f"{n}.tar": shard_bytes({key: {"cls": n}}) for n, key in enumerate("ab")}
        server.sent, server.is_gated = [], False
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setitem(fsspec.config.conf, "hf", options)
        # Older versions of the Hub ignore that, and would leave this machine.
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", options["endpoint"])
        files = options["endpoint"] + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("url", ["hf://datasets/me/pets", "hf://datasets/me/pets@main/*.tar"])
def test_shards_on_the_hub_are_fetched_once_for_each_version(
    hub, url, load, shard_bytes, monkeypatch
):
    for _ in range(2):
        assert load(url, PETS).table["key"].tolist() == ["a", "b"]
    assert hub.sent == ["0.tar", "1.tar"]
    hub.files["1.tar"] = shard_bytes({"c": {"cls": 1}})
    assert load(url, PETS).table["key"].tolist() == ["a", "c"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load(url, PETS).table["key"].tolist() == ["a", "c"]
    assert hub.sent == ["0.tar", "1.tar", "1.tar"]


def parquet(*cells):
    cells = [
        cell if isinstance(cell, dict) else {"bytes": cell.encode(), "path": cell} for cell in cells
    ]
    features = Features(image=Image(), label=ClassLabel(names=["cat", "dog"]))
    Dataset.from_dict({"image": cells, "label": [1] * len(cells)}, features).to_parquet(
        file := io.BytesIO()
    )
    return file.getvalue()


@pytest.mark.parametrize("ending", ["", "/", "@main/data", "/data/t*.parquet"])
def test_a_dataset_on_the_hub_is_fetched_once_for_each_version(
    hub, ending, load, named, monkeypatch
):
    train, test = (f"data/{split}-00000-of-00001.parquet" for split in ("train", "test"))
    hub.files = {"README.md": b"Pets", train: parquet("a"), test: parquet("b")}
    url = f"hf://datasets/me/pets{ending}"
    for _ in range(2):
        assert named(load(url)) == {"a": ("dog", None, "train"), "b": ("dog", None, "test")}
    hub.files[test] = parquet("c")
    assert set(named(load(url))) == {"a", "c"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert set(named(load(url))) == {"a", "c"}
    assert hub.sent == [test, train, test]


def test_a_config_is_asked_for_before_any_download(hub, load):
    hub.files = {f"{config}/test/0000.parquet": parquet(config) for config in ("big", "small")}
    with pytest.raises(UserError, match=r"'big', 'small'.* hf://datasets/me/pets/small\."):
        load("hf://datasets/me/pets")
    assert load("hf://datasets/me/pets/small").table["key"].tolist() == ["small"]
    assert hub.sent == ["small/test/0000.parquet"]


def test_a_remote_dataset_cannot_name_files_of_this_machine(hub, load, root, touch):
    touch(root, "mine.jpg")
    hub.files = {"test.parquet": parquet({"bytes": None, "path": str(root / "mine.jpg")})}
    with pytest.raises(UserError, match=r"^me/pets/test\.parquet holds no images, only links"):
        load("hf://datasets/me/pets")


def test_a_gated_dataset_is_not_blamed_on_the_connection(hub, load):
    hub.is_gated = True
    with pytest.raises(UserError, match=r"status 403\)\. Check the URL and your access"):
        load("hf://datasets/me/pets", PETS)


class NoCredentialsError(Exception):
    """botocore's."""


class S3WithoutCredentials(MemoryFileSystem):
    """Fails as s3fs does. Only the bucket `public` answers anonymous requests."""

    protocol = "s3"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("s3://"))

    def info(self, path, **options):
        if not self.storage_options.get("anon"):
            raise NoCredentialsError
        if not path.startswith("/public"):
            raise PermissionError("Forbidden")
        return super().info(path, **options)


def test_without_credentials_a_public_bucket_works(load, shard_bytes, monkeypatch):
    monkeypatch.setitem(import_module("fsspec.registry")._registry, "s3", S3WithoutCredentials)
    monkeypatch.setattr("lightning_clip.data.remote.transfer.FIRST_WAIT_SECONDS", 0)
    for bucket in ("public", "private"):
        fsspec.filesystem("memory").pipe(f"/{bucket}/0.tar", shard_bytes({"a": {"cls": 0}}))
    assert load("s3://public/0.tar", PETS).table["key"].tolist() == ["a"]
    with pytest.raises(UserError, match="not public, and there are no AWS credentials"):
        load("s3://private/0.tar", PETS)
