"""What the terminal and the page both show: which methods and groups, and in what words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_clip.metrics.schema import SMALL, Json, hints, pool_used
from lightning_clip.report.formatting import counted, percent, signed_span
from lightning_clip.utils.errors import some

FEW_GROUPS = 12
FOUND_IN_VIEW = 4
FEW = 3  # names in a sentence
KINDS = ("class", "attribute")  # of labels

FINE_GRAINED = {
    "subclass_top1": "subclass, top-1",
    "subclass_top5": "subclass, top-5",
    "subclass_binarized": "class, from the subclass",
    "attribute": "{attribute}",
    "subattribute_top1": "subattribute, top-1",
    "subattribute_top5": "subattribute, top-5",
    "subattribute_binarized": "{attribute}, from the subattribute",
}


@dataclass(frozen=True)
class Worst:
    """One of a method's lowest accuracies in metrics.json, and what to call it."""

    key: str
    noun: str

    @property
    def is_found(self) -> bool:
        return self.key == "worst_found_group"

    def value(self, result: Json) -> float:
        return result[self.key]

    def interval(self, result: Json) -> list[float]:
        return result[f"{self.key}_interval"]

    def name(self, result: Json) -> str:
        return result[f"{self.key}_name"]

    def contenders(self, result: Json) -> list[str]:
        return result[f"{self.key}_contenders"]


def noun_for(worst_over: str) -> str:
    """What the key `worst_group` is the worst of."""
    return "class" if worst_over == "classes" else "group"


def plural(noun: str) -> str:
    return f"{noun}es" if noun == "class" else f"{noun}s"


def headings_for(noun: str) -> dict[str, str]:
    """Keys keep their names. A table that people read says what they are figures of."""
    keys = ("group", "worst_group", "worst_group_low", "worst_group_high")
    headings = {key: key.replace("group", noun) for key in keys}
    return headings | {"mean_of_groups": f"mean_of_{plural(noun)}"}


def known(metrics: Json) -> Worst:
    """Over the groups that the data gives, which may be no more than the classes."""
    return Worst("worst_group", noun_for(metrics["worst_over"]))


def leading(metrics: Json) -> Worst:
    """What methods are judged by: known groups, or else found ones, or else the classes.

    Found groups that no method is clearly worse on say no more than their classes do.
    """
    if metrics["worst_over"] != "classes" or not any_clearly_worse(metrics):
        return known(metrics)
    lowest = {result["worst_found_group_name"] for result in metrics["methods"].values()}
    if lowest.isdisjoint(metrics["found_groups"]):
        return known(metrics)  # each method's lowest is a class that was not split
    is_mixed = not lowest.issubset(metrics["found_groups"])
    return Worst("worst_found_group", "found group or class" if is_mixed else "found group")


def any_clearly_worse(metrics: Json) -> bool:
    results = (result.get("found_groups", {}) for result in metrics["methods"].values())
    return any(cell["clearly_worse"] for groups in results for cell in groups.values())


def subject(metrics: Json) -> str:
    """Whose failures to show. A user who brings a model's predictions wants to hear of that."""
    columns = (name for name, method in metrics["methods"].items() if method["is_column"])
    return next(columns, metrics["baseline"])


def own_name(metrics: Json, column: str) -> str:
    """The user's name for our `label` or `attribute`. Any other column is already theirs."""
    label, attributes = metrics["columns"]["label"], metrics["columns"]["attribute"]
    names = {"label": "class" if label == "label" else label, "attribute": ", ".join(attributes)}
    return names.get(column) or column


def group_columns(metrics: Json) -> list[str]:
    """The columns whose values make up the known groups."""
    roles = {"groups": ["label", "attribute"], "attributes": ["attribute"], "classes": ["label"]}
    return [own_name(metrics, role) for role in roles[metrics["worst_over"]]]


def questions(metrics: Json) -> dict[str, str]:
    """A title for each key of `fine_grained`."""
    attribute = own_name(metrics, "attribute")
    return {key: title.format(attribute=attribute) for key, title in FINE_GRAINED.items()}


