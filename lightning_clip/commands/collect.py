"""collect: many runs as one paper's table."""

from pathlib import Path

from lightning_clip.analysis.collect import collect
from lightning_clip.console import log
from lightning_clip.report.collect import write_tables


def run(runs: list[Path], output: Path) -> None:
    """`runs` are output folders of predict, or folders above them. `output` is a folder."""
    print(write_tables(collect(runs), output), end="")
    log.info("Wrote table.csv, table.md and table.tex to %s", output)
