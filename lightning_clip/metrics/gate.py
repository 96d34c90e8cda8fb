"""The verdict on a config's limits. What cannot be judged does not pass."""

from collections.abc import Iterable, Iterator

from lightning_clip.config.gate import GateConfig
from lightning_clip.config.run import Config
from lightning_clip.data.tables import find_column
from lightning_clip.metrics.schema import Json
from lightning_clip.utils.errors import UserError, some, suggest

ROUNDING = 1e-9  # 0.8 - 0.7 is above 0.1
ADD_SOME = "Add such images, or set gate.allow_empty_groups."
NO_FIGURE = dict.fromkeys(("value", "interval", "where"))

Reading = tuple[Json, str | None]
"""A `value`, its `interval` and `where` it was measured, and why that cannot pass, if it cannot."""


def check_gate(config: Config, methods: Iterable[str]) -> None:
    """Refuse limits that the run of these `methods` could never judge."""
    known = [*methods, *config.data.prediction_columns]
    for name in config.gate.methods:
        if name not in known:
            raise UserError(
                f"gate.methods: {name!r} is neither in methods nor in data.prediction_columns. "
                + suggest(name, known)
            )
    if config.gate.min_worst_found_group and config.report.find_groups is False:
        raise UserError(
            "gate.min_worst_found_group needs the search for groups, and report.find_groups is "
            "false. Remove one of the two."
        )


def judge(gate: GateConfig, metrics: Json) -> Json | None:
    """The key `gate` of metrics.json, from the rest of it. None without limits."""
    if not gate.methods:
        return None
    checks = [
        check for name in dict.fromkeys(gate.methods) for check in _checks(gate, metrics, name)
    ]
    return {"passed": all(check["verdict"] == "pass" for check in checks), "checks": checks}


def _checks(gate: GateConfig, metrics: Json, method: str) -> Iterator[Json]:
    limits = {
        "min_worst_group": gate.min_worst_group,
        "min_worst_found_group": gate.min_worst_found_group,
    } | {f"max_gap.{kind}": limit for kind, limit in gate.max_gap.items()}
    for option, limit in limits.items():
        if limit is not None:
            figure, doubt = _read(gate, metrics, method, option, limit)
            if figure["value"] is not None and _is_beyond(figure["value"], option, limit):
                verdict, doubt = "fail", None  # the groups that are missing could only be worse
            else:
                verdict = "not judged" if doubt else "pass"
            about = {"method": method, "option": option, "limit": limit, "verdict": verdict}
            yield about | figure | {"reason": doubt}


def _is_beyond(value: float, option: str, limit: float) -> bool:
    return (limit - value if option.startswith("min") else value - limit) > ROUNDING


def _read(gate: GateConfig, metrics: Json, method: str, option: str, limit: float) -> Reading:
    if method in metrics.get("failures", ()):
        return NO_FIGURE, "The method failed."
    if method not in metrics["methods"]:
        return NO_FIGURE, "The method was left out, since the data does not suit it."
    if not metrics["samples"]["scored"]:
        return NO_FIGURE, f"No {metrics['split']} image has a label."
    if option == "min_worst_group":
        return _known_group(metrics, method, gate.allow_empty_groups)
    if option == "min_worst_found_group":
        return _found_group(metrics, method)
    return _gap(metrics, method, option.removeprefix("max_gap."), limit, gate.allow_empty_groups)


def _known_group(metrics: Json, method: str, allows_empty: bool) -> Reading:
    groups, over, split = metrics["groups"], metrics["worst_over"], metrics["split"]
    if over == "classes":
        return NO_FIGURE, (
            f"No {split} image has an attribute, so only the worst class is known. "
            "Set data.attribute_column, or use gate.min_worst_found_group."
        )
    figure = _worst(metrics["methods"][method], "worst_group")
    classes = sum(map(any, metrics["methods"][method]["confusion"]))  # that have images
    if sum(group["ranked"] for group in groups.values()) <= (classes if over == "groups" else 1):
        return NO_FIGURE, (
            f"No class has {split} images of two attributes, so its groups cannot be told from it. "
            "Add images of the rare groups."
        )
    empty = [name for name, group in groups.items() if not group["count"]]
    if empty and not allows_empty:
        return figure, f"No {split} image is of {some(empty, 3)}. {ADD_SOME}"
    return figure, None


def _found_group(metrics: Json, method: str) -> Reading:
    if metrics.get("found_groups") is None:
        return NO_FIGURE, "The search for groups failed."
    if not metrics["found_groups"]:
        return NO_FIGURE, (
            "No group was found, so only the worst class is known. "
            "Label an attribute, and use gate.min_worst_group."
        )
    return _worst(metrics["methods"][method], "worst_found_group"), None


def _worst(result: Json, key: str) -> Json:
    return {
        "value": result[key],
        "interval": result[f"{key}_interval"],
        "where": result[f"{key}_name"],
    }


def _gap(metrics: Json, method: str, kind: str, limit: float, allows_empty: bool) -> Reading:
    """The largest gap is the surest. One that is less sure fails too, if it is over the limit."""
    if (gap := metrics["methods"][method]["largest_gaps"][kind]) is None:
        return NO_FIGURE, (
            "No column has two values with images for this rate. "
            "Set data.attribute_column or report.audit."
        )
    every = {
        (column, name): other
        for column, found in metrics["gaps"].items()
        for name, other in found["methods"][method][kind].items()
    }
    if not _is_beyond(gap["gap"], "max_gap", limit):
        over = [
            other | {"column": column, "class": name}
            for (column, name), other in every.items()
            if other and _is_beyond(other["gap"], "max_gap", limit)
        ]
        gap = max(over, key=lambda other: other["gap"], default=gap)
    where = f"{gap['column']} {gap['high']['value']!r} against {gap['low']['value']!r}"
    where += "" if kind == "accuracy" else f", for the class {gap['class']!r}"
    figure = {"value": gap["gap"], "interval": gap["interval"], "where": where}
    columns = [*metrics["columns"]["attribute"], *metrics["columns"]["audit"]]
    unmeasured = [column for column in columns if not find_column(metrics["gaps"], column)]
    unmeasured += [f"{column}, for {name}" for (column, name), other in every.items() if not other]
    if unmeasured and not allows_empty:
        return figure, f"No two values have images to compare in {some(unmeasured, 3)}. {ADD_SOME}"
    return figure, None
