"""The version of every format that we write. docs/storage.md describes the formats."""

from pathlib import Path
from typing import Literal, get_args

# What users keep. Whoever raises one of these must go on reading the earlier versions.
CONFIG_VERSION = 1
PACK_VERSION = 1  # the shards of `pack`
CLASSIFIER_VERSION = 2  # classifier.json
METHOD_STATE_VERSION = 3  # the fitted method within it
METRICS_VERSION = 1  # metrics.json
PREDICTIONS_VERSION = 1  # predictions.parquet
CLASSIFIED_VERSION = 1  # the table of `classify`
EXPORT_VERSION = 1  # the description beside an ONNX model
REPORTS_VERSION = 1  # the studies' files, the tables of `collect`, and a run's CSV lists
RECORD_VERSION = 1  # an output folder's list of what we wrote there

# Parts of cache keys. Raise one when the same input would give another value than before.
DECODING_VERSION = 3  # an image's pixels
EARLIER_DECODING = 2  # that of the classifiers which name none
INT8_VERSION = 2  # how weights and activations are rounded
CAPTIONS_VERSION = 2
HEADERS_VERSION = 1  # what is read from a DICOM header
COPIES_VERSION = 2  # which images count as copies of one picture

# The parts of the cache. Raise a part's version when its files change; runs then build it anew.
CachePart = Literal[
    "embeddings",
    "texts",
    "captions",
    "copies",
    "shards",
    "indexes",
    "digests",
    "datasets",
    "remote",
    "unpacked",
    "tables",
]
PARTS: tuple[CachePart, ...] = get_args(CachePart)
VERSIONS: dict[CachePart, int] = dict.fromkeys(PARTS, 1) | dict.fromkeys(
    ("digests", "indexes", "remote", "shards"), 2
)
PREFIX = "lightning_clip.v"  # tells our folders from a user's, should cache_dir hold both


def part_folder(cache_dir: Path, part: CachePart) -> Path:
    return cache_dir / part / f"{PREFIX}{VERSIONS[part]}"
