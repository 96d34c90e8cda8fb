import json
import os
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest

from lightning_clip.config.run import Config
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.report import tracking
from lightning_clip.report.results import log_run, write_results
from lightning_clip.report.tracking import Entry, import_wandb, shareable_config
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import as_guest

ENTRY = Entry("predict", figures={"accuracy": 1})


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """W&B's only address is this server, which is down unless `accepts_runs` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"]))
            server.requests.append(self.path)
            if not (server.accepts_runs and b"upsertBucket" in request):
                return self.send_error(503)
            project = {"name": "project", "entity": {"name": "team"}}
            bucket = {"id": "1", "name": "run", "displayName": "run", "project": project}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": {"upsertBucket": {"bucket": bucket}}}).encode())
            return None

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.accepts_runs = [], False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in ("MODE", "API_KEY", "IDENTITY_TOKEN_FILE", "PROJECT", "NAME", "DATA_DIR"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import_wandb().teardown()
    yield server
    import_wandb().teardown()
    server.shutdown()
    server.server_close()


def records(path):
    """A run's log, by kind of record. It is in LevelDB's format: pieces within 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending, found = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            record, pending = Record.FromString(pending), b""
            name = record.WhichOneof("record_type")
            found.setdefault(name, []).append(getattr(record, name))
    return found


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def config_of(log):
    return values(item for change in log["config"] for item in change.update)


def offline_runs(config):
    return [records(path) for path in config.output_dir.glob("wandb/offline-run-*/*.wandb")]


def logged(run):
    metrics = evaluate(run)
    write_results(run, metrics, run.config.output_dir)
    tracking.check(run.config)
    log_run(run, metrics)
    return metrics


def artifact_files(log):
    (results,) = [artifact for artifact in log["artifact"] if artifact.type == "results"]
    return {entry.path: Path(entry.local_path) for entry in results.manifest.contents}


def test_an_offline_run_reads_back(make_run, monkeypatch, server, capfd):
    monkeypatch.setenv("WANDB_PROJECT", "pets")
    run = make_run(
        wandb={"tags": ["first"]}, data={"root": "https://me:hunter2@host/pets?s=hunter2"}
    )
    metrics = logged(run)
    (log,) = offline_runs(run.config)
    history = values(item for step in log["history"] for item in step.item)
    start, result = log["run"][0], metrics["methods"]["fixer"]
    assert history["fixer/worst_group"] == result["worst_group"]
    assert history["fixer/groups/cat/indoors"] == result["groups"]["cat/indoors"]["accuracy"]
    assert (history["groups.nrows"], history["report._type"]) == (8, "html-file")
    assert (start.project, start.display_name, start.tags) == ("pets", "out", ["first"])
    assert config_of(log)["data"]["root"] == "pets"
    assert [record.exit_code for record in log["exit"]] == [0]
    assert json.loads(artifact_files(log)["metrics.json"].read_text()) == metrics

    assert not server.requests
    assert capfd.readouterr() == ("", "")
    assert not {"environment", "stats", "output", "output_raw"} & set(log)
    assert not (start.host or start.git.commit)
    for private in ("hunter2", str(run.config.output_dir.parent)):
        assert private not in str([start, log["config"]])
    files = next(run.config.output_dir.glob("wandb/offline-run-*/files"))
    assert [path.name for path in files.iterdir()] == ["media"]
    assert b"Does a method fix it?" in (files / history["report.path"]).read_bytes()


@pytest.mark.parametrize("images", [False, True])
def test_images_and_names_go_only_on_request(make_run, images):
    run = make_run(wandb={"images": images})
    logged(run)
    files = artifact_files(offline_runs(run.config)[0])
    assert ("key" in pd.read_parquet(files["predictions.parquet"])) == images
    folder = run.config.output_dir / "wandb"
    assert files["report.html"].is_relative_to(folder)
    everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert (b"secret-" in everything, b"data:image" in everything) == (images, images)


def test_an_error_message_stays_at_home(make_run):
    run = make_run(size=40)
    log_run(run, evaluate(run) | {"failures": {"my.Own": "No such file: /home/ana/weights"}})
    files = artifact_files(offline_runs(run.config)[0])
    for name in ("metrics.json", "report.html"):
        assert "my.Own" in files[name].read_text("utf-8")
        assert "/home/ana" not in files[name].read_text("utf-8")