def tiers(metrics: Json) -> dict[str, list[str]]:
    """Method names by the labels and the pool that they were given, the least demanding first."""
    methods = metrics["methods"]

    def demand(name: str) -> tuple[int, ...]:
        method = methods[name]
        given = [method["pool"][f"{kind}_labels"] > 0 for kind in reversed(KINDS)]
        is_told = "test attribute" in method["uses"]
        return not method["is_column"], is_told, *given, len(method["pool"]["splits"])

    found: dict[str, list[str]] = {}
    for name in sorted(methods, key=demand):
        found.setdefault(_tier(metrics, methods[name]), []).append(name)
    return found


def in_order(metrics: Json) -> list[str]:
    return [name for names in tiers(metrics).values() for name in names]


def subject_first(metrics: Json) -> list[str]:
    first = subject(metrics)
    return sorted(in_order(metrics), key=lambda name: name != first)


def challengers(metrics: Json) -> list[str]:
    """All methods but the subject, the best first; ties go by the mean of groups.

    One that must be told each new image's attribute is hardly a fix, so it comes last.
    """
    methods, worst = metrics["methods"], leading(metrics)

    def rank(name: str) -> tuple[bool, float, float]:
        method = methods[name]
        return "test attribute" in method["uses"], -worst.value(method), -method["mean_of_groups"]

    return sorted(subject_first(metrics)[1:], key=rank)


def found_to_show(metrics: Json, methods: Sequence[str], limit: int) -> list[str]:
    """The found groups that say most about these methods, the first method's lowest first."""
    results = [metrics["methods"][name] for name in methods]

    def rank(group: str) -> tuple[bool, bool, bool, float]:
        cells = [result["found_groups"][group] for result in results]
        is_worst = [result["worst_found_group_name"] == group for result in results]
        is_worse = any(cell["clearly_worse"] for cell in cells)
        surely_under = min(cell["interval"][1] for cell in cells)  # so tiny groups come late
        return not is_worst[0], not any(is_worst), not is_worse, surely_under

    filled = [name for name, size in metrics["found_groups"].items() if size["count"]]
    chosen = sorted(filled, key=rank)[:limit]
    return sorted(chosen, key=lambda group: results[0]["found_groups"][group]["accuracy"])


def found_in_view(metrics: Json, methods: Sequence[str]) -> list[str]:
    """Those shown unasked. If none of many is clearly worse, the lowest would pass for findings."""
    is_noise = len(metrics["found_groups"]) > FOUND_IN_VIEW and not any_clearly_worse(metrics)
    return [] if is_noise else found_to_show(metrics, methods, FOUND_IN_VIEW)


def about_found(metrics: Json) -> str:
    if not metrics["found_groups"]:
        return (
            f"A search of {metrics['found_on']} found no group within the classes. One may still "
            "exist, if it is too rare or looks too much like the rest."
        )
    text = (
        f"Found groups were chosen on {metrics['found_on']}. A name describes how images look to "
        "CLIP, and is no fact about a person."
    )
    if any_clearly_worse(metrics):
        return text
    return f"No found group is clearly worse than the rest of its class. {text}"


def lowest_groups(breakdown: Json, method: str, limit: int) -> list[str]:
    """All groups in their own order if they are few; if not, the method's lowest ranked ones."""
    sizes, results = breakdown["groups"], breakdown["methods"][method]["groups"]
    if len(sizes) <= min(limit, FEW_GROUPS):
        return list(sizes)
    filled = [name for name in sizes if sizes[name]["count"]]
    return sorted(filled, key=lambda g: (not sizes[g]["ranked"], results[g]["accuracy"]))[:limit]


def most_predicted(metrics: Json, limit: int) -> list[int]:
    """The indices of the classes that the subject predicts most often."""
    counts = metrics["methods"][subject(metrics)]["predicted"]
    return sorted(range(len(counts)), key=lambda label: -counts[label])[:limit]


