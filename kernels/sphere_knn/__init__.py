"""Nearest neighbours and local density on the unit sphere, for many reference groups at once.

In reading order: `reference` defines the results and `index` is the interface. `bank` and
`estimators` prepare the references, and `torch_backend` searches them, with `products`, `selection`
and, for large groups, `shortlist`. On a GPU, `triton_backend` does so through `triton_launch` and
`triton_kernels`. `subsets` serves groups that overlap.
"""

from .index import DensityIndex, Neighbors, nearest
from .rules import Backend, Estimator, Metric, Mode
from .subsets import SubsetDensity

__all__ = [
    "Backend",
    "DensityIndex",
    "Estimator",
    "Metric",
    "Mode",
    "Neighbors",
    "SubsetDensity",
    "nearest",
]
