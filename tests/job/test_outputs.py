"""An output folder holds one run, and only our own files are ever replaced."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Barrier

import pandas as pd
import pytest
import yaml

import lightning_clip
from lightning_clip import UserError
from lightning_clip.config.load import load_config
from lightning_clip.report.folder import check_output, saving
from lightning_clip.report.results import run_files
from lightning_clip.studies.diagnose.command import FILES as DIAGNOSE
from lightning_clip.studies.sweep.command import FILES as SWEEP
from lightning_clip.utils.ownership import in_folder, our_entries

PREDICT = ("predict", "--config", "pets.yaml")
RESULTS = run_files(["balanced"])


def contents(folder):
    """The visible files, but for the runs that were set aside."""
    files = {path.relative_to(folder): path for path in Path(folder).rglob("*") if path.is_file()}
    hidden = (".lightning_clip", "earlier_runs")
    return {n.as_posix(): p.read_bytes() for n, p in files.items() if n.parts[0] not in hidden}


def write(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


def save(text, parts=RESULTS, source=None, meanwhile=lambda: None, **options):
    """Save parts as a command does, each file holding `text`, and return the folder's name."""
    config = load_config(source, options)
    check_output(config, parts)
    meanwhile()
    with saving(config, parts) as (config, staged):
        for files in parts.values():
            for name in files:
                write(staged / name, text)
    return config.output_dir.name


@pytest.fixture
def quick_figures(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: write(path))


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (PREDICT, "out/report.html"),
        (PREDICT, "out/metrics.json"),
        (PREDICT, "out/copies.csv"),
        (PREDICT, "out/predictions.parquet"),
        (PREDICT, "out/classifiers"),
        (PREDICT, "out/classifiers/balanced/tensors.safetensors"),
        (("diagnose", *PREDICT[1:]), "out/diagnose/pca.png"),
        (("sweep", *PREDICT[1:], "--sweep.grid.k", "[2]"), "out/sweep/curves.pdf"),
        (("coverage", *PREDICT[1:]), "out/coverage/coverage.csv"),
        (("collect", "out", "--output", "paper"), "paper/table.tex"),
        (("classify", "--classifier=c", "--images=pets", "--output=a.parquet"), "a.parquet"),
    ],
)
def test_a_users_file_in_the_way_stops_a_command_at_once(cli, pets, encoded, words, name):
    write(name)
    error = cli(*words).error
    assert name in error
    assert "would be lost" in error
    assert Path(name).read_text() == "mine"
    assert not encoded


def test_files_that_a_user_adds_to_our_folders_stay(predict):
    mine = ["out/classifiers/balanced/model.pt", "out/notes.txt", "out/classifiers/own/model.pt"]
    for name in mine:
        write(name)
    predict()
    shutil.copytree("out/classifiers/balanced", "out/classifiers/shipped")
    shipped = contents("out/classifiers/shipped")
    predict("--seed", 1)
    assert [Path(name).read_text() for name in mine] == ["mine"] * 3
    assert contents("out/classifiers/shipped") == shipped


@pytest.mark.parametrize(
    "name", ["report.html", "config.yaml", "classifiers/balanced", "classifiers"]
)
@pytest.mark.parametrize("options", [{}, {"output_dir": "runs/run"}])
def test_what_the_user_has_edited_or_linked_is_theirs(name, options):
    save("first", **options)
    path = Path("runs/run", name)
    if path.is_dir():
        path.symlink_to(path.rename("shipped").resolve())
    else:
        write(path)
    before = contents("runs/run"), contents("shipped")
    with pytest.raises(UserError, match=f"{name} is"):
        save("second", **options)
    assert (contents("runs/run"), contents("shipped")) == before


def test_a_file_that_appears_during_the_work_is_not_replaced():
    with pytest.raises(UserError, match="would be lost"):
        save("ours", output_dir="out", meanwhile=lambda: write("out/report.html"))
    assert contents("out") == {"report.html": b"mine"}


def test_an_edited_classifier_of_another_method_stays_whole():
    save("first", run_files(["dat"]))
    write("runs/run/classifiers/dat/classifier.json")
    save("second", seed=1)
    kept = contents("runs/run/classifiers/dat")
    assert kept == {"classifier.json": b"mine", "tensors.safetensors": b"first"}


def test_two_datasets_with_the_default_output_are_both_kept(cli, pets, tiny_clip, quick_figures):
    shutil.copytree("pets", "cars")
    pets.replace({"cat": "van", "dog": "bus"}).to_csv("cars/metadata.csv", index=False)
    model = ("--model.name", tiny_clip)
    assert cli("diagnose", "--data.root", "pets", *model).error is None
    assert cli("predict", "--data.root", "pets", "--methods", "dat", *model).error is None
    first = contents("runs/run")
    assert {"diagnose/diagnose.html", "classifiers/dat/classifier.json"} <= first.keys()
    for _ in range(2):
        second = cli("predict", "--data.root", "cars", *model)
        assert "run-2" in second.err
    assert contents("runs/run") == first
    assert sorted(path.name for path in Path("runs").iterdir()) == ["run", "run-2"]
    assert json.loads(Path("runs/run-2/metrics.json").read_bytes())["classes"] == ["bus", "van"]
    saved = yaml.safe_load(Path("runs/run-2/config.yaml").read_bytes())
    assert Path(saved["output_dir"]) == Path("runs/run-2").resolve()


