"""Which methods a run gets, and with which settings."""

import json
import re
from pathlib import Path

import pytest
import yaml

from lightning_clip.methods.registry import CATALOG


@pytest.mark.parametrize("command", ["predict", "diagnose", "download"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "[dta]"], "Did you mean 'dat'"),
        (["--settings.dat.lambda", "1"], "Did you mean 'lambda_'"),
        (["--settings.dat.k", "0"], "settings.dat.k"),
        (["--settings.blip_clip_image.vote", "loud"], "settings.blip_clip_image.vote"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_loads(cli, command, flags, message):
    done = cli(command, "--data.root", ".", "--model.name", "no-such-model", *flags)
    assert message in done.error
    assert "\n" not in done.error


def test_all_runs_every_method_but_those_that_caption(cli, pets):
    done = cli("predict", "--config", "pets.yaml", "--methods", "all")
    assert done.error is None
    assert scored() == [name for name in CATALOG if not name.startswith("blip")]
    assert "all leaves out blip_clip_image, blip_clip_caption (captioning" in done.err
    assert yaml.safe_load(Path("out/config.yaml").read_bytes())["methods"] == scored()


@pytest.mark.parametrize(
    ("edit", "flags", "left_out", "reason"),
    [
        (
            lambda t: t.assign(attribute=None),
            [],
            "dat tie dfr group_weighted",
            "needs attribute labels",
        ),
        (
            lambda t: t.drop(columns="attribute"),
            ["--task.attributes", "[]", "--task.subclasses", "{}"],
            "fine_grained tie tie_star orth_cali roboshot",
            "tie, tie_star, orth_cali, roboshot (needs the values of the spurious attribute",
        ),
        (
            lambda t: t[t.split == "test"],
            [],
            "dat dat_star tie tie_star linear_probe dfr balanced balanced_star "
            "class_weighted group_weighted jtt",
            "where the data has no image",
        ),
        (
            lambda t: t,
            ["--data.evaluate", "val"],
            "dfr balanced balanced_star auto class_weighted group_weighted jtt",
            "would fit on the labels of val",
        ),
    ],
)
def test_all_says_in_one_line_what_the_data_rules_out(cli, pets, edit, flags, left_out, reason):
    edit(pets).to_csv("pets/metadata.csv", index=False)
    done = cli("predict", "--config", "pets.yaml", "--methods", "[all]", *flags)
    assert done.error is None
    missing = {*left_out.split(), "blip_clip_image", "blip_clip_caption"}
    assert CATALOG.keys() - scored() == missing
    (line,) = (line for line in done.err.splitlines() if line.startswith("all leaves out"))
    assert missing <= set(re.findall(r"\w+", line))
    assert reason in line


def test_a_method_that_is_named_beside_all_must_run(cli, pets):
    flags = ["--methods", "[all, fine_grained]", "--task.subclasses", "{}"]
    assert "needs finer names" in cli("predict", "--config", "pets.yaml", *flags).error


def scored():
    return list(json.loads(Path("out/metrics.json").read_bytes())["methods"])


def test_the_tables_mark_the_methods_that_were_given_subclass_names(cli, pets):
    flags = ("predict", "--config", "pets.yaml", "--methods", "[zero_shot, label_free]")
    assert cli(*flags).out.count("with subclass names") == 1
    assert "subclass names" not in cli(*flags, "--task.subclasses", "{}").out
