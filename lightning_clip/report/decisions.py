"""Probabilities and operating points, for people: in the terminal, and on the page."""

from dataclasses import dataclass

from lightning_clip.metrics.schema import Json
from lightning_clip.report import wording
from lightning_clip.report.formatting import Screen, percent, span
from lightning_clip.utils.errors import some

PAGE_ROWS, SCREEN_ROWS = 12, 6


@dataclass(frozen=True)
class Row:
    name: str
    cell: Json  # a group's entry in a method's `decisions`
    set_aside: int | None  # None where nothing is promised
    verdict: str


@dataclass(frozen=True)
class Decided:
    """What one classifier's class shares or operating point achieve."""

    method: str
    statement: str
    abstains: bool
    rows: list[Row]
    left_off: int

    @property
    def figure(self) -> str:
        return "Right among answers" if self.abstains else "Recall"


def decided(metrics: Json, limit: int = PAGE_ROWS) -> list[Decided]:
    """Of many groups, it keeps the lowest, and first those that are under the promise."""
    found = []
    for name, result in metrics["methods"].items():
        if not (figures := result.get("decisions")):
            continue
        promise = figures["promise"] or {}
        by_class = figures["classes"] if promise.get("over") == "classes" else {}
        cells = by_class | figures["groups"]
        cells |= {f"{group} (found)": cell for group, cell in figures["found_groups"].items()}
        rows = [_row(group, cell, promise) for group, cell in cells.items()]
        if len(rows) > limit:
            rows.sort(key=lambda row: (row.set_aside is None, row.cell["accuracy"] or 0))
        abstains = promise.get("kind") == "max_error"
        found.append(Decided(name, figures["statement"], abstains, rows[:limit], len(rows[limit:])))
    return found


def _row(name: str, cell: Json, promise: Json) -> Row:
    if (set_aside := promise.get("set_aside", {}).get(name)) is None or not cell["answered"]:
        return Row(name, cell, set_aside, "")
    least = promise["target"] if promise["kind"] == "recall" else 1 - promise["target"]
    if round(cell["accuracy"] - least, 9) >= 0:
        return Row(name, cell, set_aside, "kept")
    return Row(name, cell, set_aside, "broken" if cell["interval"][1] < least else "within chance")


def condition(figures: Json) -> str | None:
    """Why a classifier gives other classes than the highest score. None if it only abstains."""
    if not (promise := figures["promise"]):
        return "at the given class shares"
    return "at its operating point" if promise["kind"] == "recall" else None


def price(metrics: Json, method: str, worst: wording.Worst) -> str:
    """A sentence, if the saved classifier does worse somewhere than the method's `worst` figure."""
    result = metrics["methods"][method]
    if not ((figures := result.get("decisions")) and (why := condition(figures))):
        return ""
    unranked = {name for name, group in metrics["groups"].items() if not group["ranked"]}
    cells = figures["groups"] | (figures["found_groups"] if worst.is_found else {})
    low, name = min((cells[name]["accuracy"], name) for name in cells.keys() - unranked)
    if round(low - worst.value(result), 9) >= 0:
        return ""
    return f"The saved classifier of {method}, {why}, falls to {percent(low)}% on {name!r}."


def error_summary(figures: Json) -> str:
    """A method that fails a rare group may still be well calibrated for its own mix."""
    groups = figures["groups"]
    name = max(groups, key=lambda name: groups[name]["error"] - groups[name]["noise_floor"])
    return f"{percent(figures['error'])} points, and {percent(groups[name]['error'])} in {name}"


def calibrated(metrics: Json) -> dict[str, Json]:
    """The methods whose probabilities were measured, the best first."""
    order = [*wording.challengers(metrics), wording.subject(metrics)]
    figures = {name: metrics["methods"][name].get("calibration") for name in order}
    return {name: found for name, found in figures.items() if found and "error" in found}


def about_error(metrics: Json, figures: Json) -> str:
    split, error = metrics["split"], percent(figures["error"])
    is_stated = metrics["worst_over"] != "classes" or not figures["mix"].endswith("groups")
    weighted = "to that mix" if is_stated else "by class alone, as its groups are not known"
    text = (
        f"On {split}, weighted {weighted}, probability and accuracy are {error} points apart on "
        f"average, where chance alone would give {percent(figures['noise_floor'])}. "
        f"Without weights, it is {percent(figures['error_as_scored'])}."
    )
    if scarce := figures["scarce_groups"]:
        text += f" The pool has few or no images of {some(scarce, 3)}."
    return text


def least_calibrated(figures: Json) -> dict[str, Json]:
    """All groups in their own order if they are few; if not, those that are furthest off."""
    groups = list(figures["groups"].items())
    if len(groups) > PAGE_ROWS:
        groups.sort(key=lambda item: item[1]["noise_floor"] - item[1]["error"])
    return dict(groups[:PAGE_ROWS])


def print_decisions(screen: Screen, metrics: Json) -> None:
    if errors := calibrated(metrics):
        screen.say()
        screen.say("Calibration error of the probabilities, overall and where furthest off")
        for name, figures in errors.items():
            screen.say(f"  {name}: {error_summary(figures)}")
    for one in decided(metrics, SCREEN_ROWS):
        screen.say()
        screen.say(f"The classifier of {one.method}: {one.statement}")
        scope = f" ({one.left_off:,} more in metrics.json)" if one.left_off else ""
        header = [[f"on {metrics['split']}{scope}"], ["images"], *[["answered"]] * one.abstains]
        header += [[one.figure.lower()], ["interval"], ["promise"]]
        screen.table(header, [_cells(row, one.abstains) for row in one.rows])


def _cells(row: Row, abstains: bool) -> list[str]:
    cell = row.cell
    answered = [percent(cell["answered"] / cell["count"])] * abstains
    figures = [percent(cell["accuracy"]), span(cell["interval"]) if cell["answered"] else "-"]
    return [row.name, f"{cell['count']:,}", *answered, *figures, row.verdict or "-"]
