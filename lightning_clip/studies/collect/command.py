"""collect: many runs as one paper's table."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pandas as pd

from lightning_clip.report.folder import check_folder, saving_in
from lightning_clip.report.text import percent
from lightning_clip.studies.collect.runs import collect
from lightning_clip.utils.console import log
from lightning_clip.utils.formats import latex, markdown, save_csv, save_text
from lightning_clip.utils.versions import REPORTS_VERSION

FILES = {"table": ["table.csv", "table.md", "table.tex"]}
LEADING = ("Dataset", "Method", "Labels")
COLUMNS = {"worst_group": "Worst", "mean": "Mean", "gap": "Gap"}


def run(runs: list[Path], output: Path) -> None:
    """`runs` are output folders of predict, or folders above them. `output` is a folder."""
    check_folder(output, FILES)
    results = collect(runs)
    with saving_in(output, FILES) as staged:
        text = write_tables(results, staged)
    print(text, end="")
    log.info("Wrote table.csv, table.md and table.tex to %s", output)


@dataclass(frozen=True)
class PaperTable:
    models: list[str]
    rows: list[list[str]]  # LEADING, then COLUMNS for each model
    notes: list[str]


def write_tables(results: pd.DataFrame, folder: Path) -> str:
    """Write table.csv, table.md and table.tex, and return the Markdown."""
    table = _arrange(results)
    save_csv(folder / "table.csv", results)
    save_text(folder / "table.tex", _latex(table))
    text = _markdown(table)
    save_text(folder / "table.md", f"<!-- format_version: {REPORTS_VERSION} -->\n\n{text}")
    return text


def _arrange(results: pd.DataFrame) -> PaperTable:
    models = list(results["model"].unique())
    rows = []
    for dataset, block in results.groupby("dataset", sort=False):
        for (method, labels, pool), runs in block.groupby(["method", "labels", "pool"], sort=False):
            by_model = {run["model"]: run for run in runs.to_dict("records")}
            cells = [_cell(by_model.get(model), figure) for model in models for figure in COLUMNS]
            rows.append([dataset, method, f"{labels} ({pool})" if pool else labels, *cells])
    return PaperTable(models, rows, _notes(results))


def _cell(run: dict | None, figure: str) -> str:
    if run is None:
        return "-"
    varies = run["seed_varies"] not in ("", "nothing")
    return percent(run[figure]) + (f" ± {percent(run[f'{figure}_sd'])}" if varies else "")


def _notes(results: pd.DataFrame) -> list[str]:
    notes = [
        "Accuracy in percent: the worst group, the mean over images, and the gap between them."
    ]
    seeded = results[results["seeds"] > 1]
    if seeded.empty:
        return [*notes, "Each figure is from one run."]
    if (seeded["seed_varies"] != "nothing").any():
        notes.append("± is the standard deviation over seeds, not a confidence interval.")
    for (dataset, count, what), rows in seeded.groupby(
        ["dataset", "seeds", "seed_varies"], sort=False
    ):
        who = _who(rows, results[results["dataset"] == dataset])
        notes.append(f"On {dataset}, for {who}, the {count} seeds vary {what}.")
    if len(seeded) < len(results):
        notes.append("The other figures are from one run.")
    return notes


def _who(rows: pd.DataFrame, scope: pd.DataFrame) -> str:
    """The briefest words that pick these rows out of a dataset's."""
    methods, models = (list(rows[column].unique()) for column in ("method", "model"))
    if len(rows) < (scope["method"].isin(methods) & scope["model"].isin(models)).sum():
        return ", ".join(rows["method"] + " with " + rows["model"])
    who = ", ".join(methods) if len(methods) < scope["method"].nunique() else "every method"
    return f"{who} with {', '.join(models)}" if len(models) < scope["model"].nunique() else who


def _markdown(table: PaperTable) -> str:
    figures = [f"{model} {name.lower()}" for model in table.models for name in COLUMNS.values()]
    header, *rows = (
        [markdown(cell) for cell in row] for row in [[*LEADING, *figures], *table.rows]
    )
    rule = ["---"] * len(LEADING) + ["--:"] * len(figures)
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([*lines, "", *map(markdown, table.notes), ""])


def _latex(table: PaperTable) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    def span(columns: int, alignment: str, text: str) -> str:
        return rf"\multicolumn{{{columns}}}{{{alignment}}}{{{text}}}"

    leading, width = len(LEADING) - 1, len(COLUMNS)  # the dataset heads a block of rows
    total = leading + width * len(table.models)
    lines = [
        rf"% format_version: {REPORTS_VERSION}. Needs \usepackage{{booktabs, graphicx}}.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{latex(' '.join(table.notes))}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # only ever shrinks
        rf"\begin{{tabular}}{{{'l' * leading}{'r' * (total - leading)}}}",
        r"\toprule",
        line([""] * leading + [span(width, "c", latex(model)) for model in table.models]),
        "".join(rf"\cmidrule(lr){{{n + 1}-{n + width}}}" for n in range(leading, total, width)),
        line([*LEADING[1:], *list(COLUMNS.values()) * len(table.models)]),
    ]
    for dataset, rows in groupby(table.rows, key=lambda row: row[0]):
        lines += [r"\midrule", line([span(total, "l", rf"\itshape {latex(dataset)}")])]
        lines += [line([latex(cell) for cell in row[1:]]) for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])
