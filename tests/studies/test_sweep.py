import json
import shlex
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from lightning_clip.config.studies import SweepConfig
from lightning_clip.methods.base import Method
from lightning_clip.methods.dat import Dat
from lightning_clip.methods.registry import make_method
from lightning_clip.studies.sweep import command
from lightning_clip.studies.sweep.command import print_sweep, write_sweep
from lightning_clip.studies.sweep.grid import grid_points, sweep
from lightning_clip.utils.errors import UserError


@dataclass
class Memory(Method):
    """The label of the nearest image: perfect on any image that leaks into its pool."""

    uses = frozenset({"class"})
    pool: tuple = ("val",)

    def fit(self, prompts, pool):
        self.images, self.labels = pool.embeddings, pool.labels
        return self

    def score(self, queries):
        return torch.eye(2)[self.labels[(queries.embeddings @ self.images.T).argmax(1)]]


def run(data, grid, name="dat", test=True):
    methods = [
        make_method(name, point) for point in grid_points(SweepConfig(method=name, grid=grid), {})
    ]
    return sweep(data, name, methods, list(grid), folds=3, test=test)


def worst_group(data, method, split):
    scores = method.fit(data.prompts, data.pool(method)).score(data.queries(method, split))
    rows = data.table[data.table["split"] == split]
    right = rows["label"] == scores.argmax(1).numpy()
    return right.groupby([rows["label"], rows["attribute"]]).mean().min()


@pytest.mark.parametrize(
    "name, grid",
    [
        ("dat", {"n": [4, 12], "k": [2, 6], "estimator": ["slof", "lof", "knn"]}),
        ("dat", {"lambda_": [0, 3], "aggregation": ["max", "average"], "metric": ["chord"]}),
        ("dat", {"herdings": [1, 3], "shortlist": [2, 8], "lambda_": [1, 9], "n": [6]}),
        ("dat_star", {"n": [5, 9], "metric": ["tangent", "chord"]}),
        ("balanced", {"pool": ["train"]}),
    ],
)
def test_shared_work_gives_what_separate_fits_give(make_data, name, grid):
    data = make_data(noise=0.5)
    found = run(data, grid, name)
    for split in ("val", "test"):
        want = [worst_group(data, make_method(name, s), split) for s in found.settings]
        np.testing.assert_allclose(found.results[f"{split}_worst_group"], want)
    assert found.results["val_worst_group"][found.ranking[0]] == found.results.val_worst_group.max()


def test_neighbours_are_searched_once_for_each_n_and_split(make_data, monkeypatch):
    searches, search = [], Dat.densities
    monkeypatch.setattr(Dat, "densities", lambda d, *z: searches.append(d.n) or search(d, *z))
    run(make_data(), {"k": [2, 3], "n": [4, 8], "lambda_": [1, 2], "estimator": ["slof", "knn"]})
    assert sorted(searches) == [4, 4, 8, 8]


def test_test_labels_change_no_choice(make_data, edited):
    data, grid = make_data(noise=0.5), {"lambda_": [0, 1, 10], "pool": ["train", "val"]}
    flipped = edited(data, label=data.table["label"] ^ data.table["split"].eq("test").astype(int))
    first, second = run(data, grid), run(flipped, grid)
    assert first.ranking == second.ranking
    pd.testing.assert_frame_equal(*(s.results.filter(like="val_") for s in (first, second)))
    np.testing.assert_allclose(first.results["test_mean"], 1 - second.results["test_mean"])
    assert run(data, grid, test=False).results.filter(like="test").columns.empty


@pytest.mark.parametrize("twins", [None, "unit", "_digest"])
@pytest.mark.parametrize("split", ["val", "train"])
def test_a_pool_never_holds_the_image_it_is_judged_on(make_data, edited, twins, split):
    data = make_data({split: 60}, noise=30)  # no signal: only a leak scores above chance
    if twins:
        pairs = data.table.index // 2 * 2
        data = replace(edited(data, **{twins: pairs}), embeddings=data.embeddings[pairs.tolist()])
    assert worst_group(data, Memory((split,)), split) == 1
    found = sweep(data, "memory", [Memory((split,))], ["pool"], folds=5, test=True)
    assert found.chosen_on == split
    assert 0.3 < found.results[f"{split}_mean"][0] < 0.7


def test_test_is_scored_with_the_whole_pool(make_data):
    data = make_data(noise=0.5)
    found = run(data, {"pool": [["train", "val"]]})
    want = worst_group(data, make_method("dat", {"pool": ["train", "val"]}), "test")
    assert found.results.loc[0, ["held_out", "test_worst_group"]].tolist() == [True, want]


def test_a_pool_of_one_unit_is_explained(make_data, edited):
    data = make_data()
    with pytest.raises(UserError, match=r"their data\.unit, pool val is empty"):
        run(edited(data, unit=data.table["split"].factorize()[0]), {"pool": ["val"]})


def test_a_warning_is_not_repeated_for_every_fit(make_data, edited, caplog):
    data = make_data()
    data = edited(data, attribute=data.table["attribute"] * data.table["label"])
    run(data, {"n": [4, 5], "herdings": [1]})
    assert caplog.text.count("leaves out groups") == 1


