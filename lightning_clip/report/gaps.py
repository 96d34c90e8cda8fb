"""The gaps between a column's values, for people: in a sentence, on the page, and in W&B."""

from collections.abc import Iterator

import pandas as pd

from lightning_clip.metrics.gaps import strength
from lightning_clip.metrics.schema import Json
from lightning_clip.report.formatting import percent, points
from lightning_clip.report.wording import challengers

TITLES = {
    "recall": "Recall",
    "false_positive_rate": "False-positive rate",
    "prediction_rate": "Prediction rate",
}
COLUMNS = 12  # on the page
METHODS = 4  # whose gaps are shown in full
CLASSES = 8  # of each kind, in a table
VALUES = 8  # the most that a table sets side by side


def chief_methods(metrics: Json) -> list[str]:
    """The user's own models, the baseline, and the best of our other methods."""
    own = [name for name, method in metrics["methods"].items() if method["is_column"]]
    best = [name for name in challengers(metrics) if name not in own][:1]
    return list(dict.fromkeys([*own[: METHODS - 2], metrics["baseline"], *best]))


def sentence(metrics: Json, method: str) -> str | None:
    """The method's largest gap in errors."""
    if not (gap := metrics["methods"][method]["largest_gap"]):
        return None
    column, (least, most) = gap["column"], gap["interval"]
    high, low = (
        f"{_value(column, gap[e]['value'])} ({percent(gap[e]['rate'])}%)" for e in ("high", "low")
    )
    finding = (
        f"{_deed(gap, metrics['classes'])} {percent(gap['gap'])} points more often where {column} "
        f"is {high} than where it is {low}"
    )
    if gap["clear"]:
        return f"{method} {finding}; the true gap is {percent(least)} to {percent(most)} points."
    if not gap["gap"]:
        return f"{method} has no gap in errors on these images."
    return (
        f"{method} has no clear gap in errors. It {finding}, but that may be chance: "
        f"the true gap is {points(least)} to {points(most)} points."
    )


def _deed(gap: Json, classes: list[str]) -> str:
    label = gap["class"]
    if gap["kind"] == "recall":
        return f"recognises {label!r} images"
    others = [name for name in classes if name != label]
    if len(others) == 1:
        return f"calls {others[0]!r} images {label!r}"
    return f"calls images of other classes {label!r}"


def _value(column: str, value: str) -> str:
    """A bin's name starts with its column's."""
    return repr(short(column, value))


def short(column: str, value: str) -> str:
    return value.removeprefix(f"{column} ") if any(map(str.isdigit, value)) else value


def section(metrics: Json) -> Json | None:
    """What templates/report/gaps.html shows."""
    if not metrics["gaps"]:
        return None
    chief = chief_methods(metrics)
    lead = metrics["methods"][chief[0]]["largest_gap"]
    # The column of the first sentence comes first, and is open.
    names = sorted(metrics["gaps"], key=lambda name: not lead or name != lead["column"])
    return {
        "sentences": [text for name in chief if (text := sentence(metrics, name))],
        "titles": TITLES,
        "short": short,
        "tables": {name: _table(metrics["gaps"][name], chief) for name in names[:COLUMNS]},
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
