"""The terminal output that the README shows."""

import re
from pathlib import Path


def words_of_tables(output):
    """The words on each line. The title, the figures and the closing notes depend on the model."""
    output = re.sub(r"(points, and \S+ in) .*", r"\1", output)  # and so does this group
    _, *tables, _ = output.split("\n\n")
    return [re.findall(r"[A-Za-z_*]+", line) for table in tables for line in table.splitlines()]


def test_the_readme_shows_the_tables_that_the_demo_prints(cli, tiny_clip, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    (shown,) = re.findall(r"```text\n(.*?)```", readme, re.DOTALL)
    quickly = ("--model.name", tiny_clip, "--data.max_per_group", 8)
    printed = cli("predict", "--config", "demo.yaml", *quickly).out
    assert words_of_tables(printed) == words_of_tables(shown) != []
