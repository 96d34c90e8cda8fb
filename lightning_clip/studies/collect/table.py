"""The collected figures as a paper sets them: datasets across, methods down, the best in bold."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from lightning_clip.report.formatting import latex, markdown, percent
from lightning_clip.report.wording import noun_for

LEADING = ("Method", "Labels")
FIGURES = {"worst_group": "Worst", "mean": "Mean", "gap": "Gap"}


class Cell(NamedTuple):
    text: str
    is_best: bool = False


@dataclass(frozen=True)
class Table:
    datasets: list[str]
    blocks: dict[str, list[list[Cell]]]  # each model's rows: LEADING, then FIGURES for each dataset
    notes: list[str]


def arrange(results: pd.DataFrame) -> Table:
    """`results` has a row for each dataset, model and method."""
    datasets = list(results["dataset"].unique())
    pools = results["pool"].map(lambda pool: f" ({pool})" if pool else "")
    results = results.assign(given=results["labels"] + pools)
    # A row shows the labels of its first dataset. The notes name those that differ elsewhere.
    results["shown"] = results.groupby(["model", "title"])["given"].transform("first")
    blocks = {}
    for model in results["model"].unique():
        block = results[results["model"] == model]
        columns = [
            _column(block[block["dataset"] == dataset], figure)
            for dataset in datasets
            for figure in FIGURES
        ]
        methods = block.sort_values("place", kind="stable").drop_duplicates("title")
        blocks[model] = [
            [Cell(title), Cell(labels), *(column.get(title, Cell("-")) for column in columns)]
            for title, labels in zip(methods["title"], methods["shown"], strict=True)
        ]
    return Table(datasets, blocks, _notes(results))


def as_markdown(table: Table) -> str:
    def line(cells: list[Cell]) -> str:
        texts = (f"**{markdown(text)}**" if is_best else markdown(text) for text, is_best in cells)
        return f"| {' | '.join(texts)} |"

    figures = [f"{data} {name.lower()}" for data in table.datasets for name in FIGURES.values()]
    lines = [
        line([Cell(name) for name in ("Model", *LEADING, *figures)]),
        "|" + " --- |" * (1 + len(LEADING)) + " --: |" * len(figures),
        *(line([Cell(model), *row]) for model, rows in table.blocks.items() for row in rows),
    ]
    return "\n".join([*lines, "", *map(markdown, table.notes), ""])


def as_latex(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    def span(columns: int, alignment: str, text: str) -> str:
        return rf"\multicolumn{{{columns}}}{{{alignment}}}{{{text}}}"

    leading, width = len(LEADING), len(FIGURES)
    total = leading + width * len(table.datasets)
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{latex(' '.join(table.notes))}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # only ever shrinks
        rf"\begin{{tabular}}{{*{{{total}}}{{l}}}}",  # left: figures with and without ± align
        r"\toprule",
        line([""] * leading + [span(width, "c", latex(name)) for name in table.datasets]),
        "".join(rf"\cmidrule(lr){{{n + 1}-{n + width}}}" for n in range(leading, total, width)),
        line([*LEADING, *list(FIGURES.values()) * len(table.datasets)]),
    ]
    for model, rows in table.blocks.items():
        lines += [r"\midrule", line([span(total, "l", rf"\itshape {latex(model)}")])]
        for row in rows:
            lines.append(line([rf"\textbf{{{latex(t)}}}" if best else latex(t) for t, best in row]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _column(rows: pd.DataFrame, figure: str) -> dict[str, Cell]:
    """By method. All that read the same as the best are best; a method on its own is not."""
    best = percent(rows[figure].min() if figure == "gap" else rows[figure].max())
    cells = {}
    for row in rows.to_dict("records"):
        mean, varies = percent(row[figure]), row["seed_varies"] not in ("", "nothing")
        spread = f" ± {percent(row[f'{figure}_sd'])}" if varies else ""
        cells[row["title"]] = Cell(mean + spread, mean == best and len(rows) > 1)
    return cells


def _notes(results: pd.DataFrame) -> list[str]:
    worst = " or ".join(sorted(set(map(noun_for, results["worst_over"])), reverse=True))
    notes = [
        f"Accuracy in percent: the worst {worst}, the mean over images, and the gap between them.",
        "Bold is a model's best figure on a dataset, whatever labels the method uses.",
    ]
    ungrouped = results.loc[results["worst_over"] != "groups", ["dataset", "worst_over"]]
    notes += [
        f"On {dataset}, the worst is taken over {over}, not over groups."
        for dataset, over in ungrouped.drop_duplicates().to_numpy()
    ]

    def sentences(rows: pd.DataFrame, columns: list[str], words: str) -> list[str]:
        return [
            f"On {dataset}, for {_who(same, results[results['dataset'] == dataset])}, "
            + words.format(*values)
            for (dataset, *values), same in rows.groupby(["dataset", *columns], sort=False)
        ]

    others = results[results["given"] != results["shown"]]
    notes += sentences(others, ["given"], "the labels are: {}.")
    seeded = results[results["seeds"] > 1]
    if seeded.empty:
        return [*notes, "Each figure is from one run."]
    if (seeded["seed_varies"] != "nothing").any():
        notes.append("± is the standard deviation over seeds, not a confidence interval.")
    varied = seeded[seeded["seed_varies"] != "nothing"]
    notes += sentences(varied, ["seeds", "seed_varies"], "the {} seeds vary {}.")
    causes = ["the same for every seed"] * (len(varied) < len(seeded))
    causes += ["from one run"] * (len(seeded) < len(results))
    return [*notes, f"Figures without ± are {' or '.join(causes)}."] if causes else notes


def _who(rows: pd.DataFrame, scope: pd.DataFrame) -> str:
    """The briefest words that pick these rows out of a dataset's."""
    methods, models = (list(rows[column].unique()) for column in ("title", "model"))
    if len(rows) < (scope["title"].isin(methods) & scope["model"].isin(models)).sum():
        return ", ".join(rows["title"] + " with " + rows["model"])
    who = ", ".join(methods) if len(methods) < scope["title"].nunique() else "every method"
    return f"{who} with {', '.join(models)}" if len(models) < scope["model"].nunique() else who
