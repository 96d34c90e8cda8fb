"""The loop: a run writes a table, someone fills it in, and the next run learns from it."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import lightning_clip
from lightning_clip.report import labelling
from lightning_clip.utils.errors import UserError

CLASSES = ["cat", "dog"]
ODD_KEYS = ["007", "7", "1e3", "3-4", "=A1", "-5", "TRUE", "größe", "12345678901234567890"]


@pytest.fixture
def setup(tiny_clip, draw):
    """Lay out 60 images, 36 of them labelled, and return every key's true class."""

    def setup(form, **data):
        truth, rows, members = {}, [], {}
        for number in range(60):
            name = (ODD_KEYS + [f"i{n}" for n in range(60)])[number]
            label = CLASSES[number % 2] if number >= 24 else ""
            split = "test" if number >= 48 else "train"
            key = {
                "folders": f"{label or 'unlabelled'}/{name}.png",
                "split folders": f"{split}/{label or 'unlabelled'}/{name}.png",
                "shards": name,
            }.get(form, f"{name}.png")
            truth[key] = CLASSES[number % 2]
            draw(number, number % 2).save(image := io.BytesIO(), "PNG")
            rows.append({"file": key, "label": label, "split": split})
            if form == "shards":
                members[f"{key}.png"] = image.getvalue()
                members[f"{key}.json"] = json.dumps({"label": label, "split": split}).encode()
            else:
                Path("pets", key).parent.mkdir(parents=True, exist_ok=True)
                Path("pets", key).write_bytes(image.getvalue())
        Path("pets").mkdir(exist_ok=True)
        if form == "table":
            pd.DataFrame(rows).to_csv("pets/metadata.csv", index=False)
        if members:
            with tarfile.open("pets/0.tar", "w") as shard:
                for name, content in members.items():
                    entry = tarfile.TarInfo(name)
                    entry.size = len(content)
                    shard.addfile(entry, io.BytesIO(content))
        config = {
            "data": {"root": "pets", **data},
            "task": {"classes": CLASSES},
            "model": {"name": tiny_clip},
            "methods": ["balanced"],
            "trainer": {"accelerator": "cpu", "precision": "32-true"},
            "report": {"to_label": 12, "find_groups": False},
        }
        Path("pets.yaml").write_text(yaml.safe_dump(config))
        return truth

    return setup


def run(*more_labels, **options):
    return lightning_clip.predict("pets.yaml", data={"more_labels": list(more_labels)}, **options)


def sheet(results, kind="suggested"):
    path = results.run.config.output_dir / results.metrics["labelling"][kind]["file"]
    table = pd.read_csv(path, dtype=str, na_filter=False)
    return path, table.set_index(table["key"].str.removeprefix("./").rename(None))


def labelled(results, *splits):
    table = results.run.data.table.query("label >= 0 and split in @splits")
    return {key: CLASSES[label] for key, label in zip(table["key"], table["label"], strict=True)}


@pytest.mark.parametrize("form", ["folders", "split folders", "table", "shards"])
def test_rounds_add_to_the_pool_and_leave_the_scored_images_alone(setup, form):
    truth = setup(form)
    first = results = run()
    pool, edited = labelled(first, "train", "val"), {}
    for _ in range(2):
        path, table = sheet(results)
        assert len(table) == 12
        assert not set(table.index) & {*pool, *labelled(first, "test")}
        assert path.with_suffix(".html").read_text().count("data:image/jpeg") == 12
        answers = {key: truth[key] for key in table.index[2:]}  # two rows stay blank
        table.assign(label=table.index.map(answers)).to_csv(path, index=False)
        edited[path] = path.read_bytes()

        results = run("runs/pets/labelling")
        pool |= answers
        assert labelled(results, "train", "val") == pool
        assert labelled(results, "test") == labelled(first, "test")
        data, method = results.run.data, results.run.methods["balanced"]
        picked = data.pool_of(method, data.rows(method.pool)).is_picked
        assert picked.sum() == len(pool) - len(labelled(first, "train", "val"))
        assert results.run.config.output_dir == first.run.config.output_dir
    run(seed=1)  # another run, which moves the results aside
    assert {path: path.read_bytes() for path in edited} == edited


def test_keys_outlast_a_spreadsheet_and_a_question_mark_is_not_asked_again(setup):
    truth = setup("shards")
    before = run(report={"to_label": 100})
    path, table = sheet(before)
    assert set(ODD_KEYS) <= set(table.index)
    guessed = pd.read_csv(path)  # with numbers read as numbers
    guessed["label"] = ["?", None, *(truth[key].upper() for key in table.index[2:])]
    guessed.sample(frac=1, random_state=0).to_excel(path.with_suffix(".xlsx"), index=False)

    after = run(path.parent)
    answers = {key: truth[key] for key in table.index[2:]}
    assert labelled(after, "train") == labelled(before, "train") | answers
    assert list(sheet(after)[1].index) == [table.index[1]]


