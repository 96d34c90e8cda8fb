"""Which rows of a table show one picture. Thumbnails shortlist, and pixels decide."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import cpu_count

from lightning_clip.cache import Cache
from lightning_clip.console import progress
from lightning_clip.data.copies.pixels import THUMBNAIL, Pixels, are_one_picture, thumbnail
from lightning_clip.data.images import DECODING_VERSION, UnreadableImageError
from lightning_clip.data.shards.addresses import ADDRESS_COLUMNS, Address, read_image
from lightning_clip.data.shards.write import image_member
from lightning_clip.digests import digest, stamp

IDENTITY = {"decoding": DECODING_VERSION, "rule": 2}  # raise `rule` when other pairs would match
SKETCH = np.dtype([("digest", "S32"), ("bytes", "<i8"), ("grey", "u1", (THUMBNAIL, THUMBNAIL))])
TREES, LEAF, NEIGHBOURS = 6, 256, 3
CHUNK = 4096  # sketches per cache file
TASK = 16  # images or pairs that a thread takes at a time

Source = Path | Address


def picture_names(table: pd.DataFrame, cache_dir: Path) -> pd.Series:
    """For each row, a hash that its copies share; "" if it cannot be read.

    It is the hash of the largest file among the copies, so it depends on no name or label.
    """
    sources = _sources(table)
    readable, sketches = _sketches(sources, cache_dir)
    digests, firsts, inverse = np.unique(sketches["digest"], return_index=True, return_inverse=True)
    # Kept as one entry, since a match depends on all the images.
    found, key = Cache(cache_dir, "copies", IDENTITY), [digest(digests.tobytes())]
    if len(digests) and found.missing(key)[0]:
        originals = _originals(sketches[firsts], [sources[row] for row in readable[firsts]])
        found.append(key, originals.astype("<i8").view(np.uint8)[None])
    names = pd.Series("", table.index, dtype="str")
    if len(digests):
        originals = found.read_vectors(key)[0].view("<i8")
        names.iloc[readable] = digests[originals[inverse]].astype(str)
    return names


def _sources(table: pd.DataFrame) -> list[Source]:
    if "_path" in table:
        return [Path(path) for path in table["_path"].tolist()]
    return list(map(Address._make, table[ADDRESS_COLUMNS].itertuples(index=False)))


def _read(source: Source) -> bytes:
    return read_image(source) if isinstance(source, Address) else image_member(source).popitem()[1]


def _sketches(sources: list[Source], cache_dir: Path) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the readable images, and a `SKETCH` of each."""

    def key_of(source: Source) -> str:
        with suppress(OSError):
            return source.digest if isinstance(source, Address) else stamp(source)
        return ""

    def sketch(row: int) -> tuple[str, int, np.ndarray] | None:
        with suppress(UnreadableImageError):  # encoding names it
            data = _read(sources[row])
            return digest(data), len(data), thumbnail(data)
        return None

    keys = np.array([key_of(source) for source in sources], dtype=object)
    known = Cache(cache_dir, "copies", {"sketch": SKETCH.descr, "decoding": DECODING_VERSION})
    missing = known.missing(keys.tolist())
    new = np.flatnonzero(missing).tolist()
    with progress("Looking for copies", len(new), delay=1) as bar:
        for start in range(0, len(new), CHUNK):
            rows = new[start : start + CHUNK]
            made = _in_threads(sketch, rows, bar.update)
            if good := {row: record for row, record in zip(rows, made, strict=True) if record}:
                records = np.array([*good.values()], SKETCH)
                known.append(keys[[*good]].tolist(), records[:, None].view(np.uint8))
                missing[[*good]] = False
    records = known.read_vectors(keys[~missing].tolist())
    return np.flatnonzero(~missing), np.frombuffer(records, SKETCH)