def test_val_may_be_both_scored_and_swept_as_a_pool(make_data, configure, monkeypatch):
    data = make_data({"train": 8, "val": 8})
    monkeypatch.setattr("lightning_clip.pipeline.encode", lambda *_: data)
    monkeypatch.setattr("lightning_clip.studies.sweep.command.save_figure", lambda *_: None)
    config = configure(data={"evaluate": "val"}, sweep={"grid": {"pool": ["train", "val"]}})
    command.run(config)
    rows = pd.read_parquet(config.output_dir / "sweep/sweep.parquet")
    assert rows[["pool", "held_out"]].to_numpy().tolist() == [["train", False], ["val", True]]


def test_a_pool_that_is_no_setting_cannot_hold_test_either(configure, tmp_path, monkeypatch):
    (tmp_path / "leaky.py").write_text(LEAKY)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="would fit on the labels of test"):
        command.run(configure(sweep={"method": "leaky.Leaky", "grid": {"k": [1, 2]}}))


LEAKY = """
from dataclasses import dataclass
from lightning_clip.methods.zero_shot import ZeroShot

@dataclass
class Leaky(ZeroShot):
    uses = frozenset({"class"})
    pool = ("train", "test")
    k: int = 1
"""


def test_a_setting_may_share_its_name_with_a_result(make_data, tmp_path, monkeypatch):
    @dataclass
    class LowRank(Memory):
        rank: int = 7

    monkeypatch.setattr("lightning_clip.studies.sweep.command.save_figure", lambda *_: None)
    write_sweep(sweep(make_data(), "low_rank", [LowRank()], ["rank"], 2, True), tmp_path)
    row = pd.read_parquet(tmp_path / "sweep.parquet").iloc[0]
    assert (row["settings.rank"], row["rank"]) == (7, 1)


def test_the_printed_flags_spell_a_text_setting_as_it_is(make_data, tmp_path, capsys):
    @dataclass
    class Worded(Memory):
        word: str = 'a "café"'

    print_sweep(sweep(make_data(), "worded", [Worded()], ["word"], 2, True), tmp_path)
    flags = capsys.readouterr().out.partition("To use it: ")[2].splitlines()[0]
    assert shlex.split(flags) == ["--settings.worded.word", 'a "café"']


def test_a_sweep_never_falls_back_on_test(make_data):
    with pytest.raises(UserError, match="chooses on val"):
        run(make_data({"test": 5}), {"k": [2]})


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "sweep.grid is empty"),
        ({"grid": {"k": []}}, "sweep.grid"),
        ({"grid": {"lambda": [1]}}, "Did you mean 'lambda_'"),
        ({"grid": {"k": [3, 0]}}, "sweep.grid.*k.*greater than 0"),
        ({"grid": {"pool": [["val", "test"]]}}, "only reports test"),
        ({"grid": {"k": list(range(1, 200)), "n": list(range(2, 200))}}, "limit"),
        ({"method": "dta", "grid": {"k": [1]}}, "no method"),
    ],
)
def test_a_bad_grid_fails_before_encoding(configure, encoding_gives, options, message):
    asked = encoding_gives(None)
    with pytest.raises(UserError, match=message):
        command.run(configure(sweep=options))
    assert not asked


def test_the_shipped_ablations_make_up_the_whole_grid(configure):
    whole = configure("ablation_all.yaml").sweep
    parts = ("lambda", "n", "k", "aggregation", "estimator", "pool")
    grids = [configure(f"ablation_{part}.yaml").sweep.grid for part in parts]
    assert {name: values for grid in grids for name, values in grid.items()} == whole.grid
    assert all(
        configure(f"ablation_{part}.yaml").settings["dat"]["herdings"] == "1"
        for part in (*parts, "all")
    )
    assert len(grid_points(whole, {})) == 7 * 3 * 5 * 3 * 3 * 2


def test_the_command_writes_results_and_grouped_runs(make_data, configure, encoding_gives, capsys):
    encoding_gives(make_data())
    grid = {"lambda_": ["10", "0", "0.0"], "pool": ["train", "val"]}
    config = configure(sweep={"grid": grid, "tracked_runs": 1}, wandb={"mode": "offline"})
    command.run(config)
    folder = config.output_dir / "sweep"
    table = pq.read_table(folder / "sweep.parquet")
    assert table.schema.metadata[b"format_version"] == b"1"
    rows = table.to_pandas()
    assert rows["held_out"].tolist() == [False, True, False, True]
    best = rows.loc[rows["rank"].idxmin()]
    assert best["test_worst_group"] == best.filter(like="test_group/").min()
    summary = json.loads((folder / "sweep.json").read_text())
    assert summary["chosen"]["val"]["worst_group"] == rows["val_worst_group"].max()
    assert [point["value"] for point in summary["curves"]["lambda_"]] == [0, 10]
    assert f"--settings.dat.lambda_ {best['lambda_']}" in capsys.readouterr().out
    logs = [path.read_bytes() for path in config.output_dir.glob("wandb/offline-run-*/*.wandb")]
    assert [b"out-sweep" in log and b"worst_group" in log for log in logs] == [True, True]


def test_a_worst_class_is_not_called_a_worst_group(make_data, tmp_path, capsys):
    data = make_data()
    blank_val = data.table["attribute"].mask(data.table["split"] == "val", -1)
    result = run(replace(data, table=data.table.assign(attribute=blank_val)), {"k": [2, 6]})
    write_sweep(result, tmp_path)
    print_sweep(result, tmp_path)
    assert "Chosen by the worst class of" in capsys.readouterr().out
    figure = command.draw_curves(json.loads((tmp_path / "sweep.json").read_text()))
    labels = {text.get_text() for text in figure.legends[0].get_texts()}
    assert {"val worst class", "test worst group"} <= labels
