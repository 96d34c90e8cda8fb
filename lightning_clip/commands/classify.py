"""Apply a saved classifier to new images."""

from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_clip.classifier import Classifier
from lightning_clip.config.run import Config
from lightning_clip.digests import digest
from lightning_clip.errors import UserError
from lightning_clip.files import check_writable, replacing, would_be_lost
from lightning_clip.inference import classify_images

FORMAT_VERSION = 1


def run(config: Config, classifier: Path, images: list[str], output: Path) -> None:
    if output.suffix.lower() != ".parquet" or output.is_dir():
        raise UserError(
            f"{output}: the output is a Parquet file. Give a new name that ends in .parquet."
        )
    check_writable(output.parent, "--output")
    _check_replaceable(output)
    table = classify_images(Classifier.load(classifier), images, config)
    if table is None:
        return
    table.attrs = {"format_version": FORMAT_VERSION, "checksum": _checksum(table)}
    with replacing(output) as temporary:
        table.to_parquet(temporary, index=False)
        _check_replaceable(output)  # again: the work may have taken hours
    for name, count in table["prediction"].value_counts().items():
        print(f"{count:>9,}  {name}")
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
            table.attrs == {"format_version": FORMAT_VERSION}
            and table.index.equals(pd.RangeIndex(len(table)))
            and all(name.startswith("score:") for name in scores)
            and scores.idxmax(axis=1).tolist() == ("score:" + table["prediction"]).tolist()
        )
    return False


def _checksum(table: pd.DataFrame) -> str:
    rows = pd.util.hash_pandas_object(table).to_numpy()
    return digest(repr(list(table)).encode() + rows.tobytes())
