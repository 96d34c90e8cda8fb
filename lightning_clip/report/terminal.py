"""The results of `predict` as tables on stdout."""

from collections.abc import Iterator

from lightning_clip.embedding.encoded import Run
from lightning_clip.metrics.schema import Json
from lightning_clip.report import wording
from lightning_clip.report.formatting import Screen, counted, percent, points, signed_span, span

GROUP_COLUMNS = 5


def print_results(run: Run, metrics: Json) -> None:
    screen = Screen()
    samples, model = metrics["samples"], run.config.model
    if samples["scored"]:
        images = counted(samples["scored"], f"{metrics['split']} image")
        screen.say(f"Accuracy (%) of {model.name} on {images}, with 95% intervals", "bold")
        _methods(screen, metrics)
        _groups(screen, metrics)
        _audit(screen, metrics)
        _prompts(screen, metrics)
        screen.say()
        baseline = metrics["baseline"]
        screen.say(wording.worst_group_sentence(baseline, metrics["methods"][baseline]))
    else:
        images = counted(samples["read"], f"{metrics['split']} image")
        screen.say(f"Predictions of {model.name} for {images}", "bold")
        _predicted(screen, metrics)
        screen.say()
    for caveat in wording.caveats(metrics):
        screen.say(caveat)
    contents = "contains some of" if run.config.report.images else "contains none of"
    screen.say(f"Results: {run.config.output_dir} (report.html {contents} your images)", wrap=False)


def _methods(screen: Screen, metrics: Json) -> None:
    methods, baseline = metrics["methods"], metrics["baseline"]
    header = [["labels; pool", "  method"], ["worst", "group"], ["", "interval"], ["", "mean"]]
    if len(methods) > 1:
        header.append(["worst group minus", f"{baseline}'s"])
    rows = []
    for tier, names in wording.tiers(methods).items():
        rows.append(["; ".join(filter(None, tier))])
        for name in names:
            row = [f"  {name}", *_summary(methods[name])]
            if gain := methods[name]["versus"].get(baseline):
                interval = f"({signed_span(gain['worst_group_interval'])})"
                row.append(f"{points(gain['worst_group'])} {interval:>14}")
            rows.append(row)
    screen.table(header, rows)


def _summary(result: Json) -> list[str]:
    worst = percent(result["worst_group"])
    return [worst, span(result["worst_group_interval"]), percent(result["mean"])]


def _groups(screen: Screen, metrics: Json) -> None:
    methods, sizes = metrics["methods"], metrics["groups"]
    shown = wording.lowest_groups(metrics, metrics["baseline"], GROUP_COLUMNS)
    corner = "by group" if len(shown) == len(sizes) else f"lowest {len(shown)} of {len(sizes):,}"
    header = [[corner]] + [
        [*name.split("/", 1), f"n={sizes[name]['count']:,}{'*' * sizes[name]['small']}"]
        for name in shown
    ]
    rows = [
        [name, *(percent(methods[name]["groups"][group]["accuracy"]) for group in shown)]
        for names in wording.tiers(methods).values()
        for name in names
    ]
    screen.table(header, rows)


def _audit(screen: Screen, metrics: Json) -> None:
    if metrics["audit"]:
        header = [["audit"], ["lowest group"], ["worst"], ["interval"]]
        shown = [metrics["baseline"], *wording.challengers(metrics)[:1]]
        rows = [row for entry in metrics["audit"] for row in _audit_rows(entry, shown)]
        screen.table(header, rows, words=2)
        screen.say("* A small group. (or N more): others may be as low.")


def _audit_rows(entry: Json, methods: list[str]) -> Iterator[list[str]]:
    yield [" x ".join(entry["columns"])]
    if not entry["methods"]:
        yield ["", f"left out: {entry['group_count']:,} groups"]
        return
    for name in methods:
        result = entry["methods"][name]
        group, others = result["worst_group_name"], len(result["worst_group_contenders"]) - 1
        group += "*" * entry["groups"][group]["small"]
        group += f" (or {others:,} more)" if others else ""
        worst = percent(result["worst_group"])
        yield [f"  {name}", group, worst, span(result["worst_group_interval"])]


def _prompts(screen: Screen, metrics: Json) -> None:
    figures = [["worst group"], ["interval"], ["mean"]]
    if found := metrics["fine_grained"]:
        rows = [[wording.FINE_GRAINED[name], *_summary(result)] for name, result in found.items()]
        screen.table([["zero-shot prediction of"], *figures], rows)
    if found := metrics["prompt_sets"]:
        rows = [[name, *_summary(result)] for name, result in found["sets"].items()]
        screen.table([["prompt set"], *figures], rows)
        screen.say(wording.spread_sentence(found))


def _predicted(screen: Screen, metrics: Json) -> None:
    methods, classes = metrics["methods"], metrics["classes"]
    shown = wording.most_predicted(metrics, GROUP_COLUMNS)
    corner = "images" if len(shown) == len(classes) else f"top {len(shown)} of {len(classes):,}"
    rows = [[name, *(f"{m['predicted'][y]:,}" for y in shown)] for name, m in methods.items()]
    screen.table([[corner], *([classes[y]] for y in shown)], rows)
