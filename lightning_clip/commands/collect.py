"""collect: many runs as one paper's table."""

from pathlib import Path

from lightning_clip.analysis.collect import collect
from lightning_clip.console import log
from lightning_clip.outputs import check_table, saving_table
from lightning_clip.report.collect import write_tables


def run(runs: list[Path], output: Path) -> None:
    """`runs` are output folders of predict, or folders above them. `output` is a folder."""
    check_table(output)
    results = collect(runs)
    with saving_table(output) as staged:
        text = write_tables(results, staged)
    print(text, end="")
    log.info("Wrote table.csv, table.md and table.tex to %s", output)