def test_the_same_table_is_written_once_and_a_forgotten_one_is_named(setup, caplog):
    setup("table")
    path, table = sheet(run())
    assert sheet(run())[0] == path
    assert "did not use" not in caplog.text
    table.assign(label="cat").to_csv(path, index=False)
    assert sheet(run())[0].name == "2-to_label.csv"
    assert "did not use the labels in '1-to_label.csv'" in caplog.text


def test_the_scored_labels_have_no_say(setup):
    setup("table")
    path, _ = sheet(run())
    table = pd.read_csv("pets/metadata.csv")
    table.loc[table["split"] == "test", "label"] = ["cat", "cat", "dog", ""] * 3
    table.to_csv("pets/metadata.csv", index=False)
    assert sheet(run())[0] == path


def test_a_sample_keeps_the_new_labels(setup):
    truth = setup("folders", max_per_group=5)
    before = run()
    path, table = sheet(before)
    answers = {key: truth[key] for key in table.index}
    table.assign(label=answers.values()).to_csv(path, index=False)
    after = run(path)
    assert labelled(after, "train") == labelled(before, "train") | answers
    assert labelled(after, "test") == labelled(before, "test")


def test_an_image_of_a_scored_patient_is_not_suggested(setup):
    setup("table", unit="patient")
    table = pd.read_csv("pets/metadata.csv").drop(columns="split")
    table["patient"] = np.arange(60) % 40  # the first 20 blank ones have a labelled twin
    table.to_csv("pets/metadata.csv", index=False)
    results = run(report={"to_label": 100})
    patients = table.set_index("file")["patient"]
    scored = set(patients[list(labelled(results, "test"))])
    free = table[table["label"].isna() & ~table["patient"].isin(scored)]
    assert 4 < len(free) < 24
    assert set(sheet(results)[1].index) == set(free["file"])


def test_a_later_table_overrules_and_pack_keeps_the_result(setup, cli, caplog):
    setup("table")
    Path("pets/9.csv").write_text("file;label\ni0.png;cat\ni1.png;1\n")
    Path("pets/10.csv").write_text("key,label\n.\\i0.png,dog\ni1.png,\ni50.png,cat\n")
    files = ["pets/9.csv", "pets/10.csv"]
    results = run(*files)
    assert labelled(results, "train").items() >= {"i0.png": "dog", "i1.png": "dog"}.items()
    assert "labels of scored images, 'i50.png'" in caplog.text
    assert "is not read" not in caplog.text
    more = ("--data.more_labels", json.dumps(files))
    assert cli("pack", "--config", "pets.yaml", *more, "--output", "shards").error is None
    packed = lightning_clip.predict("pets.yaml", data={"root": "shards"})
    assert labelled(packed, "train") == labelled(results, "train")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no such file or folder"),
        ("key,label\n./i0.png,dgo", r"unknown label 'dgo' in row 2 .* Did you mean 'dog'"),
        ("key,label\n./gone.png,\n./away.png,cat", r"no image for row 3 \('./away.png'\)"),
        ("key,label\n./i0.png,cat\ni0.png,dog", "one image different labels: row 2 .* row 3"),
        ("key,answer\n./i0.png,cat", "no column 'label'"),
    ],
)
def test_a_faulty_table_stops_the_run_before_any_encoding(setup, encoded, text, message):
    setup("table")
    if text:
        Path("more.csv").write_text(text)
    with pytest.raises(UserError, match=f"more.csv.*{message}"):
        run("more.csv")
    assert not encoded


def test_a_fault_loses_no_results(setup, monkeypatch, caplog):
    setup("table")
    monkeypatch.setattr(labelling, "to_label", lambda run: 1 / 0)
    assert run().metrics["labelling"] == {}
    assert Path("runs/pets/classifiers/balanced/classifier.json").is_file()
    assert "division by zero" in caplog.text


def test_compare_writes_no_table_and_a_page_needs_images(setup, cli):
    setup("table")
    assert cli("compare", "--config", "pets.yaml", "--output", "paper").error is None
    assert not list(Path("paper").rglob("labelling"))
    done = cli("predict", "--config", "pets.yaml", "--report.images", "false")
    assert "labelling/1-to_label.csv" in done.out
    assert [path.name for path in Path("runs/pets/labelling").iterdir()] == ["1-to_label.csv"]


def test_wrong_labels_are_listed_and_their_corrections_taken(setup, draw):
    setup("table")
    table = pd.read_csv("pets/metadata.csv").query("split == 'test'")
    wrong = {f"{number}.png": CLASSES[number % 2] for number in range(100, 240, 9)}
    for number in range(100, 240):
        key = f"{number}.png"
        draw(number, number % 2).save(f"pets/{key}")
        table.loc[number] = [key, CLASSES[(number + (key in wrong)) % 2], "train"]
    table.to_csv("pets/metadata.csv", index=False)
    path, listed = sheet(run(methods=["auto"]), "suspect")
    answers = listed["likelier"].to_dict()
    assert len(answers) >= 10
    assert answers.items() <= wrong.items()

    listed.assign(label=listed["likelier"]).to_csv(path, index=False)
    after = run(path.parent)
    assert labelled(after, "train").items() >= answers.items()
    assert not after.metrics["labelling"] or answers.keys().isdisjoint(
        sheet(after, "suspect")[1].index
    )
