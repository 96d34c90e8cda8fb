"""The verdict on a config's limits, for people: in the terminal, and on the page."""

from dataclasses import dataclass

from lightning_clip.metrics.schema import Json
from lightning_clip.report.decisions import condition
from lightning_clip.report.formatting import Screen, counted, percent
from lightning_clip.report.gaps import TITLES

FIGURES = {"min_worst_group": "worst group", "min_worst_found_group": "worst found group"} | {
    f"max_gap.{kind}": f"gap in {title.lower()}" for kind, title in TITLES.items()
}


@dataclass(frozen=True)
class Verdict:
    passed: bool
    title: str
    lines: list[tuple[str, str]]  # each check's verdict and sentence


def verdict(metrics: Json) -> Verdict | None:
    if not (gate := metrics.get("gate")):
        return None
    checks = gate["checks"]
    kept = sum(check["verdict"] == "pass" for check in checks)
    outcome = "passed" if gate["passed"] else "failed"
    title = f"Gate {outcome}: {kept:,} of {counted(len(checks), 'check')} passed"
    lines = [(c["verdict"], _sentence(c, _subject(metrics, c["method"]))) for c in checks]
    return Verdict(gate["passed"], title, lines)


def print_verdict(metrics: Json) -> None:
    if found := verdict(metrics):
        screen = Screen()
        screen.say()
        screen.say(found.title, "bold green" if found.passed else "bold red")
        for word, sentence in found.lines:
            screen.say(f"  {word.upper()}  {sentence}", wrap=False)  # one line for each, in a log


def _subject(metrics: Json, method: str) -> str:
    """The run's other figures go by the highest score, so it says where these do not."""
    figures = metrics["methods"].get(method, {}).get("decisions")
    return f"{method}, {condition(figures) or 'if it never abstained'}" if figures else method


def _sentence(check: Json, subject: str) -> str:
    is_gap, limit = check["option"].startswith("max_gap"), f"{100 * check['limit']:.10g}"
    unit, bound = (" points", "at most") if is_gap else ("%", "at least")
    wanted = f"{subject}: the {FIGURES[check['option']]} must be {bound} {limit}{unit}."
    if check["verdict"] == "not judged":
        return f"{wanted} {check['reason']}"
    low, high = map(percent, check["interval"])
    value = percent(check["value"])
    if check["verdict"] == "fail" and float(value) == float(limit):  # by less than is shown
        value = f"{100 * check['value']:.6g}"
    return f"{wanted} It is {value}{unit} ({low} to {high}), in {check['where']}."
