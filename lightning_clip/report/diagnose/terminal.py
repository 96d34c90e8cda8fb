"""The findings of `diagnose` as sentences on stdout."""

from pathlib import Path

from lightning_clip.analysis.diagnose.finding import Finding
from lightning_clip.report.diagnose.files import PAGE
from lightning_clip.report.screen import Screen


def print_findings(findings: list[Finding], headline: str, folder: Path) -> None:
    screen = Screen()
    screen.say(headline)
    for finding in findings:
        screen.say()
        screen.say(finding.title, "bold")
        screen.say(finding.sentence)
    screen.say()
    screen.say(f"Figures: {folder / PAGE}", wrap=False)
