"""The choices a caller has, and the numerical rules that every backend shares."""

from typing import Literal

Metric = Literal["tangent", "chord"]
Estimator = Literal["slof", "lof", "knn"]
Backend = Literal["auto", "torch", "triton"]
Mode = Literal["accurate", "fast"]

# In float32 a true zero distance comes out as about 1e-3, so smaller k-distances mean nothing.
MIN_KDIST = 1e-3
# Below this cosine to a group's mean, theta / sin(theta) magnifies rounding too much for the
# one-product identity, and the log map is taken literally.
FAR_COSINE = -0.99
# Within this angle of the antipode, float32 input holds no direction.
ANTIPODE_SINE = 1e-6
# Queries of such a length are used as they are; the rest are rescaled first.
MIN_LENGTH, MAX_LENGTH = 0.5, 1e4

# Groups of up to 2^7 references are ranked by sorting one 32-bit key per reference. A squared
# distance is at most (2 pi)^2, so KEY_LOW + KEY_SCALE * d^2 lies in [2, 32), where every float32
# starts with the same 7 bits. Shifting those out makes room for the index and drops no digit.
KEY_BITS = 7
KEY_COLUMNS = 2**KEY_BITS
KEY_LOW, KEY_HIGH, KEY_SCALE = 2.0, 31.9, 0.75
KEY_PREFIX = 0x40000000  # the bits shifted out
