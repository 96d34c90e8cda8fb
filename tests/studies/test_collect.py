import json
import re
import shutil
import statistics
import subprocess
import sys

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from lightning_clip import __version__
from lightning_clip.config.load import dump_config, merge
from lightning_clip.embedding.encoded import Run
from lightning_clip.methods.registry import make_method
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.report.formatting import latex
from lightning_clip.studies.collect import command
from lightning_clip.studies.collect.runs import collect
from lightning_clip.utils.errors import UserError


@pytest.fixture(scope="module")
def metrics(make_data):
    """Real metrics, so that a change of their format shows here."""
    from lightning_clip.config.run import Config

    data, method = make_data(), make_method("dat", {})
    scores = method.fit(data.prompts, data.pool(method)).score(data.queries(method, "test"))
    return evaluate(Run(Config(), data, {"dat": method}, {"dat": scores}))


@pytest.fixture
def add_run(tmp_path, configure, metrics):
    def add(name, worst, keys="ab", root="pets", others=(), **options):
        (tmp_path / root).mkdir(exist_ok=True)
        folder = tmp_path / "runs" / name
        folder.mkdir(parents=True)
        config = configure(**merge(options, {"data": {"root": str(tmp_path / root)}}))
        (folder / "config.yaml").write_text(dump_config(config), encoding="utf-8")
        changed = merge(metrics, {"methods": {"dat": {"worst_group": worst}}})
        for method, figures in dict(others).items():
            changed["methods"][method] = metrics["methods"]["dat"] | figures
        (folder / "metrics.json").write_text(json.dumps(changed))
        pd.DataFrame({"key": list(keys)}).to_parquet(folder / "predictions.parquet")
        return folder

    return add


def test_seeds_are_averaged_and_each_model_has_its_rows(add_run, tmp_path, capsys):
    worsts = [0.5, 0.6, 0.85]
    for seed, worst in enumerate(worsts):
        add_run(f"seed{seed}", worst, seed=seed)
    add_run("repeat", 0.5, data={"batch_size": 2})
    add_run("wide", 0.9, model={"name": "RN50"})
    command.run([tmp_path / "runs", tmp_path / "runs" / "seed1"], tmp_path / "table")
    rows = pd.read_csv(tmp_path / "table" / "table.csv")
    assert rows["seeds"].tolist() == [3, 1]
    assert rows["worst_group"].tolist() == pytest.approx([statistics.mean(worsts), 0.9])
    assert rows["worst_group_sd"][0] == pytest.approx(statistics.stdev(worsts))
    printed = capsys.readouterr().out
    assert re.search(r"\| ViT-B-32 \(openai\) \| DAT \|.*\| 65\.0 ± 18\.0 \|", printed)
    assert re.search(r"\| RN50 \(openai\) \| DAT \|.*\| 90\.0 \|", printed)
    assert "with ViT-B-32 (openai), the 3 seeds vary the method's own random draws" in printed
    assert r"65.0 $\pm$ 18.0" in (tmp_path / "table" / "table.tex").read_text()


def test_datasets_stand_side_by_side_and_the_best_is_bold(add_run, tmp_path, metrics):
    dat = metrics["methods"]["dat"]
    poor = {"worst_group": 0.7, "mean": 0.1, "gap": 0.99, "uses": [], "pool": {"splits": []}}
    add_run("a", 0.8, others={"zero_shot": poor})
    on_val = {"worst_group": 0.6, "pool": {"splits": ["val"]}}
    add_run("b", 0.6, root="cars", others={"zero_shot": poor, "dat": on_val, "my.Own": poor})
    command.run([tmp_path / "runs"], tmp_path)
    mean, gap = (rf"\textbf{{{100 * dat[name]:.1f}}}" for name in ("mean", "gap"))
    text = (tmp_path / "table.tex").read_text()
    assert r"\multicolumn{3}{c}{pets} & \multicolumn{3}{c}{cars}" in text
    assert [line.removesuffix(r" \\").split(" & ") for line in text.splitlines()[-6:-3]] == [
        ["Zero-shot", "none", "70.0", "10.0", "99.0", r"\textbf{70.0}", "10.0", "99.0"],
        ["DAT", "class+attribute (train)", r"\textbf{80.0}", mean, gap, "60.0", mean, gap],
        ["Own", "none", "-", "-", "-", r"\textbf{70.0}", "10.0", "99.0"],
    ]
    assert "On cars, for DAT, the labels are: class+attribute (val)." in text
    assert "| **80.0** |" in (tmp_path / "table.md").read_text()


