"""The choices a caller has, and the edge-case constants that every backend shares."""

from typing import Any, Literal, get_args

Metric = Literal["tangent", "chord"]
Estimator = Literal["slof", "lof", "knn"]
Backend = Literal["auto", "torch", "triton"]
Mode = Literal["accurate", "fast"]

# In float32 a true zero distance comes out as up to 8e-4, so smaller k-distances mean nothing.
MIN_KDIST = 1e-3
# Below this cosine to a group's mean, theta / sin(theta) magnifies rounding too much for the
# one-product identity, and the log map is taken literally.
FAR_COSINE = -0.99
# Within this angle of the antipode, float32 input holds no direction.
ANTIPODE_SINE = 1e-6


def check_choice(name: str, value: str, choices: Any) -> None:
    """Reject a value that is not in the Literal type `choices`."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}; got {value!r}.")
