"""Apply a saved classifier to new images."""

from pathlib import Path

from lightning_clip.classifier import Classifier
from lightning_clip.config.run import Config
from lightning_clip.errors import UserError
from lightning_clip.files import check_writable, replacing
from lightning_clip.inference import classify_images

FORMAT_VERSION = 1


def run(config: Config, classifier: Path, images: list[str], output: Path) -> None:
    if output.suffix.lower() != ".parquet" or output.is_dir():
        raise UserError(
            f"{output}: the output is a Parquet file. Give a new name that ends in .parquet."
        )
    check_writable(output.parent, "--output")
    table = classify_images(Classifier.load(classifier), images, config)
    if table is None:
        return
    table.attrs["format_version"] = FORMAT_VERSION
    with replacing(output) as temporary:
        table.to_parquet(temporary, index=False)
    for name, count in table["prediction"].value_counts().items():
        print(f"{count:>9,}  {name}")
    print(f"Predictions: {output}")
