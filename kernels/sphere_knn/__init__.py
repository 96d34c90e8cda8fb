"""Nearest neighbours and local density on the unit sphere, for many reference groups at once."""

from .index import DensityIndex, Neighbors, nearest
from .rules import Backend, Estimator, Metric, Mode

__all__ = ["Backend", "DensityIndex", "Estimator", "Metric", "Mode", "Neighbors", "nearest"]