def test_each_job_finds_its_own_default_folder_again():
    for name in ("a/config.yaml", "b/config.yaml"):
        write(name, "")
    jobs = [
        {"source": "a/config.yaml"},
        {"source": "b/config.yaml"},
        {"source": "a/config.yaml", "model": {"name": "RN50"}},
        {"source": "a/config.yaml", "data": {"label_column": "age"}},
    ]
    names = ["config", "config-2", "config-3", "config-4"]
    assert [save("first", **job) for job in jobs] == names
    edits = {"methods": ["dat"], "task": {"class_prompts": ["{class}"]}}
    assert [save("again", SWEEP, **job, **edits) for job in jobs[::-1]] == names[::-1]
    assert not list(Path("runs").rglob("earlier_runs"))


def test_a_default_folder_of_the_users_is_passed_over():
    write("runs/run/report.html")
    assert [save("ours"), save("ours")] == ["run-2", "run-2"]
    assert contents("runs/run") == {"report.html": b"mine"}


def test_jobs_that_end_at_the_same_moment_get_a_folder_each():
    together = Barrier(4, timeout=30)

    def job(name):
        return save(name, model={"name": name}, meanwhile=together.wait)

    with ThreadPoolExecutor(4) as pool:
        folders = dict(zip(pool.map(job, "abcd"), "abcd", strict=True))
    assert len(folders) == 4
    for folder, name in folders.items():
        assert set(contents(f"runs/{folder}").values()) == {name.encode()}


@pytest.mark.parametrize("change", ["model", "weights", "images", "prompts", "labels"])
def test_nothing_stale_stays_and_nothing_is_lost(
    cli, predict, pets, draw, save_clip, tiny_clip, change
):
    shutil.copytree(tiny_clip.removeprefix("local-dir:"), "clip")
    words = ["--model.name", "local-dir:clip"]
    predict(*words)
    first = contents("out")
    if change == "model":
        words = ["--model.name", save_clip(seed=1)]
    elif change == "weights":
        shutil.copytree(save_clip(seed=1).removeprefix("local-dir:"), "clip", dirs_exist_ok=True)
    elif change == "images":
        draw(1000).save("pets/test.0.png")
    elif change == "prompts":
        words += ["--task.class_prompts", "a {class}"]
    else:
        pets.loc[0, "label"] = "dog"
        pets.to_csv("pets/metadata.csv", index=False)
    assert "earlier_runs" in cli(*PREDICT, "--methods", "zero_shot", *words).err
    assert [path.name for path in Path("out/classifiers").iterdir()] == ["zero_shot"]
    assert contents("out/earlier_runs/1") == first
    assert cli("collect", "out").error is None
    assert pd.read_csv("runs/table/table.csv")["method"].tolist() == ["zero_shot"]


def test_the_same_job_replaces_its_results_and_keeps_its_studies(cli, predict, quick_figures):
    sweep = ("sweep", *PREDICT[1:], "--sweep.grid.k", "[2]", "--data.evaluate", "val")
    first = predict()
    second = predict("--task.class_prompts", "a {class}")
    assert not second.equals(first)
    results = contents("out")
    assert cli(*sweep).error is None  # with other prompts, which displaces nothing
    assert contents("out").items() > results.items()
    assert cli(*sweep, "--task.class_prompts", "a {class}").error is None
    assert cli("predict", "--config", "out/config.yaml", "--methods", "dat").error is None
    assert contents("out").keys() >= {*results, "sweep/sweep.json"}
    assert not Path("out/earlier_runs").exists()


def test_a_study_of_another_model_does_not_join_the_results():
    save("first", output_dir="out")
    first = contents("out")
    save("second", DIAGNOSE, output_dir="out", model={"name": "RN50"})
    assert set(contents("out").values()) == {b"second"}
    assert contents("out/earlier_runs/1") == first


@pytest.mark.parametrize("model", ["ViT-B-32", "RN50"])
def test_a_kill_at_any_rename_loses_nothing_and_blocks_nothing(monkeypatch, model):
    replace = Path.replace
    for fatal in count():
        first, second = (
            {"output_dir": f"{fatal}"},
            {"output_dir": f"{fatal}", "model": {"name": model}},
        )
        save("first", **first)
        renames = iter(range(fatal))
        with monkeypatch.context() as patch, suppress(StopIteration, RuntimeError):
            patch.setattr(
                Path, "replace", lambda *paths, left=renames: (next(left), replace(*paths))
            )
            save("second", **second)
            break
        found = contents(f"{fatal}")
        assert "metrics.json" not in found or len(set(found.values())) == 1
        save("third", **second)
        assert list(contents(f"{fatal}").values()) == [b"third"] * 8
        aside = list(contents(f"{fatal}/earlier_runs").values())
        assert aside.count(b"first") == (8 if model == "RN50" else 0)
    assert fatal >= 8


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_commands_mixes_two_models_or_loses_a_models_last_results(seed):
    choose, latest = random.Random(seed).choice, {}
    for step in range(12):
        model, options = choose("abc"), choose([{}, {"output_dir": "runs/run"}])
        parts = choose([RESULTS, run_files(["dat"]), DIAGNOSE, SWEEP])
        save(f"{model}{step}", parts, model={"name": model}, **options)
        latest |= {(model, part): f"{model}{step}".encode() for part in parts}
        for folder in Path("runs").iterdir():
            assert len({text[0] for text in contents(folder).values()}) == 1
        assert set(latest.values()) <= set(contents("runs").values())


