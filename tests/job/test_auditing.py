"""Audited columns in whole runs, and the examples of docs/auditing.md."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import yaml

import lightning_clip
from lightning_clip.config.load import merge


@pytest.fixture
def table(pets):
    pets["age"] = [f"{row * 7 % 48 + 20}.0" for row in pets.index]
    pets["site"] = ["10", "9", "9.0", "NA", "10", "9"] * 8
    pets["resnet"] = pets["label"]
    pets.to_csv("pets/metadata.csv", index=False)
    return pets


def metrics(folder="out"):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_numbers_are_binned_without_changing_a_prompt_and_the_edges_stay_put(table, predict, cli):
    methods = ("--methods", "[zero_shot, group_prompts]")
    plain, audited = predict(*methods), predict(*methods, "--report.audit", "[age, site]")
    pd.testing.assert_frame_equal(audited.drop(columns=["age", "site"]), plain)
    gaps = metrics()["gaps"]
    assert list(gaps["site"]["values"]) == ["9", "10"]
    saved = yaml.safe_load(Path("out/config.yaml").read_text())["task"]["bins"]
    sizes = pd.cut(audited["age"].astype(float), [0, *saved["age"], 99], right=False).value_counts()
    assert [value["count"] for value in gaps["age"]["values"].values()] == list(sizes.sort_index())

    table.loc[table["split"] == "train", "age"] = "90"
    table.to_csv("pets/metadata.csv", index=False)
    assert cli("predict", "--config", "out/config.yaml", "--output_dir", "again").error is None
    assert metrics("again")["gaps"] == gaps
    fitted = lightning_clip.fit("zero_shot", [[1.0] * 16], config="out/config.yaml")
    assert fitted.config.task.has_attribute_words


def test_each_of_the_attributes_columns_has_its_own_gaps(table, predict):
    columns = ("--data.attribute_column", "[attribute, age]", "--task.attributes", "[]")
    found = predict(*columns, "--task.bins.age", "[40]", "--report.audit", "[age]")
    values = {name: list(column["values"]) for name, column in metrics()["gaps"].items()}
    assert values == {
        "attribute": ["indoors", "outdoors"],
        "age": ["age under 40", "age 40 and over"],
    }
    assert set(found["attribute_original"]) == {"indoors", "outdoors"}


def test_bins_of_a_column_that_is_not_used_are_refused(table, cli):
    unused = ("--task.bins.age", "[40]", "--task.attributes", "[]")
    assert "task.bins has 'age'" in cli("predict", "--config", "pets.yaml", *unused).error


def test_the_manuals_examples_run(table):
    page = (Path(__file__).parents[2] / "docs/auditing.md").read_text("utf-8")
    config = yaml.safe_load(Path("pets.yaml").read_text()) | {"output_dir": "runs/pets"}
    for text in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL):
        config = merge(config, yaml.safe_load(text))
    Path("pets.yaml").write_text(yaml.safe_dump(config))
    lightning_clip.predict("pets.yaml")
    namespace = {}
    exec(*re.findall(r"```python\n(.*?)```", page, re.DOTALL), namespace)
    assert (namespace["gap"]["gap"], namespace["gap"]["clear"]) == (0, False)
