"""Which images are one picture, re-saved or resized. Thumbnails shortlist, and pixels decide.

Saving and resizing add fine noise that averages out. Another exposure of the same scene differs
in its shading, which does not. Another picture on the same background differs in some detail.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from joblib import cpu_count
from PIL import Image, ImageOps

from lightning_clip.data.decoding import (
    MAX_ASPECT_RATIO,
    AsStored,
    UnreadableImageError,
    decode,
    open_image,
)
from lightning_clip.data.shards.in_place import file_key
from lightning_clip.data.shards.index import Address, Source, read_source, sources_of
from lightning_clip.data.vectors import VECTOR
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.console import progress
from lightning_clip.utils.digests import digest
from lightning_clip.utils.versions import COPIES_VERSION, DECODING_VERSION

IDENTITY = {"decoding": DECODING_VERSION, "rule": COPIES_VERSION}
THUMBNAIL = 16  # pixels a side; every image is squashed to a square
SKETCH = np.dtype([("digest", "S32"), ("bytes", "<i8"), ("grey", "u1", (THUMBNAIL, THUMBNAIL))])
TREES, LEAF, NEIGHBOURS = 6, 256, 3
CHUNK = 4096  # sketches per cache file
TASK = 16  # images or pairs that a thread takes at a time
TASK_BYTES = 4 * 2**20  # the same for large files that wait in memory

SHADING, DETAIL = 64, 256  # the sides at which shading and detail are compared
# Each limit lies between copies and the nearest distinct images. benchmarks/job/copies.py checks.
MAX_SHADING, MAX_COLOUR, MIN_CORRELATION = 0.115, 10, 0.5
MAX_DETAIL, MAX_RESIZED_DETAIL = 0.35, 0.6
UNKNOWN_STEP = 24  # for formats that lose information without saying how much
LOSSY_FORMATS = ("WEBP", "AVIF", "GIF", "JPEG2000", "HEIF")

Sketch = tuple[str, int, np.ndarray]  # the fields of `SKETCH`


def picture_names(table: pd.DataFrame, cache_dir: Path) -> pd.Series:
    """For each row, a hash that its copies share; "" if it cannot be read.

    It is the hash of the largest file among the copies, so it depends on no name or label.
    Of images that come as embeddings, those with identical ones are copies.
    """
    if VECTOR in table:
        return table["_digest"]
    sources = sources_of(table)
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


class Sketcher:
    """Sketches images in other threads as their bytes pass by, which spares a read of each."""

    def __init__(self, cache_dir: Path, threads: int | None = None) -> None:
        self.known, threads = known_sketches(cache_dir), threads or _threads()
        self.threads = ThreadPoolExecutor(threads)
        self.task: list[tuple[str, bytes, str]] = []
        self.running: deque[Future[list[tuple[str, Sketch]]]] = deque()
        self.made: list[tuple[str, Sketch]] = []
        self.backlog = 2 * threads

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if not error:
                self._hand_over(backlog=0, unsaved=0)
        finally:
            self.threads.shutdown(cancel_futures=True)

    def add(self, key: str, data: bytes, hashed: str) -> None:
        self.task.append((key, data, hashed))
        if len(self.task) >= TASK or sum(len(data) for _, data, _ in self.task) >= TASK_BYTES:
            self._hand_over(self.backlog, unsaved=CHUNK)

    def _hand_over(self, backlog: int, unsaved: int) -> None:
        self.running.append(self.threads.submit(self._sketch, self.task))
        self.task = []
        while len(self.running) > backlog:
            self.made += self.running.popleft().result()
        if len(self.made) > unsaved:
            _save(dict(self.made), self.known)
            self.made = []

    @staticmethod
    def _sketch(task: list[tuple[str, bytes, str]]) -> list[tuple[str, Sketch]]:
        return [(key, made) for key, data, hashed in task if (made := _sketch(data, hashed))]


def _sketch(data: bytes, hashed: str) -> Sketch | None:
    with suppress(UnreadableImageError):  # encoding names it
        return hashed, len(data), thumbnail(data)
    return None


def known_sketches(cache_dir: Path) -> Cache:
    identity = {"sketch": SKETCH.descr, "decoding": DECODING_VERSION, "aspect": MAX_ASPECT_RATIO}
    return Cache(cache_dir, "copies", identity)


def _save(sketches: dict[str, Sketch], known: Cache) -> None:
    known.append([*sketches], np.array([*sketches.values()], SKETCH)[:, None].view(np.uint8))


def _threads() -> int:
    return min(cpu_count(), 16)


def _sketches(sources: Sequence[Source], cache_dir: Path) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the readable images, and a `SKETCH` of each."""

    def sketch(row: int) -> Sketch | None:
        with suppress(UnreadableImageError):
            data = read_source(source := sources[row])
            return _sketch(data, source.digest if isinstance(source, Address) else digest(data))
        return None

    keys = np.array([s.digest if isinstance(s, Address) else file_key(s) for s in sources], object)
    known = known_sketches(cache_dir)
    missing = known.missing(keys.tolist())
    new = np.flatnonzero(missing).tolist()
    with progress("Looking for copies", len(new), delay=1) as bar:
        for start in range(0, len(new), CHUNK):
            rows = new[start : start + CHUNK]
            made = _in_threads(sketch, rows, bar.update)
            if good := {row: record for row, record in zip(rows, made, strict=True) if record}:
                _save({keys[row]: record for row, record in good.items()}, known)
                missing[[*good]] = False
    records = known.read_vectors(keys[~missing].tolist())
    return np.flatnonzero(~missing), np.frombuffer(records, SKETCH)


