"""collect: many runs as one paper's table."""

from pathlib import Path

from lightning_clip.report.folder import check_folder, saving_in
from lightning_clip.studies.collect.runs import collect
from lightning_clip.studies.collect.table import arrange, as_latex, as_markdown
from lightning_clip.utils.console import log
from lightning_clip.utils.save import save_csv, save_text
from lightning_clip.utils.versions import REPORTS_VERSION

FILES = {"table": ["table.csv", "table.md", "table.tex"]}
VERSION = f"format_version: {REPORTS_VERSION}"
PACKAGES = r"Needs \usepackage{booktabs, graphicx}."


def run(runs: list[Path], output: Path) -> None:
    """`runs` are output folders of predict, or folders above them. `output` is a folder."""
    check_folder(output, FILES)
    results = collect(runs)
    table = arrange(results)
    with saving_in(output, FILES) as staged:
        save_csv(staged / "table.csv", results.drop(columns=["title", "place", "worst_over"]))
        save_text(staged / "table.md", f"<!-- {VERSION} -->\n\n{as_markdown(table)}")
        save_text(staged / "table.tex", f"% {VERSION}. {PACKAGES}\n{as_latex(table)}")
    print(as_markdown(table), end="")
    log.info("Wrote table.csv, table.md and table.tex to %s", output)
