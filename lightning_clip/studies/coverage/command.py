"""coverage: how well pretraining text covers the class names, as files, a chart and a table."""

from collections.abc import Iterator
from math import floor
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lightning_clip.config.run import Config
from lightning_clip.data.load import list_dataset
from lightning_clip.report.canvas import (
    BLUE,
    GREY,
    INK,
    RED,
    Numbers,
    new_figure,
    save_figure,
    short,
)
from lightning_clip.report.folder import check_output, saving
from lightning_clip.report.formatting import Screen
from lightning_clip.studies.coverage.corpus import corpus_files, count_terms, read_captions
from lightning_clip.studies.coverage.measures import (
    Measure,
    card_measure,
    corpus_measure,
    coverage_table,
    language_model_measure,
    rare_classes,
    task_terms,
)
from lightning_clip.utils.digests import source_lock
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.ownership import in_folder
from lightning_clip.utils.save import save_csv, save_json

FILES = in_folder("coverage", "coverage.json", "coverage.csv", "coverage.pdf", "coverage.png")
MEASURES = {  # a title, and what its logarithm is taken of
    "corpus": ("Caption corpus", "count per caption"),
    "card": ("Data card", "share of the card"),
    "language_model": ("Language model", "probability"),
}
KINDS = {"class": RED, "subclass": GREY, "further": BLUE}
MAX_BARS = 80
MAX_LINES = 20


def run(config: Config) -> None:
    check_output(config, FILES, uses_model=False)
    task = config.task
    if not task.classes:
        with source_lock(config.data.source, config.cache_dir):
            task = list_dataset(config).task
    terms = task_terms(task, config.coverage)
    measures = list(_measures(config, list(terms.kinds)))
    if not measures:
        raise UserError(
            "There is nothing to measure by. Set coverage.corpus, coverage.card or "
            "coverage.language_model."
        )
    table = coverage_table(terms, measures)
    rare = rare_classes(terms, measures, config.coverage.rarer_by)
    config = config.model_copy(update={"task": task})
    with saving(config, FILES, uses_model=False) as (config, staged):
        write_coverage(table, measures, rare, staged / "coverage")
    print_coverage(table, measures, rare, config.output_dir / "coverage")


def _measures(config: Config, terms: list[str]) -> Iterator[Measure]:
    """Paths are checked first. The corpus is read last, so that no later fault wastes that work."""
    options = config.coverage
    files = corpus_files(options.corpus) if options.corpus else []
    if options.card:
        yield card_measure(terms, options.card)
    if files:
        next(read_captions(files, options.caption_field), None)  # finds a wrong column at once
    if options.language_model:  # the only measure that needs torch
        from lightning_clip.embedding.hardware import device_type
        from lightning_clip.models.language import LanguageModel

        model = LanguageModel(options.language_model, device_type(config.trainer))
        found = model.log_probabilities(options.prefix, terms, options.batch_size)
        source = f"{Path(options.language_model).name}, after {options.prefix!r}"
        yield language_model_measure(terms, found, source)
    if files:
        counts, captions = count_terms(terms, read_captions(files, options.caption_field))
        if not captions:
            raise UserError(f"{options.corpus} holds no captions. Correct coverage.corpus.")
        yield corpus_measure(terms, counts, captions)


def selection(table: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Class names and further terms first; then subclasses, evenly from rare to common."""
    named = table[table["kind"] != "subclass"].head(limit)
    finer, room = table[table["kind"] == "subclass"], limit - len(named)
    if len(finer) > room:
        finer = finer.iloc[[round(i * (len(finer) - 1) / max(room - 1, 1)) for i in range(room)]]
    return table.loc[sorted([*named.index, *finer.index])]


def write_coverage(
    table: pd.DataFrame, measures: list[Measure], rare: list[Numbers], folder: Path
) -> None:
    numbers = {
        "measures": {measure.name: measure.source for measure in measures},
        "rare_classes": rare,
        "terms": table.astype(object).where(table.notna(), None).to_dict("records"),
    }
    save_json(folder / "coverage.json", numbers)
    save_csv(folder / "coverage.csv", table)
    save_figure(draw_chart, numbers, folder / "coverage")


def draw_chart(numbers: Numbers) -> Figure:
    table = selection(pd.DataFrame(numbers["terms"]), MAX_BARS)
    names = list(numbers["measures"])
    figure = new_figure(1.2 + max(0.105 * len(table), 0.6), width=(3.6, 5.2, 6.5)[len(names) - 1])
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        _bars(axes, table.sort_values(f"{name}_rank", kind="stable"), name)
    kinds = [kind for kind in KINDS if kind in set(table["kind"])]
    keys = [Patch(color=KINDS[kind]) for kind in kinds]
    total = len(numbers["terms"])
    scope = f"{len(table)} of {total:,} terms" if len(table) < total else None
    figure.legend(keys, kinds, loc="outside upper center", ncols=3, title=scope)
    return figure


def _bars(axes: Axes, table: pd.DataFrame, name: str) -> None:
    values = table[f"{name}_log10"].astype(float)
    base = floor(values.min() - 0.2) if values.notna().any() else -1
    colours = table["kind"].map(KINDS).tolist()
    axes.barh(range(len(table)), (values - base).fillna(0), 0.75, base, color=colours)
    axes.set_yticks(range(len(table)), [short(term, 20) for term in table["term"]], size=6)
    for row, (label, colour) in enumerate(zip(axes.get_yticklabels(), colours, strict=True)):
        ink = INK if colour == GREY else colour
        label.set(color=ink, weight="normal" if colour == GREY else "bold")
        if pd.isna(values.iloc[row]):
            axes.text(base, row, " absent", va="center", size=6, style="italic", color=ink)
    title, quantity = MEASURES[name]
    axes.set(title=title, xlabel=f"log₁₀ {quantity}", ylim=(len(table) - 0.4, -0.6))
    axes.set_xlim(base, None if values.notna().any() else 0)
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.grid(axis="x")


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
