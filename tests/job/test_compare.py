"""Methods x seeds x configs in one command."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lightning_clip import UserError, pipeline

ORIGINAL = pipeline.predict
PLUG_IN = """
from dataclasses import dataclass
from lightning_clip.methods.zero_shot import ZeroShot

@dataclass
class Own(ZeroShot):
    def fit(self, prompts, pool):
        if pool.seed == 1:
            raise ValueError("unlucky")
        return super().fit(prompts, pool)
"""


@pytest.fixture
def compare(cli, pets, monkeypatch):
    """Run pets.yaml and cars.yaml with two seeds. `ran` names the runs that were started."""
    shutil.copytree("pets", "cars")
    Path("cars.yaml").write_text("extends: pets.yaml\ndata: {root: cars}")
    ran, predict = [], pipeline.predict

    def noting(config, backbone, **options):
        ran.append(f"{config.file.stem} {config.seed}")
        return predict(config, backbone, **options)

    def compare(*words, seeds=(0, 1)):
        ran.clear()
        configs = ("--config", "pets.yaml", "cars.yaml", "--methods", "zero_shot")
        done = cli("compare", *configs, "--seeds", *seeds, "--output", "paper", *words)
        done.ran = list(ran)
        return done

    monkeypatch.setattr(pipeline, "predict", noting)
    return compare


def test_it_gives_what_single_runs_give_and_loads_the_model_once(compare, predict, monkeypatch):
    options = ("--methods", "[zero_shot, dat]", "--settings.dat.k", 2, "--data.max_per_group", 3)
    loads, load = [], pipeline.load_backbone
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "load_backbone", lambda *given: loads.append(1) or load(*given))
        done = compare(*options)
    assert (done.error, loads) == (None, [1])
    assert "| pets worst | pets mean | pets gap | cars worst |" in done.out
    table = pd.read_csv("paper/table.csv")
    assert table["seed_values"].tolist() == ["0 1"] * 4

    monkeypatch.setattr(pipeline, "predict", ORIGINAL)
    predict(*options, "--seed", 1)
    alone = Path("out/metrics.json").read_bytes()
    assert Path("paper/pets-seed1/metrics.json").read_bytes() == alone
    assert Path("paper/pets-seed0/metrics.json").read_bytes() != alone


def test_only_runs_whose_inputs_changed_are_repeated(compare, pets, draw):
    def ran(*words):
        return compare(*words, seeds=[0]).ran

    assert ran() == ["pets 0", "cars 0"]
    assert ran("--data.batch_size", 2) == []
    assert compare().ran == ["pets 1", "cars 1"]
    pets.loc[0, "label"] = "dog"
    pets.to_csv("pets/metadata.csv", index=False)
    assert ran() == ["pets 0"]
    draw(1000).save("cars/test.0.png")
    assert ran() == ["cars 0"]
    Path("paper/pets-seed0/predictions.parquet").unlink()
    assert ran() == ["pets 0"]
    assert ran("--rerun") == ran("--task.class_prompts", "a {class}") == ["pets 0", "cars 0"]


def test_a_mistake_in_the_last_config_stops_all_runs(compare):
    Path("cars.yaml").write_text("extends: pets.yaml\nreport: {audit: [colour]}")
    done = compare()
    assert "cars.yaml: report.audit" in done.error
    assert not done.ran
    assert "--seeds" in compare(seeds=[-1]).error


def test_a_failed_run_loses_no_other_and_is_tried_again(compare, monkeypatch):
    predict = pipeline.predict

    def failing(config, backbone, **options):
        if config.output_dir.match("pets-seed0"):
            raise UserError("the disk is away")
        return predict(config, backbone, **options)

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "predict", failing)
        done = compare()
    assert "pets-seed0 failed: the disk is away" in done.err
    assert "1 of 4 runs failed" in done.error
    assert pd.read_csv("paper/table.csv")["seeds"].tolist() == [1, 2]
    again = compare()
    assert (again.error, again.ran) == (None, ["pets 0"])


def test_a_plug_in_that_fails_or_is_edited_runs_again(compare, monkeypatch):
    Path("compared.py").write_text(PLUG_IN)
    monkeypatch.syspath_prepend(".")
    options = ("--config", "pets.yaml", "--methods", "[zero_shot, compared.Own]")
    done = compare(*options)
    assert "unlucky" in done.err
    assert "pets-seed1" in done.error
    seeds = pd.read_csv("paper/table.csv").set_index("method")["seeds"]
    assert seeds.to_dict() == {"zero_shot": 2, "compared.Own": 1}
    assert compare(*options).ran == ["pets 1"]
    Path("compared.py").write_text(f"{PLUG_IN}# edited")
    assert compare(*options).ran == ["pets 0", "pets 1"]


def test_configs_of_one_name_get_a_folder_and_a_column_each(compare):
    for folder in ("long", "short"):
        Path(folder).mkdir()
        text = f"extends: ../pets.yaml\ntask: {{class_prompts: ['a {folder} {{class}}']}}"
        Path(folder, "config.yaml").write_text(text)
    assert compare("--config", "long/config.yaml", "short/config.yaml", seeds=[3]).error is None
    names = pd.read_csv("paper/table.csv")["dataset"].tolist()
    assert names == ["pets [long-config]", "pets [short-config]"]
    assert json.loads(Path("paper/long-config-seed3/metrics.json").read_bytes())["methods"]