def test_runs_can_be_grouped(tmp_path):
    config = Config(output_dir=tmp_path)
    for k in (1, 2):
        tracking.send(config, Entry("sweep", f"k={k}", "grid", {"k": k}, {"accuracy": k / 4}))
    starts = [(log["run"][0], config_of(log)["settings"]) for log in offline_runs(config)]
    found = {(s.display_name, s.run_group, settings["k"]) for s, settings in starts}
    assert found == {("k=1", "grid", 1), ("k=2", "grid", 2)}


def test_disabled_writes_nothing(make_run, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    run = make_run()
    logged(run)
    assert not (run.config.output_dir / "wandb").exists()


@pytest.mark.parametrize(
    ("options", "message"), [({"mode": "online"}, "no API key"), ({"project": "a/b"}, "a/b")]
)
def test_mistakes_are_refused_early(options, message):
    with pytest.raises(UserError, match=message):
        tracking.check(Config(wandb=options))


def test_a_server_that_is_down_leaves_an_offline_run(make_run, monkeypatch, server, caplog):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    run = make_run(wandb={"mode": "online", "timeout": 1})
    logged(run)
    assert server.requests
    assert "Logging offline" in caplog.text
    assert "report.html" in artifact_files(offline_runs(run.config)[0])


def test_a_server_that_fails_midway_is_given_up(tmp_path, monkeypatch, server, caplog):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    server.accepts_runs = True
    config = Config(output_dir=tmp_path, wandb={"mode": "online", "timeout": 3})
    tracking.send(config, ENTRY, ENTRY)
    assert caplog.text.count("wandb sync") == 1
    assert len(offline_runs(config)) in (1, 2)  # 2 if a busy machine missed even the start


def test_a_service_that_dies_is_only_a_warning(tmp_path, monkeypatch, caplog):
    def lost(*_):
        raise ConnectionResetError("Connection lost")

    with monkeypatch.context() as patch:
        for call in ("log", "finish"):
            patch.setattr(import_wandb().Run, call, lost)
        tracking.send(Config(output_dir=tmp_path), ENTRY)
    assert "W&B failed (Connection lost)" in caplog.text


def test_a_rank_in_the_environment_does_not_silence_the_logger(tmp_path, monkeypatch):
    ranks = []
    monkeypatch.setattr(tracking, "run_apart", lambda _, given, *__: ranks.append(given["RANK"]))
    monkeypatch.setattr("lightning.fabric.utilities.rank_zero_only.rank", 1)
    tracking.send(Config(output_dir=tmp_path), ENTRY)
    assert ranks == ["0"]


def test_online_takes_precedence_over_the_variable(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with pytest.raises(UserError, match="no API key"):
        tracking.check(Config(wandb={"mode": "online"}))
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    tracking.check(Config(wandb={"mode": "online"}))


def test_a_call_logs_online_inside_the_callers_run_and_leaves_it_alone(
    tmp_path, monkeypatch, server
):
    wandb, server.accepts_runs = import_wandb(), True
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    config = Config(output_dir=tmp_path / "ours", wandb={"mode": "online", "timeout": 3})
    with wandb.init(dir=tmp_path, settings=wandb.Settings(api_key="0" * 40)) as theirs:
        theirs.log({"loss": 2})
        before = dict(os.environ)
        with as_guest():
            tracking.check(config)
            tracking.send(config, ENTRY)
        assert (wandb.run, dict(os.environ)) == (theirs, before)
        wandb.log({"loss": 1})
    assert server.requests
    (ours,) = config.output_dir.glob("wandb/run-*/*.wandb")
    assert "theirs" not in ours.name
    (log,) = offline_runs(Config(output_dir=tmp_path))
    history = [values(step.item) for step in log["history"]]
    assert [(step["loss"], "accuracy" in step) for step in history] == [(2, False), (1, False)]


@pytest.mark.parametrize("scheme", ["", "local-dir:", "transformers:"])
def test_a_models_folder_is_cut_to_its_name(scheme, tmp_path):
    (tmp_path / "tuned").mkdir()
    config = Config(model={"name": f"{scheme}{tmp_path / 'tuned'}"})
    assert shareable_config(config)["model"]["name"] == "tuned"
