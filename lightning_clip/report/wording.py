"""What the terminal and the page both show: which methods and groups, and in what words."""

from collections.abc import Iterator

from lightning_clip.metrics.schema import SMALL, Json, labels_used, pool_used
from lightning_clip.report.formatting import counted, percent, signed_span
from lightning_clip.utils.errors import some

FEW_GROUPS = 12

FINE_GRAINED = {
    "subclass_top1": "subclass, top-1",
    "subclass_top5": "subclass, top-5",
    "subclass_binarized": "class, from the subclass",
    "attribute": "attribute",
    "subattribute_top1": "subattribute, top-1",
    "subattribute_top5": "subattribute, top-5",
    "subattribute_binarized": "attribute, from the subattribute",
}


def tiers(methods: dict[str, Json]) -> dict[tuple[str, str], list[str]]:
    """Method names by the labels and the pool that they use, the least demanding first."""

    def demand(name: str) -> tuple[int, ...]:
        needs = [kind in methods[name]["uses"] for kind in ("test attribute", "attribute", "class")]
        return (*needs, len(methods[name]["pool"]["splits"]))

    found: dict[tuple[str, str], list[str]] = {}
    for name in sorted(methods, key=demand):
        found.setdefault((labels_used(methods[name]), pool_used(methods[name])), []).append(name)
    return found


def challengers(metrics: Json) -> list[str]:
    """All methods but the baseline, the highest worst group first; ties go by the mean of groups.

    One that must be told each new image's attribute is hardly a fix, so it comes last.
    """
    methods = metrics["methods"]

    def rank(name: str) -> tuple[bool, float, float]:
        method = methods[name]
        return "test attribute" in method["uses"], -method["worst_group"], -method["mean_of_groups"]

    return sorted((name for name in methods if name != metrics["baseline"]), key=rank)


def lowest_groups(breakdown: Json, method: str, limit: int) -> list[str]:
    """All groups in their own order if they are few; if not, the method's lowest ranked ones."""
    sizes, results = breakdown["groups"], breakdown["methods"][method]["groups"]
    if len(sizes) <= min(limit, FEW_GROUPS):
        return list(sizes)
    filled = [name for name in sizes if sizes[name]["count"]]
    return sorted(filled, key=lambda g: (not sizes[g]["ranked"], results[g]["accuracy"]))[:limit]


def most_predicted(metrics: Json, limit: int) -> list[int]:
    """The indices of the classes that the baseline predicts most often."""
    counts = metrics["methods"][metrics["baseline"]]["predicted"]
    return sorted(range(len(counts)), key=lambda label: -counts[label])[:limit]


def needs(method: Json) -> str:
    """The labels and the pool, in full words."""
    if method.get("is_column"):
        return "Predictions from your table"
    kinds = [kind for kind in ("class", "attribute") if kind in method["uses"]]
    pool = " and ".join(method["pool"]["splits"])
    if kinds:
        text = f"{' and '.join(kinds)} labels" + (f" of {pool}" if pool else "")
    else:
        text = f"unlabelled images of {pool}" if pool else "no labels"
    told = ", and each test image's attribute" if "test attribute" in method["uses"] else ""
    return text.capitalize() + told


def labels_given(method: Json) -> str:
    counts = {kind: method["pool"][f"{kind}_labels"] for kind in ("class", "attribute")}
    parts = [f"the {kind} of {counted(n, 'image')}" for kind, n in counts.items() if n]
    if counts["class"] == counts["attribute"] > 0:
        parts = [f"the class and attribute of {counted(counts['class'], 'image')}"]
    return " and ".join(parts)


def worst_group_sentence(name: str, result: Json) -> str:
    contenders = result["worst_group_contenders"]
    if len(contenders) == 1:
        return f"The worst group of {name} is {contenders[0]!r}."
    return f"No group is distinguishably worst for {name}: it may be any of {some(contenders, 3)}."


def spread_sentence(prompt_sets: Json) -> str:
    spread = prompt_sets["spread"]
    return (
        f"The wording moves the worst group by {percent(spread['worst_group'])} points "
        f"({signed_span(spread['worst_group_interval'])}), "
        f"from {prompt_sets['lowest']!r} to {prompt_sets['highest']!r}."
    )


def caveats(metrics: Json) -> Iterator[str]:
    """What the figures leave out, and where they are weak."""
    samples, groups = metrics["samples"], metrics["groups"]
    if samples["skipped"]:
        yield f"Skipped {counted(samples['skipped'], 'unreadable image')}."
    if samples["left_out"] > samples["skipped"]:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in metrics["left_out"].items())
        yield f"Left out of the run: {reasons}. left_out.csv names them."
    if (copies := metrics["copies"])["pictures"]:
        parted = f", and the split parts {copies['parted']:,}" if copies["parted"] else ""
        yield (
            f"{copies['images']:,} images are copies of {counted(copies['pictures'], 'picture')}"
            f"{parted}. No method is scored on a picture that it fits on. copies.csv names them."
        )
    if samples["unlabelled"]:
        yield f"Predicted, but not scored: {counted(samples['unlabelled'], 'image')} with no label."
    if samples["blank_attribute"] and metrics["worst_over"] == "classes":
        yield "No scored image has an attribute, so the groups are the classes."
    if apart := sum(size["count"] for size in groups.values() if not size["ranked"]):
        yield f"In the mean, but not ranked for worst: {counted(apart, 'image')} with no attribute."
    if empty := [name for name, size in groups.items() if not size["count"]]:
        yield f"No images in {some(empty, 3)}."
    if small := sum(size["small"] for size in groups.values()):
        noun = "images" if samples["units"] == samples["read"] else "units"
        yield (
            f"* Under {SMALL} {noun}: {small:,} of {len(groups):,} groups. The lowest of small "
            "groups is low partly by chance, so go by the intervals."
        )
    for name, result in metrics["fine_grained"].items():
        if name.endswith("_top1") and result["unlisted"]:
            kind = name.removesuffix("_top1")
            yield (
                f"Counted as wrong in {kind} accuracy: {counted(result['unlisted'], 'image')} "
                f"whose {kind} the task does not list."
            )
