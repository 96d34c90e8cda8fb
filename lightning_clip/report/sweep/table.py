"""A sweep's settings and figures, in the forms that its outputs share."""

import json
from typing import Any

import pandas as pd

from lightning_clip.analysis.schema import number
from lightning_clip.analysis.sweep import Sweep
from lightning_clip.metrics import SUMMARY

SHOWN = ("worst_group", "mean")  # in the terminal and in the curves


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=str))


def as_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "+".join(map(as_text, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def sweep_table(sweep: Sweep) -> pd.DataFrame:
    """A setting's column is numeric if all its values are, and text otherwise."""
    columns = {}
    for name in sweep.settings[0]:
        values = [settings[name] for settings in sweep.settings]
        numeric = all(isinstance(value, int | float) for value in values)
        column = f"settings.{name}" if name in ("rank", *sweep.results) else name
        columns[column] = values if numeric else [as_text(value) for value in values]
    rank = pd.Series(range(1, len(sweep.settings) + 1), index=sweep.ranking, name="rank")
    return pd.concat([pd.DataFrame(columns), rank, sweep.results], axis=1)


def summaries(sweep: Sweep, index: int) -> dict[str, dict[str, float | None]]:
    return {
        split: {name: number(sweep.results.at[index, f"{split}_{name}"]) for name in SUMMARY}
        for split in sweep.sizes
    }
