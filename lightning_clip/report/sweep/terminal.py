"""The best settings of a sweep on stdout."""

import json
import shlex
from pathlib import Path

from lightning_clip.analysis.sweep import Sweep
from lightning_clip.report.numbers import counted, percent
from lightning_clip.report.screen import Screen
from lightning_clip.report.sweep.table import SHOWN, as_json, as_text

MAX_LINES = 12


def print_sweep(sweep: Sweep, folder: Path) -> None:
    screen, choice = Screen(), sweep.chosen_on
    _table(screen, sweep)
    screen.say()
    reported = ", and test is only reported" if "test" in sweep.sizes else ""
    screen.say(f"Chosen by the worst group of {sweep.sizes[choice]:,} {choice} images{reported}.")
    if sweep.results["held_out"].any():
        screen.say(
            f"Where pool holds {choice}, its figures come from {sweep.folds} held-out folds."
        )
    screen.say(f"To use it: {_flags(sweep)}", wrap=False)
    screen.say(f"Results: {folder}", wrap=False)


def _table(screen: Screen, sweep: Sweep) -> None:
    """A small grid in its own order; of a large one, the best."""
    ranking = sweep.ranking
    shown = range(len(ranking)) if len(ranking) <= MAX_LINES else ranking[:MAX_LINES]
    scope = "" if len(shown) == len(ranking) else f"the best {len(shown)} of "
    screen.say(
        f"Accuracy (%) of {sweep.method} with {scope}{counted(len(ranking), 'setting')}", "bold"
    )
    figures = [(split, name) for split in sweep.sizes for name in SHOWN]
    header = [["", ""], *(["", name] for name in sweep.swept)]
    header += [[split, name.removesuffix("_group")] for split, name in figures]
    rows = [
        [">" if index == ranking[0] else ""]
        + [as_text(sweep.settings[index][name]) for name in sweep.swept]
        + [percent(sweep.results.at[index, f"{split}_{name}"]) for split, name in figures]
        for index in shown
    ]
    screen.table(header, rows)


def _flags(sweep: Sweep) -> str:
    """The command line options that give the chosen settings to `predict`."""
    chosen, words = as_json(sweep.settings[sweep.ranking[0]]), []
    for name in sweep.swept:
        value = chosen[name]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        words += [f"--settings.{sweep.method}.{name}", text]
    return shlex.join(words)
