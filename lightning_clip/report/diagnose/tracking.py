"""The findings of `diagnose` in W&B. None of them holds an image or a file name."""

from pathlib import Path

from lightning_clip.analysis.diagnose.finding import Finding
from lightning_clip.config.run import Config
from lightning_clip.report.tracking import track


def log_findings(findings: list[Finding], config: Config, folder: Path) -> None:
    with track(config, job="diagnose") as tracker:
        for finding in findings:
            if finding.numbers:
                tracker.plot(f"diagnose/{finding.name}", folder / f"{finding.name}.png")
        tracker.files("diagnose", [folder / f"{finding.name}.json" for finding in findings])
