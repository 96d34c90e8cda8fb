"""The table and the sentences of `coverage` on stdout."""

from pathlib import Path

import pandas as pd

from lightning_clip.analysis.coverage.measures import Measure
from lightning_clip.report.canvas import Numbers
from lightning_clip.report.coverage.selection import MEASURES, selection
from lightning_clip.report.screen import Screen

MAX_LINES = 20


def print_coverage(
    table: pd.DataFrame, measures: list[Measure], rare: list[Numbers], folder: Path
) -> None:
    screen = Screen()
    shown = selection(table, MAX_LINES)
    scope = "" if len(shown) == len(table) else f"{len(shown)} of "
    screen.say(f"Coverage of {scope}{len(table):,} terms, the rarest first", "bold")
    for measure in measures:
        title, quantity = MEASURES[measure.name]
        screen.say(f"{title}: {measure.source}; log10 {quantity}")
    header = [["", "term"], ["", "kind"]]
    header += [[measure.name.replace("_", " "), "log10 (rank)"] for measure in measures]
    rows = [
        [row["term"], row["kind"], *(_cell(row, measure.name) for measure in measures)]
        for row in shown.to_dict("records")
    ]
    screen.table(header, rows, words=2)
    screen.say()
    for entry in rare[:MAX_LINES]:
        screen.say(_sentence(entry))
    if rare:
        screen.say("Prompts with the subclasses' names may do better: try the method fine_grained.")
    elif (table["kind"] == "subclass").any():
        screen.say("No class name is far rarer than its subclasses' names.")
    else:
        screen.say("List task.subclasses to compare each class name with finer ones.")
    screen.say(f"Results: {folder}", wrap=False)


def _cell(row: Numbers, name: str) -> str:
    value = row[f"{name}_log10"]
    return "absent" if pd.isna(value) else f"{value:.1f} ({row[f'{name}_rank']})"


def _sentence(entry: Numbers) -> str:
    times = entry["times_rarer"]
    how = "absent, unlike" if times is None else f"{times:,.0f} times rarer than"
    return (
        f"{MEASURES[entry['measure']][0]}: {entry['term']!r} is {how} its median subclass; "
        f"{entry['commoner_subclass_terms']} of {entry['subclass_terms']} are more common."
    )
