"""Shards on the Hugging Face Hub and on S3."""

import json
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from threading import Thread
from urllib.parse import unquote

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from lightning_clip.utils.errors import UserError

PETS = {"classes": ["cat", "dog"]}


class HubHandler(BaseHTTPRequestHandler):
    """The calls that HfFileSystem makes, for one dataset without folders."""

    def do_GET(self):
        path, files = unquote(self.path.partition("?")[0]), self.server.files
        if "/resolve/" in path:
            self.server.sent.append(name := path.rpartition("/")[2])
            self.answer(403 if self.server.is_gated else 200, files[name])
        elif path.endswith("/tree/main"):
            listing = [
                {"type": "file", "path": name, "size": len(body), "oid": sha1(body).hexdigest()}
                for name, body in files.items()
            ]
            self.answer(200, json.dumps(listing).encode())
        else:
            self.answer(404 if "/tree/" in path else 200, b'{"id": "me/pets"}')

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
    monkeypatch.setenv("no_proxy", "127.0.0.1")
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