def _in_threads(work: Callable, items: list, advance: Callable[[int], object]) -> Iterator:
    """Pillow releases the GIL."""
    tasks = (items[start : start + TASK] for start in range(0, len(items), TASK))
    threads = ThreadPoolExecutor(min(cpu_count(), 16))
    try:
        for results in threads.map(lambda task: [work(item) for item in task], tasks):
            advance(len(results))
            yield from results
    finally:
        threads.shutdown(cancel_futures=True)


def _originals(sketches: np.ndarray, sources: list[Source]) -> np.ndarray:
    """[N]: for each image, the largest file that shows its picture.

    Two sets of copies join only if their originals match. So a blurred copy cannot link two
    pictures, and the frames of a slow video do not chain into one.
    """
    pixels = lru_cache(256)(lambda image: Pixels.of(_read(sources[image])))

    @cache
    def match(pair: tuple[int, int]) -> bool:
        with suppress(UnreadableImageError):
            return are_one_picture(*map(pixels, pair))
        return False

    better: dict[int, int] = {}  # from a copy, a step towards its original

    def original_of(image: int) -> int:
        while image in better:
            image = better[image]
        return image

    images = np.arange(len(sketches))
    while True:
        shortlist = images[_shortlist(sketches["grey"][images])]
        pairs = [(one, other) for one, other in shortlist.tolist()]
        with progress("Comparing images", len(pairs), "pair", delay=1) as bar:
            list(_in_threads(match, sorted(pairs), bar.update))
        for pair in filter(match, pairs):
            one, other = sorted(map(original_of, pair))
            if one != other and match((one, other)):
                kept, joined = sorted((one, other), key=lambda image: -sketches["bytes"][image])
                better[joined] = kept
        images, sizes = np.unique([*map(original_of, images.tolist())], return_counts=True)
        if sizes.max() <= NEIGHBOURS:  # else some copies may have crowded others off the shortlist
            return np.array([*map(original_of, range(len(sketches)))])


def _shortlist(greys: np.ndarray) -> np.ndarray:
    """[pairs, 2] of thumbnails [N, H, W] that are near enough to be copies, the nearest first."""
    points = greys.reshape(len(greys), -1).astype(np.float32)
    points -= 128  # sums of products stay exact integers, and so alike on every machine
    random = np.random.default_rng(0)
    edges = np.abs(np.diff(greys.astype(np.int16))).mean((1, 2))  # which resizing may alias
    reach = (2.5 + 0.3 * edges) ** 2 * points.shape[1]
    trees = (_leaves(points, np.arange(len(points)), random) for _ in range(TREES))
    found = np.concatenate([_nearest(points, rows, reach) for rows in chain.from_iterable(trees)])
    table = pd.DataFrame(found, columns=["distance", "image", "other"]).drop_duplicates()
    nearest = table.sort_values([*table]).groupby("image").head(NEIGHBOURS)
    pairs = np.sort(nearest[["image", "other"]].to_numpy(np.int64), axis=1)
    return pd.DataFrame(pairs).drop_duplicates().to_numpy()


def _nearest(points: np.ndarray, rows: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Squared distance, row and neighbour, for each row's nearest among `rows` within reach."""
    leaf = points[rows]
    products = (leaf @ leaf.T).astype(np.float64)
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    np.fill_diagonal(distances, np.inf)
    near = np.flatnonzero(distances.min(1) <= reach[rows])[:, None]
    others = distances[near[:, 0]].argsort(1, kind="stable")[:, :NEIGHBOURS]
    found = np.stack(np.broadcast_arrays(distances[near, others], rows[near], rows[others]), 2)
    return found[found[..., 0] <= reach[rows[near]]]


def _leaves(
    points: np.ndarray, rows: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Halve the rows again and again, across the line between two of them. Copies seldom part."""
    if len(rows) <= LEAF:
        yield rows
        return
    one, other = points[random.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(points[rows] @ (one - other), kind="stable")], 2):
        yield from _leaves(points, half, random)
