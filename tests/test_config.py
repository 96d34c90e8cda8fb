import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_clip.cli.arguments import parse
from lightning_clip.config.load import dump_config, load_config
from lightning_clip.config.task import Task
from lightning_clip.data.sources.known import DATASETS
from lightning_clip.utils.errors import UserError

SHIPPED = sorted(path.name for path in (Path(__file__).parents[1] / "configs").glob("*.yaml"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configure(text, *flags, encoding="utf-8"):
    Path("project/pets").mkdir(parents=True, exist_ok=True)
    Path("project/c.yaml").write_text(text, encoding)
    return parse(["download", "--config", "project/c.yaml", *flags])[1]["config"]


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_configs_load_by_name_and_survive_saving(name):
    config = load_config(name)
    assert config.output_dir == Path("runs", name.removesuffix(".yaml")).resolve()
    assert configure(dump_config(config)).model_dump() == config.model_dump()


def test_paths_start_at_the_config_and_flags_at_the_working_folder():
    config = configure("data: {root: pets}\ncache_dir: c", "--output_dir", "out #1: [a]")
    assert config.data.root == str(Path("project/pets").resolve())
    assert config.cache_dir == Path("project/c").resolve()
    assert config.output_dir == Path("out #1: [a]").resolve()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_stay_as_typed(encoding):
    config = configure(
        "task:\r\n  classes: [no, yes, 007, 1.10, 猫]\r\ndata:\r\n", encoding=encoding
    )
    assert config.task.classes == ["no", "yes", "007", "1.10", "猫"]


def test_settings_merge_and_survive_other_methods():
    text = "extends: waterbirds.yaml\nsettings: {dat: {n: 20}}"
    config = configure(text, "--methods", "[dat]", "--settings.dat.k=3", "--trainer.devices", "2")
    assert (config.methods, config.trainer.devices) == (["dat"], 2)
    assert [float(config.settings["dat"][name]) for name in ("n", "k", "lambda_")] == [20, 3, 10]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", ["--data.roto", "x"], "Did you mean '--data.root'"),
        ("data: {roto: x}", [], "Did you mean 'data.root'"),
        ("", ["--methods", "[dat,", "tie]"], "Quote a list"),
        ("", ["--trainer.devices", "many"], "trainer.devices: got 'many'"),
        ("data: {metadata: gone.csv}", [], "gone.csv: no such file"),
        ("", ["--seed", str(2**64)], "seed: got"),
        ("", ["--data.split_fractions", "[1, 1]"], "too few values"),
        ("seed: 1\nseed: 2", [], "'seed' is set twice"),
        ("task:\n  classes: [a,\n", [], "line 3"),
        ("extends: c.yaml", [], "back to itself"),
        ("task: {class_prompts: ['a {clas}']}", [], "must contain {class}"),
        ("task: {classes: [a, a]}", [], "'a' twice"),
        ("task: {classes: [cat, dog], subclasses: {cats: [x]}}", [], "Did you mean 'cat'"),
    ],
)
def test_a_mistake_is_one_line_with_its_fix(text, flags, message):
    with pytest.raises(UserError) as caught:
        configure(text, *flags)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_braces_in_names_stay_text():
    task = Task(classes=["{attribute}", "a, {b}"], attributes=["{class}"])
    assert task.group_texts() == [
        ["a photo of a {attribute}, {class}."],
        ["a photo of a a, {b}, {class}."],
    ]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["predict", "--help"], 0),
        (["--version"], 0),
        (["predict"], 1),
        (["predict", "--data.dataset", "waterbird"], 1),
        (["predict", "--config", "demo.yaml", "--data.roto=1"], 1),
    ],
)
def test_help_and_mistakes_need_no_torch(words, status):
    command = [sys.executable, "-X", "importtime", "-m", "lightning_clip", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "pydantic" in imported
    assert "torch" not in imported
    assert "Traceback" not in done.stderr


def test_null_unsets_an_option_and_a_blank_mapping_changes_nothing():
    text = "extends: waterbirds.yaml\nsettings:\ntask: {classes: null}\nseed: 3"
    config = configure(text, "--seed", "null")
    assert (config.seed, config.task.classes) == (0, [])
    assert config.settings == load_config("waterbirds.yaml").settings != {}
    assert configure("coverage: {language_model: null}").coverage.language_model is None


def test_a_flag_may_start_with_a_placeholder_or_a_tilde():
    config = configure("", "--task.class_prompts", "{class} photo", "--output_dir", "~draft")
    assert config.task.class_prompts == ["{class} photo"]
    assert config.output_dir == Path.cwd() / "~draft"


def test_python_callers_may_pass_paths():
    Path("weights.pt").touch()
    options = {"data": {"root": Path()}, "model": {"pretrained": Path("weights.pt")}}
    config = load_config(None, options)
    assert config.data.root == str(Path.cwd())
    assert config.model.pretrained == str(Path.cwd() / "weights.pt")


def test_each_dataset_that_a_config_may_name_has_a_reader():
    for name in ("demo", *DATASETS):
        assert configure(f"data: {{dataset: {name}}}").data.dataset == name
    with pytest.raises(UserError, match=r"data\.dataset: got 'celebA'; expected .*'celeba'"):
        configure("data: {dataset: celebA}")


def test_the_examples_of_the_config_page():
    page = (Path(__file__).parents[1] / "docs/config.md").read_text("utf-8")
    birds, pets, scans = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    for folder in ("birds", "project/birds"):
        Path(folder).mkdir(parents=True)
    flags = shlex.split(" ".join(re.findall(r"^\| `(--.*?)` \|", page, re.MULTILINE)))
    assert configure(birds).settings["dat"]["k"] == "5"
    config = configure(birds, *flags)
    assert (config.data.root, config.methods) == (str(Path.cwd() / "birds"), ["all"])
    tasks = configure(pets).task, configure(scans).task
    prompts = [*tasks[0].class_texts(), *tasks[0].attribute_texts(), tasks[1].class_texts()[1]]
    assert all(f'"{text}"' in page for texts in prompts for text in texts)
