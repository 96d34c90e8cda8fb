"""Where the images are and what their metadata means."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lightning_clip.config.section import Location, Section, Split

DatasetName = Literal["demo", "waterbirds", "celeba", "cats", "covid", "fmow"]
NO_IMAGES = "No images were given. Set data.root to a folder or to shards."


class DataConfig(Section):
    root: Location | None = None
    """A folder with a metadata table, <split>/<class>/ folders, an official dataset, or shards."""
    dataset: DatasetName | None = None
    """demo, waterbirds, celeba, cats, covid or fmow. Without root, the first three are fetched."""
    url: Location | None = None
    """A mirror of the known dataset's .tar.gz archive, to download in place of the official one."""
    metadata: Location | None = None
    """The CSV or Parquet table of labels. By default, metadata.csv in root."""
    file_column: str = "file"
    """The column with each image's path from root, or its key in the shards."""
    label_column: str = "label"
    """The column with the class, as a name or an index."""
    attribute_column: str = "attribute"
    """The column with the spurious attribute, as a name or an index."""
    split_column: str = "split"
    """The column that says train, val or test."""
    split_fractions: tuple[NonNegativeFloat, NonNegativeFloat, PositiveFloat] = (0.5, 0.2, 0.3)
    """Shares of train, val and test in the split that is drawn when the data gives none."""
    unit: str | None = None
    """A column (patient, product) whose rows stay together in splits, folds and intervals."""
    evaluate: Split = "test"
    """The split to score."""
    max_per_group: PositiveInt | None = None
    """Use a seeded sample of this many images from each group of each split."""
    skip_unreadable: bool = False
    """Score the other images when some cannot be read."""
    batch_size: PositiveInt | None = None
    """Images per batch. By default, chosen for the device."""
    num_workers: NonNegativeInt | None = None
    """Decoding processes per device. By default, chosen for the machine and the job."""

    @property
    def source(self) -> str | None:
        """What names the data."""
        return self.root or self.dataset or self.metadata