def test_a_worst_class_is_not_called_a_worst_group(add_run, tmp_path, capsys):
    add_run("a", 0.5)
    file = add_run("b", 0.5, root="cars") / "metrics.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"worst_over": "classes"}))
    command.run([tmp_path / "runs"], tmp_path)
    notes = re.findall(r"On (\w+), the worst is taken over (\w+)", capsys.readouterr().out)
    assert notes == [("cars", "classes")]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(add_run, tmp_path):
    for seed in (0, 1):
        add_run(f"{seed}", seed / 2, root="[é] 5% a_b & $#{ ^~\\input", seed=seed)
    command.run([tmp_path / "runs"], tmp_path)
    start = r"\documentclass{article}\usepackage{booktabs, graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(start + r"\input{table}\end{document}")
    words = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"]
    subprocess.run(words, cwd=tmp_path, check=True, timeout=60)


@pytest.mark.parametrize(
    "worst, keys, data, varies",
    [
        (0.5, "ba", {}, "nothing"),
        (0.6, "ac", {}, "the split"),
        (0.6, "ac", {"max_per_group": 5}, "the sample of each group"),
    ],
)
def test_it_says_what_the_seed_varies(add_run, worst, keys, data, varies):
    runs = [add_run("a", 0.5, data=data), add_run("b", worst, keys, data=data, seed=1)]
    assert collect(runs)["seed_varies"][0].startswith(varies)


@pytest.mark.parametrize(
    "options, column, names",
    [
        ({"settings": {"dat": {"k": 3}}}, "method", ["dat", "dat (k=3)"]),
        ({"task": {"class_prompts": ["{class}"]}}, "dataset", ["pets [a]", "pets [b]"]),
        ({"data": {"max_per_group": 5}}, "dataset", ["pets [a]", "pets [b]"]),
    ],
)
def test_runs_that_differ_in_more_than_the_seed_stay_apart(add_run, options, column, names):
    rows = collect([add_run("a", 0.5), add_run("b", 0.7, seed=1, **options)])
    assert rows[column].tolist() == names
    assert rows["worst_group"].tolist() == [0.5, 0.7]


def test_names_stay_text_in_every_format(add_run, tmp_path):
    name = "=1+1|<b>*x*_y_ [a](b) `c` &amp; $z$ 5% \\input #"
    command.run([add_run("a", 0.5, root=name)], tmp_path)
    assert pd.read_csv(tmp_path / "table.csv")["dataset"][0] == f"'{name}"
    tokens = MarkdownIt().enable("table").parse((tmp_path / "table.md").read_text())
    cells = [[(t.type, t.content) for t in token.children or []] for token in tokens]
    assert [("text", f"{name} worst")] in cells
    assert latex(name) in (tmp_path / "table.tex").read_text()
    want = r"{[}\textbackslash{}x\{\} 5\% a\_b\&\$\# \textasciitilde{}\textasciicircum{}-{}-"
    assert latex("[\\x{}\n\n5% a_b&$# ~^--") == want


def test_broken_and_conflicting_runs_are_named(add_run, tmp_path):
    first, second = add_run("first", 0.5), add_run("second", 0.6)
    with pytest.raises(UserError, match=r"first and .*second ran dat with the same"):
        collect([first, second])
    with pytest.raises(UserError, match=r"nowhere holds no metrics\.json"):
        collect([first, tmp_path / "nowhere"])
    for content, cause in (('{"format_version": 9}', "format is 9"), ("{", ""), ("[]", "")):
        (second / "metrics.json").write_text(content)
        with pytest.raises(UserError, match=f"second is not a whole run.*{cause}"):
            collect([second])


def test_releases_are_not_averaged(add_run, tmp_path):
    add_run("new", 0.6, seed=1)
    first = add_run("first", 0.5) / "metrics.json"
    first.write_text(first.read_text().replace('"release"', '"unknown"'))
    table = collect([tmp_path / "runs"]).set_index("method")["worst_group"]
    assert table.to_dict() == {
        "dat (herdings=1, release=0.1.0)": 0.5,
        f"dat (release={__version__})": 0.6,
    }


def test_1_and_1_point_0_are_one_setting(add_run, tmp_path):
    add_run("whole", 0.5, settings={"dat": {"lambda_": 1}})
    add_run("decimal", 0.7, settings={"dat": {"lambda_": 1.0}}, seed=1)
    assert collect([tmp_path / "runs"])["seeds"].tolist() == [2]


def test_collect_and_coverage_import_no_torch(add_run, tmp_path):
    code = (
        "import sys, lightning_clip.studies.coverage.command\n"
        "from lightning_clip.cli.main import main\n"
        "main(['collect', sys.argv[1], '--output', sys.argv[2]])\n"
        "assert 'torch' not in sys.modules"
    )
    words = [sys.executable, "-c", code, add_run("a", 0.5), tmp_path]
    subprocess.run(words, check=True, timeout=120)
