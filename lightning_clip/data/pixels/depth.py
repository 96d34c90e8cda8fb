"""From more than 8 bits a channel to 8."""

import numpy as np

WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
LEVELS_SAMPLED = 2**18
FEW_LEVELS = 16  # as in a mask or a drawing, where the extremes are the picture


def to_8_bits(deep: np.ndarray) -> np.ndarray:
    """Scale by the depth in use, such as 12 bits in a 16-bit file, or else by the range in use."""
    darkest, brightest = _range_in_use(deep)
    black, white = 0.0, next((white for white in WHITES if white >= brightest), brightest)
    if darkest < brightest:
        if darkest < 0 or darkest > 0.75 * brightest:  # signed, or on an offset as in kelvins
            black, white = darkest, brightest
        elif brightest < white / 2:
            white = brightest
    if deep.dtype.kind != "f" and black == 0 and white in WHITES[1:]:
        return (deep.clip(0, int(white)) >> (int(white).bit_length() - 8)).astype(np.uint8)
    levels = np.nan_to_num(deep.astype(np.float32), copy=False, nan=black)
    np.clip(levels, black, white, out=levels)
    levels -= black
    levels *= 255 / (white - black)
    return np.rint(levels, out=levels).astype(np.uint8)


def _range_in_use(deep: np.ndarray) -> tuple[float, float]:
    """The darkest and brightest level, apart from hot pixels and the padding of scans."""
    levels = deep.ravel()
    if len(levels) > LEVELS_SAMPLED:
        levels = np.random.default_rng(0).choice(levels, LEVELS_SAMPLED)
    levels = np.sort(levels[np.isfinite(levels)]).astype(np.float64)
    if np.count_nonzero(np.diff(levels)) < FEW_LEVELS:
        finite = deep[np.isfinite(deep)]
        return (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
    # Padding and saturation may fill much of an image, but each has one level.
    levels = levels[(levels > levels[0]) & (levels < levels[-1])]
    rare = len(levels) // 200 + 1
    low, high = levels[rare], levels[-1 - rare]
    if low < high:
        levels = levels[(levels >= 2 * low - high) & (levels <= 2 * high - low)]
    return float(levels[0]), float(levels[-1])
