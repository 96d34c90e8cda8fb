"""What those who write metrics.json and those who read it agree on."""

from typing import Any

import numpy as np

Json = dict[str, Any]

SUMMARY = ("worst_group", "mean", "train_weighted_mean", "mean_of_groups")

SMALL = 50
"""A group with fewer units is flagged: its accuracy can be off by 14 points or more."""


def number(value: float) -> float | None:
    """JSON has no NaN."""
    return None if np.isnan(value) else float(value)


def labels_used(method: Json) -> str:
    if method.get("is_column"):
        return "unknown"
    kinds = "+".join(kind for kind in ("class", "attribute") if kind in method["uses"])
    told = ["test attribute"] * ("test attribute" in method["uses"])
    return ", ".join(filter(None, [kinds, *told, *hints(method)])) or "none"


def hints(method: Json) -> list[str]:
    """What it was given besides labels. Results of earlier releases do not say."""
    return ["subclass names"] if method.get("subclass_names") else []


def pool_used(method: Json) -> str:
    return "+".join(method["pool"]["splits"])