def thumbnail(data: bytes) -> np.ndarray:
    """[THUMBNAIL, THUMBNAIL] grey levels."""
    return np.asarray(_squashed(data, THUMBNAIL, "L")[0])


def _in_threads(work: Callable, items: list, advance: Callable[[int], object]) -> Iterator:
    """Pillow releases the GIL."""
    tasks = (items[start : start + TASK] for start in range(0, len(items), TASK))
    threads = ThreadPoolExecutor(_threads())
    try:
        for results in threads.map(lambda task: [work(item) for item in task], tasks):
            advance(len(results))
            yield from results
    finally:
        threads.shutdown(cancel_futures=True)


def _originals(sketches: np.ndarray, sources: Sequence[Source]) -> np.ndarray:
    """[N]: for each image, the largest file that shows its picture.

    Two sets of copies join only if their originals match. So a blurred copy cannot link two
    pictures, and the frames of a slow video do not chain into one.
    """
    pixels = lru_cache(256)(lambda image: Pixels.of(read_source(sources[image])))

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


@dataclass
class Pixels:
    """As much of an image as a comparison needs."""

    planes: np.ndarray  # [3, DETAIL, DETAIL], uint8: brightness and two colour differences
    size: tuple[int, int]  # of the image itself
    step: float  # by which its format rounded the brightness of a block, in JPEG's units

    @classmethod
    def of(cls, data: bytes) -> "Pixels":
        image, size = _squashed(data, DETAIL, "RGB")
        with open_image(data) as file:
            tables = getattr(file, "quantization", None)
            step = (
                tables[min(tables)][0] if tables else UNKNOWN_STEP * (file.format in LOSSY_FORMATS)
            )
        return cls(np.moveaxis(np.asarray(image.convert("YCbCr")), 2, 0).copy(), size, step)

    @cached_property
    def blocks(self) -> np.ndarray:
        """[3, 64, 64]: for each plane, 8 x 8 blocks of 8 x 8 pixels."""
        return np.stack([_blocks(self.plane(index, SHADING), 8) for index in range(3)])

    @cached_property
    def is_flat(self) -> np.ndarray:
        """[64]: blocks in which all pixels are rounded alike, so that no error averages out."""
        return (np.abs(np.diff(self.blocks[0])) < 0.05).mean(1) > 0.4

    def details(self, side: int) -> np.ndarray:
        """[blocks, 16]: the brightness at about that size, in blocks of 4 x 4 pixels."""
        return _blocks(self.plane(0, int(np.clip(side // 4 * 4, 4, DETAIL))), 4)

    def plane(self, index: int, side: int) -> np.ndarray:
        levels = Image.fromarray(self.planes[index]).convert("F")
        return np.asarray(levels.resize((side, side), Image.Resampling.BILINEAR))


def are_one_picture(first: Pixels, second: Pixels) -> bool:
    return all(agree(first, second) for agree in (_in_shading, _in_colour, _in_detail))


def _in_shading(first: Pixels, second: Pixels) -> bool:
    """The blocks' means differ by little, against the noise within them."""
    difference, *colour_errors = first.blocks - second.blocks
    difference -= difference.mean().clip(-0.5, 0.5)  # some programs round down
    contrast = np.minimum(first.blocks[0].std(1), second.blocks[0].std(1))
    # Errors at edges and in colours are clipped at black and white, and then shift the mean.
    clipping = contrast / 45 + np.abs(colour_errors).mean((0, 2)) / 4
    aliasing = (12 + contrast) / min(*first.size, *second.size) * (first.size != second.size)
    allowed = (first.step + second.step) / 128 + clipping + aliasing
    excess = (np.abs(difference.mean(1)) - allowed) / (difference.std(1) + 0.3)
    return bool(np.mean(excess.clip(0, 0.6) * ~(first.is_flat | second.is_flat)) < MAX_SHADING)


def _in_colour(first: Pixels, second: Pixels) -> bool:
    side = int(np.clip(min(*first.size, *second.size) // 16, 2, 8))
    gaps = (np.abs(first.plane(index, side) - second.plane(index, side)) for index in (1, 2))
    return all(gap.max() < MAX_COLOUR for gap in gaps)


def _in_detail(first: Pixels, second: Pixels) -> bool:
    """The 4 x 4 blocks show the same pattern, and none differs by much against its contrast."""
    side, limit = min(*first.size, *second.size), MAX_DETAIL
    one, other = (pixels.details(max(side // 2, min(side, 32))) for pixels in (first, second))
    weaker, stronger = sorted(np.linalg.norm(_centred(blocks)) for blocks in (one, other))
    if first.size != second.size or weaker < 0.95 * stronger:  # perhaps shrunk and enlarged again
        # Resizing filters blur and alias, each in its own way, so they get a coarser look.
        one, other = (pixels.details(max(side // 4, 12)) for pixels in (first, second))
        limit = MAX_RESIZED_DETAIL
    error = np.sqrt(np.square(one - other).mean(1)) - 5 - (first.step + second.step) / 8
    is_close = np.all(error < limit * np.maximum(one.std(1), other.std(1)))
    # Any two dark or even images differ by little, so that alone proves nothing.
    one, other = _centred(one), _centred(other)
    norms = np.linalg.norm(one), np.linalg.norm(other)
    return bool(
        is_close and min(norms) >= 1 and np.vdot(one, other) >= MIN_CORRELATION * np.prod(norms)
    )


def _centred(blocks: np.ndarray) -> np.ndarray:
    return blocks - blocks.mean(1, keepdims=True)


def _blocks(plane: np.ndarray, side: int) -> np.ndarray:
    count = len(plane) // side
    return plane.reshape(count, side, count, side).swapaxes(1, 2).reshape(count**2, side**2)


def _squashed(data: bytes, side: int, mode: str) -> tuple[Image.Image, tuple[int, int]]:
    """The upright picture as a square, and its own sides, the shorter first.

    Its colour profile is ignored, since most programs that resize an image drop that.
    """

    def squash(image: Image.Image, box: Any = None) -> Image.Image:
        return image.convert(mode).resize((side, side), Image.Resampling.BILINEAR, box)

    with suppress(Exception), open_image(data) as file:
        size = min(file.size), max(file.size)
        is_plain = size[1] <= MAX_ASPECT_RATIO * size[0] and file.mode in ("L", "RGB", "CMYK")
        # A JPEG decodes quicker at a fraction of its size, and a HEIC may hold a thumbnail.
        if is_plain and (drafted := file.draft(mode, (max(2 * side, 56),) * 2)):
            return ImageOps.exif_transpose(squash(file, drafted[1])), size  # less the padding
    return decode(data, AsStored(lambda image: (squash(image), (min(image.size), max(image.size)))))