def needs(metrics: Json, method: Json) -> str:
    """The labels and the pool, in full words."""
    if method["is_column"]:
        return "A column of your table: what its model learnt from is unknown"
    kinds, pool = _given(metrics, method), " and ".join(method["pool"]["splits"])
    if kinds:
        text = f"Labels of {pool}: {' and '.join(kinds)}"
    else:
        text = f"Unlabelled images of {pool}" if pool else "No labels"
    told = f", and each test image's {own_name(metrics, 'attribute')}"
    return "; with ".join([text + told * ("test attribute" in method["uses"]), *hints(method)])


def needs_no_labels(method: Json) -> bool:
    is_given = any(method["pool"][f"{kind}_labels"] for kind in KINDS)
    return not (is_given or method["is_column"] or "test attribute" in method["uses"])


def labels_given(metrics: Json, method: Json) -> str:
    counts = _given(metrics, method)
    if len(set(counts.values())) == 1:
        return f"the {' and '.join(counts)} of {counted(max(counts.values()), 'image')}"
    return " and ".join(f"the {kind} of {counted(n, 'image')}" for kind, n in counts.items())


def _given(metrics: Json, method: Json) -> dict[str, int]:
    """How many labels of each kind it had. It may accept a kind that the data lacks."""
    counts = {kind: method["pool"][f"{kind}_labels"] for kind in KINDS}
    return {own_name(metrics, kind): count for kind, count in counts.items() if count}


def _tier(metrics: Json, method: Json) -> str:
    if method["is_column"]:
        return "unknown (your column)"
    told = [f"test {own_name(metrics, 'attribute')}"] * ("test attribute" in method["uses"])
    labels = ", ".join(filter(None, ["+".join(_given(metrics, method)), *told])) or "none"
    return "\nwith ".join(["; ".join(filter(None, [labels, pool_used(method)])), *hints(method)])


def worst_sentence(noun: str, name: str, contenders: list[str], stands_out: bool = False) -> str:
    """`stands_out` says that the first contender is clearly low, whether or not it is lowest."""
    if len(contenders) == 1:
        return f"The worst {noun} of {name} is {contenders[0]!r}."
    if stands_out:
        others = some(contenders[1:]) if len(contenders) <= FEW else f"{len(contenders) - 1:,} more"
        return f"The worst {noun} of {name} is {contenders[0]!r}, but {others} may be as low."
    return (
        f"No {noun} is distinguishably worst for {name}: it may be any of {some(contenders, FEW)}."
    )


def spread_sentence(metrics: Json) -> str:
    prompt_sets = metrics["prompt_sets"]
    spread = prompt_sets["spread"]
    return (
        f"The wording moves the worst {known(metrics).noun} by {percent(spread['worst_group'])} "
        f"points ({signed_span(spread['worst_group_interval'])}), "
        f"from {prompt_sets['lowest']!r} to {prompt_sets['highest']!r}."
    )


def caveats(metrics: Json) -> Iterator[str]:
    """What the figures leave out, and where they are weak."""
    samples, groups = metrics["samples"], metrics["groups"]
    attribute, kind = own_name(metrics, "attribute"), plural(known(metrics).noun)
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
        yield f"Every scored image has a blank {attribute}, so only the classes are known."
    if apart := sum(size["count"] for size in groups.values() if not size["ranked"]):
        images = counted(apart, "image")
        yield f"In the mean, but not ranked for worst: {images} with no {attribute}."
    if empty := [name for name, size in groups.items() if not size["count"]]:
        yield f"No images in {some(empty, 3)}."
    if small := sum(size["small"] for size in groups.values()):
        noun = "images" if samples["units"] == samples["read"] else "units"
        yield (
            f"* Under {SMALL} {noun}: {small:,} of {len(groups):,} {kind}. The lowest of small "
            f"{kind} is low partly by chance, so go by the intervals."
        )
    for name, result in metrics["fine_grained"].items():
        if name.endswith("_top1") and result["unlisted"]:
            finer = name.removesuffix("_top1")
            yield (
                f"Counted as wrong in {finer} accuracy: {counted(result['unlisted'], 'image')} "
                f"whose {finer} the task does not list."
            )
