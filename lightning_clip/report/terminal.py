"""The results of `predict` as tables on stdout."""

import textwrap
from collections.abc import Iterator
from math import ceil, floor
from pathlib import Path

from lightning_clip.embedding.encoded import Run
from lightning_clip.metrics.schema import Json
from lightning_clip.report import gaps, wording
from lightning_clip.report.decisions import print_decisions
from lightning_clip.report.formatting import Screen, counted, percent, points, signed_span, span
from lightning_clip.report.found import is_named
from lightning_clip.report.headline import Headline

GROUP_COLUMNS = 5


def print_results(run: Run, metrics: Json) -> None:
    screen = Screen()
    samples, model = metrics["samples"], run.config.model
    headline = Headline.of(metrics) if samples["scored"] else None
    if headline:
        images = counted(samples["scored"], f"{metrics['split']} image")
        models = ", ".join([*(name for name in run.scores if name not in run.methods), model.name])
        screen.say(f"Accuracy (%) of {models} on {images}, with 95% intervals", "bold")
        _methods(screen, metrics)
        _groups(screen, metrics)
        _found(screen, metrics)
        _audit(screen, metrics)
        _prompts(screen, metrics)
        print_decisions(screen, metrics)
        screen.say()
        _answers(screen, headline)
    else:
        images = counted(samples["read"], f"{metrics['split']} image")
        screen.say(f"Predictions of {model.name} for {images}", "bold")
        _predicted(screen, metrics)
        screen.say()
    for caveat in wording.caveats(metrics):
        screen.say(caveat)
    if headline:
        _steps(screen, headline, run.config.output_dir)
    contents = "contains some of" if run.shows_images else "contains none of"
    screen.say(f"Results: {run.config.output_dir} (report.html {contents} your images)", wrap=False)


def print_groups(screen: Screen, headline: Headline) -> None:
    """Only the groups by which the methods are judged, and the answers."""
    if not headline.worst.is_found:
        _groups(screen, headline.metrics)
    _found(screen, headline.metrics)
    screen.say()
    for sentence in headline.sentences():
        screen.say(sentence)


def _answers(screen: Screen, headline: Headline) -> None:
    for sentence in headline.sentences():
        screen.say(sentence)
    if also := headline.also_found():
        screen.say(f"Among found groups: {also}")
    for place, gap in enumerate(gaps.findings(headline.metrics, headline.model)):
        screen.say(f"{'Also' if place else 'Largest gap'}: {gap}")
    if headline.metrics.get("found_groups") == {}:
        screen.say(wording.about_found(headline.metrics))


def _steps(screen: Screen, headline: Headline, folder: Path) -> None:
    if folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())
    if steps := list(headline.steps(folder)):
        screen.say("What next", "bold")
    for step in steps:
        screen.say(f"  {step.text} {step.code}".rstrip(), wrap=False)  # so that it can be copied


def _methods(screen: Screen, metrics: Json) -> None:
    methods, model, worst = metrics["methods"], wording.subject(metrics), wording.leading(metrics)
    title = textwrap.wrap(f"worst {worst.noun}", 11 if worst.is_found else 5)
    header = [["labels; pool", "  method"], title, ["interval"], ["mean"]]
    if len(methods) > 1:
        header.append(
            ["worst minus" if worst.is_found else f"worst {worst.noun} minus", f"{model}'s"]
        )
    rows = []
    for tier, names in wording.tiers(metrics).items():
        rows += [[line] for line in tier.splitlines()]
        for name in names:
            row = [f"  {name}", *_summary(methods[name], worst)]
            if gain := methods[name]["versus"].get(model):
                interval = f"({signed_span(worst.interval(gain))})"
                row.append(f"{points(worst.value(gain))} {interval:>14}")
            rows.append(row)
    screen.table(header, rows)


def _summary(result: Json, worst: wording.Worst) -> list[str]:
    return [percent(worst.value(result)), span(worst.interval(result)), percent(result["mean"])]


