"""The gaps between a column's values, for people: in a sentence, on the page, and in W&B."""

import math
from collections.abc import Iterator
from functools import partial

import pandas as pd

from lightning_clip.metrics.gaps import largest_gaps, strength
from lightning_clip.metrics.schema import Json
from lightning_clip.report.formatting import percent, points
from lightning_clip.report.wording import challengers

TITLES = {
    "recall": "Recall",
    "false_positive_rate": "False-positive rate",
    "prediction_rate": "Prediction rate",
    "accuracy": "Accuracy",
}
COLUMNS = 12  # on the page
STATED_COLUMNS = 4
OWN_MODELS = 2  # prediction columns whose gaps are shown in full
LONGEST_NAME = 40  # characters, in a sentence
CLASSES = 8  # of each kind, in a table
VALUES = 8  # the most that a table sets side by side


def chief_methods(metrics: Json) -> list[str]:
    """The user's own models, the baseline, and the best of our other methods."""
    own = [name for name, method in metrics["methods"].items() if method["is_column"]]
    best = [name for name in challengers(metrics) if name not in own][:1]
    return list(dict.fromkeys([*own[:OWN_MODELS], metrics["baseline"], *best]))


def sentence(metrics: Json, method: str, column: str | None = None) -> str | None:
    """The method's largest gap in errors, in one column or in any."""
    if not (gap := _largest(metrics, method, column)):
        return None
    method, name = _cut(method), _column(gap["column"])
    high, low = (
        f"{_cut(short(gap['column'], end['value']))!r} ({percent(end['rate'])}%)"
        for end in (gap["high"], gap["low"])
    )
    least, most = gap["interval"]
    if gap["clear"]:
        return (
            f"{method} {_deed(gap, metrics['classes'])} {percent(gap['gap'])} points more often "
            f"where {name} is {high} than where it is {low}; the true gap is probably "
            f"{percent(least)} to {percent(most)} points."
        )
    scope = f" by {name}" if column or len(metrics["gaps"]) == 1 else ""
    return (
        f"{method} has no clear gap in errors{scope}. The likeliest is "
        f"{percent(gap['gap'])} points ({points(least)} to {points(most)}), "
        f"between {high} and {low}, in how often it {_deed(gap, metrics['classes'])}."
    )


def _largest(metrics: Json, method: str, column: str | None) -> Json | None:
    if column is None:
        return metrics["methods"][method]["largest_gap"]
    alone = {column: metrics["gaps"][column]}
    return largest_gaps(alone, method, metrics["classes"])["largest_gap"]


def _ranked_columns(metrics: Json, method: str) -> list[str]:
    """That of the method's largest gap first."""
    gaps = {column: _largest(metrics, method, column) for column in metrics["gaps"]}
    return sorted(gaps, key=lambda column: -strength(gap) if (gap := gaps[column]) else math.inf)


def _deed(gap: Json, classes: list[str]) -> str:
    label, others = _cut(gap["class"]), [name for name in classes if name != gap["class"]]
    if gap["kind"] == "accuracy":
        return "is right"
    if gap["kind"] == "recall":
        return f"gets {label!r} images right"
    if len(others) == 1:
        return f"calls {_cut(others[0])!r} images {label!r}"
    return f"calls images of other classes {label!r}"


def _column(name: str) -> str:
    return "the attribute" if name == "attribute" else _cut(name)


def _cut(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}..."


def short(column: str, value: str) -> str:
    """A bin's name without its column's, which stands beside it."""
    rest = value.removeprefix(f"{column} ")
    return rest if "under " in rest or rest.endswith(" and over") else value


def findings(metrics: Json, method: str) -> list[str]:
    """The largest gap, and then other columns' clear ones, which it must not hide."""
    columns = _ranked_columns(metrics, method)[:STATED_COLUMNS]
    clear = [c for c in columns[1:] if (gap := _largest(metrics, method, c)) and gap["clear"]]
    return list(filter(None, (sentence(metrics, method, column) for column in [None, *clear])))


def _heading(columns: list[str]) -> str:
    *others, last = map(_cut, columns)
    if len(columns) > STATED_COLUMNS:
        return f"Gaps by {len(columns)} columns"
    return f"Gaps by {' and '.join(filter(None, [', '.join(others), last]))}"


def section(metrics: Json) -> Json | None:
    """What templates/report/gaps.html shows."""
    if not metrics["gaps"]:
        return None
    chief = chief_methods(metrics)
    columns = _ranked_columns(metrics, chief[0])[:COLUMNS]
    return {
        "heading": _heading(list(metrics["gaps"])),
        "sentence": partial(sentence, metrics),
        "sentences": findings(metrics, chief[0]),
        "titles": TITLES,
        "short": short,
        "tables": {name: _table(metrics["gaps"][name], chief) for name in columns},
    }


def _table(column: Json, methods: list[str]) -> Json:
    rows = {
        name: {kind: _largest_classes(gaps) for kind, gaps in column["methods"][name].items()}
        for name in methods
    }
    gaps = (gap for kinds in rows.values() for found in kinds.values() for gap in found.values())
    is_whole = len(column["values"]) <= VALUES and all("rates" in gap for gap in gaps)
    return {"side_by_side": list(column["values"]) if is_whole else [], "methods": rows}


def _largest_classes(gaps: dict[str, Json | None]) -> dict[str, Json]:
    """All classes in their own order if they are few."""
    found = {name: gap for name, gap in gaps.items() if gap}
    if len(found) <= CLASSES:
        return found
    return dict(sorted(found.items(), key=lambda item: -strength(item[1]))[: CLASSES // 2])


def summary(metrics: Json) -> dict[str, float]:
    """For W&B: each method's largest gap of each kind."""
    return {
        f"{name}/largest_gaps/{kind}{end}": figure
        for name, method in metrics["methods"].items()
        for kind, gap in method.get("largest_gaps", {}).items()
        if gap
        for end, figure in zip(("", "_low", "_high"), (gap["gap"], *gap["interval"]), strict=True)
    }


def tables(metrics: Json) -> dict[str, pd.DataFrame]:
    """For W&B."""
    rows = list(_rows(metrics))
    return {"gaps": pd.DataFrame(rows)} if rows else {}


def _rows(metrics: Json) -> Iterator[Json]:
    for column, found in metrics["gaps"].items():
        for method, kinds in found["methods"].items():
            for kind, gaps in kinds.items():
                for label, gap in _largest_classes(gaps).items():
                    ends = {
                        f"{end}er_{key}": value
                        for end in ("high", "low")
                        for key, value in gap[end].items()
                    }
                    low, high = gap["interval"]
                    about = {"method": method, "column": column, "kind": kind, "class": label}
                    yield about | {"gap": gap["gap"], "low": low, "high": high} | ends
