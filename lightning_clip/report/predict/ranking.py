"""Which methods, groups and classes are shown, and in what order."""

from lightning_clip.analysis.schema import Json, labels_used, pool_used

FEW_GROUPS = 12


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