def test_a_folder_of_release_0_2_is_ours_and_is_kept(cli, pets, tiny_clip):
    config = load_config("pets.yaml").model_dump(mode="json", include={"data", "task", "model"})
    header = "# The resolved config of a lightning_clip run. Pass it to --config to repeat the run."
    for name, text in {
        "config.yaml": f"{header}\nseed: 0\n{yaml.safe_dump(config)}",
        "metrics.json": '{\n "format_version": 1,\n "release": "0.2.0"',
        "predictions.parquet": "PAR1",
        "report.html": "<!doctype html>\n<title>run · lightning_clip</title> with a remark",
        "diagnose/diagnose.html": '<meta name="format_version" content="1">',
        "diagnose/pca.png": "PNG",
    }.items():
        write(f"runs/run/{name}", text)
    first = contents("runs/run")
    assert save("other", data={"dataset": "demo"}) == "run-2"
    assert cli("predict", "--data.root", "pets", "--model.name", tiny_clip).error is None
    assert contents("runs/run/earlier_runs/1") == first
    assert json.loads(Path("runs/run/metrics.json").read_bytes())["samples"]["read"] == 16


def test_a_damaged_record_loses_nothing_and_blocks_nothing(predict):
    predict("--methods", "zero_shot")
    first, record = contents("out"), Path("out/.lightning_clip/record.json")
    record.write_text(record.read_text().replace("report", "peport"))
    predict("--methods", "zero_shot")
    assert contents("out/earlier_runs/1") == first


def test_a_list_of_images_goes_when_the_next_run_has_none(predict):
    intact = Path("pets/train.0.png").read_bytes()
    write("pets/train.0.png")
    predict("--data.skip_unreadable", "true")
    assert pd.read_csv("out/left_out.csv")["key"].tolist() == ["train.0.png"]
    Path("pets/train.0.png").write_bytes(intact)
    predict()
    assert not Path("out/left_out.csv").exists()


def test_a_figure_that_is_no_longer_drawn_does_not_stay():
    save("first", DIAGNOSE)
    with saving(load_config(), DIAGNOSE) as (_, staged):
        write(staged / "diagnose/diagnose.html", "second")
    assert contents("runs/run") == {"diagnose/diagnose.html": b"second"}


def test_classify_replaces_its_own_table_unless_that_was_edited(cli, predict):
    predict()
    words = ("classify", "--classifier=out/classifiers/balanced", "--output=new.parquet")
    for images in ("pets/test.1*", "pets/test.2.png"):
        assert cli(*words, "--images", images).error is None
    ours = pd.read_parquet("new.parquet")
    assert ours["key"].tolist() == ["test.2.png"]
    of_release_0_2 = ours.filter(regex="^(key|prediction|score:)")
    of_release_0_2.attrs = {"format_version": 1}
    for table in (ours, of_release_0_2):
        for edited in (table.assign(label="cat"), table.assign(prediction="lynx")):
            edited.to_parquet("new.parquet")
            assert "would be lost" in cli(*words, "--images", "pets").error
            pd.testing.assert_frame_equal(pd.read_parquet("new.parquet"), edited)
    of_release_0_2.to_parquet("new.parquet")
    assert cli(*words, "--images", "pets/test.2.png").error is None


def test_saving_a_classifier_replaces_only_an_unedited_one(pets):
    classifiers = lightning_clip.predict("pets.yaml").classifiers
    write("mine/model.pt")
    for name in ("zero_shot", "balanced"):
        classifiers[name].save("mine")
    assert contents("mine") == contents("out/classifiers/balanced") | {"model.pt": b"mine"}
    description = Path("mine/classifier.json")
    write(description, description.read_text().replace('"dog"', '"hound"'))
    write("theirs/tensors.safetensors")
    for folder in ("mine", "theirs"):
        before = contents(folder)
        with pytest.raises(UserError, match="would be lost"):
            classifiers["zero_shot"].save(folder)
        assert contents(folder) == before


def test_a_new_kind_of_output_is_known_as_ours_from_the_record():
    save("ours", in_folder("novel", "figure.png"), output_dir="out")
    assert our_entries(Path("out"), ["novel", "cats"]) & {"novel", "cats"} == {"novel"}
