"""Images without labels: embedding them, and applying a saved classifier."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lightning_clip.config.run import Config
from lightning_clip.config.section import absolute
from lightning_clip.data.dataset import Dataset
from lightning_clip.data.shards.in_place import addressed_in_place
from lightning_clip.data.sources.unlabelled import list_unlabelled
from lightning_clip.embedding import captions, hardware
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.embedding.images import encode_dataset
from lightning_clip.methods.base import UNKNOWN, Queries
from lightning_clip.models.backbone import load_backbone
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.decisions import as_asked, statements
from lightning_clip.serving.drift import decide_with_drift, drift_lines
from lightning_clip.serving.embedded import classify_vectors, vectors_among
from lightning_clip.utils.digests import digest, source_lock
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.files import check_writable, would_be_lost
from lightning_clip.utils.save import save_parquet
from lightning_clip.utils.versions import CLASSIFIED_VERSION

SPLIT = "test"


def classify_images(
    classifier: Classifier, images: Sequence[str], options: Config
) -> pd.DataFrame | None:
    """One row per image. Ranks other than 0 get None."""
    classifier.check_images_suffice()
    classifier = as_asked(classifier, options.decisions)
    if path := vectors_among(images):
        return classify_vectors(classifier, path, options.data.skip_unreadable)
    config = classifier.config_with(options)
    data = encode_images(config, images, classifier)
    if data is None:
        return None
    device = hardware.launched_device(config.trainer, local_rank=0)
    batches = (_moved(batch, device) for batch in data.batches(classifier.method, SPLIT))
    table = decide_with_drift(classifier.to(device), batches)
    table.insert(0, "key", data.table["key"])
    return table


def _moved(batch: Queries, device: torch.device) -> Queries:
    return Queries(**{name: v.to(device) for name, v in vars(batch).items() if v is not None})


def encode_images(
    config: Config, images: Sequence[str], classifier: Classifier | None = None
) -> Encoded | None:
    """With a classifier: all that it needs, from the weights that it was fitted on."""
    source = absolute(images[0]) if images else None
    with source_lock(source, config.cache_dir):
        table = addressed_in_place(
            list_unlabelled(list(images), config.cache_dir, config.data), config.cache_dir
        )
    table = table.assign(label=UNKNOWN, attribute=UNKNOWN, split=SPLIT, unit=table.index)
    fitted_on = classifier.backbone if classifier else None
    backbone = load_backbone(config.model, config.cache_dir, fitted_on)
    if classifier:
        classifier.check_backbone(backbone.identity)
    captioned = [SPLIT] if classifier and "test captions" in classifier.method.uses else []
    if captioned:
        captions.check(config, backbone)
    return encode_dataset(
        config, Dataset(table, config.task, np.zeros((0, 1))), backbone, captioned
    )


def run(config: Config, classifier: Path, images: list[str], output: Path) -> None:
    if output.suffix.lower() != ".parquet" or output.is_dir():
        raise UserError(
            f"{output}: the output is a Parquet file. Give a new name that ends in .parquet."
        )
    check_writable(output.parent, "--output")
    _check_replaceable(output)
    loaded = as_asked(Classifier.load(classifier), config.decisions)
    table = classify_images(loaded, images, config)
    if table is None:
        return
    table.attrs |= {"format_version": CLASSIFIED_VERSION, "checksum": _checksum(table)}
    _check_replaceable(output)  # again: the work may have taken hours
    save_parquet(output, table, CLASSIFIED_VERSION)
    for name, count in table["prediction"].value_counts().items():
        print(f"{count:>9,}  {name}")
    if "abstained" in table:
        print(f"{table['abstained'].sum():>9,}  without an answer, since the classifier abstains")
    print(*statements(loaded), *drift_lines(table.attrs["drift"]), sep="\n")
    print(f"Predictions: {output}")


def _check_replaceable(output: Path) -> None:
    if output.is_symlink() or (output.exists() and not _is_as_written(output)):
        raise would_be_lost(output, "--output")


def _is_as_written(path: Path) -> bool:
    """pandas carries `attrs` over to an edited table, so they alone prove nothing."""
    with suppress(ValueError, LookupError, TypeError, OSError, pa.ArrowException):
        if pq.read_schema(path).names[:2] != ["key", "prediction"]:  # it may be too large to read
            return False
        table = pd.read_parquet(path)
        if "checksum" in table.attrs:
            return table.attrs["checksum"] == _checksum(table)
        # 0.1.0 and 0.2.0 wrote none. Their predictions are those of the scores.
        scores = table.set_index(["key", "prediction"])
        return (
            table.attrs == {"format_version": CLASSIFIED_VERSION}
            and table.index.equals(pd.RangeIndex(len(table)))
            and all(name.startswith("score:") for name in scores)
            and scores.idxmax(axis=1).tolist() == ("score:" + table["prediction"]).tolist()
        )
    return False


def _checksum(table: pd.DataFrame) -> str:
    rows = pd.util.hash_pandas_object(table).to_numpy()
    return digest(repr(list(table)).encode() + rows.tobytes())