def _groups(screen: Screen, metrics: Json) -> None:
    methods, sizes = metrics["methods"], metrics["groups"]
    shown = wording.lowest_groups(metrics, wording.subject(metrics), GROUP_COLUMNS)
    columns = wording.group_columns(metrics)
    scope = "" if len(shown) == len(sizes) else f"lowest {len(shown)} of {len(sizes):,}"
    header = [[f"by {columns[0]}", *(f"and {name}" for name in columns[1:]), scope]]
    header += [[*name.split("/", len(columns) - 1), _size(sizes[name])] for name in shown]
    rows = [
        [name, *(percent(methods[name]["groups"][group]["accuracy"]) for group in shown)]
        for name in wording.in_order(metrics)
    ]
    screen.table(header, rows)


def _size(group: Json) -> str:
    return f"n={group['count']:,}{'*' * group['small']}"


def _found(screen: Screen, metrics: Json) -> None:
    if not (groups := metrics.get("found_groups")):
        return
    if not (shown := wording.found_in_view(metrics, wording.subject_first(metrics))):
        screen.say()
        screen.say(f"The run found {len(groups):,} groups. {wording.about_found(metrics)}")
        return
    scope = "" if len(shown) == len(groups) else f"{len(shown)} of {len(groups):,}"
    header = [["found groups", scope], *(_found_heading(groups[name]) for name in shown)]
    cells = {
        name: [metrics["methods"][name]["found_groups"][group] for group in shown]
        for name in wording.in_order(metrics)
    }
    screen.table(header, [[name, *map(_found_cell, row)] for name, row in cells.items()])
    is_marked = any(cell["clearly_worse"] for row in cells.values() for cell in row)
    screen.say(
        "! Clearly worse than the rest of its class. " * is_marked + wording.about_found(metrics)
    )


def _found_heading(group: Json) -> list[str]:
    looks, against = group["looks"], group["against"]
    says_more = is_named(group) and f"not {looks}" != against and looks != f"not {against}"
    return [group["class"], looks, *[f"vs {against}"] * says_more, _size(group)]


def _found_cell(cell: Json) -> str:
    low, high = floor(100 * cell["interval"][0]), ceil(100 * cell["interval"][1])
    return f"{'!' * cell['clearly_worse']}{percent(cell['accuracy'])} ({low}-{high})"


def _audit(screen: Screen, metrics: Json) -> None:
    if metrics["audit"]:
        header = [["audit"], ["lowest group"], ["worst"], ["interval"]]
        rows = [row for entry in metrics["audit"] for row in _audit_rows(metrics, entry)]
        screen.table(header, rows, words=2)
        screen.say("* A small group. (or N more): others may be as low.")


def _audit_rows(metrics: Json, entry: Json) -> Iterator[list[str]]:
    yield [entry["title"]]
    if not entry["methods"]:
        yield ["", f"left out: {entry['group_count']:,} groups"]
        return
    for name in [wording.subject(metrics), *wording.challengers(metrics)[:1]]:
        result = entry["methods"][name]
        group, others = result["worst_group_name"], len(result["worst_group_contenders"]) - 1
        group += "*" * entry["groups"][group]["small"]
        group += f" (or {others:,} more)" if others else ""
        worst = percent(result["worst_group"])
        yield [f"  {name}", group, worst, span(result["worst_group_interval"])]


def _prompts(screen: Screen, metrics: Json) -> None:
    worst, titles = wording.known(metrics), wording.questions(metrics)
    figures = [[f"worst {worst.noun}"], ["interval"], ["mean"]]
    if found := metrics["fine_grained"]:
        rows = [[titles[name], *_summary(result, worst)] for name, result in found.items()]
        screen.table([["zero-shot prediction of"], *figures], rows)
    if found := metrics["prompt_sets"]:
        rows = [[name, *_summary(result, worst)] for name, result in found["sets"].items()]
        screen.table([["prompt set"], *figures], rows)
        screen.say(wording.spread_sentence(metrics))


def _predicted(screen: Screen, metrics: Json) -> None:
    methods, classes = metrics["methods"], metrics["classes"]
    shown = wording.most_predicted(metrics, GROUP_COLUMNS)
    corner = "images" if len(shown) == len(classes) else f"top {len(shown)} of {len(classes):,}"
    rows = [[name, *(f"{m['predicted'][y]:,}" for y in shown)] for name, m in methods.items()]
    screen.table([[corner], *([classes[y]] for y in shown)], rows)
