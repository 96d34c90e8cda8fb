"""The whole config of a run: its data, models, devices and outputs."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_cache_path
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lightning_clip.config.decisions import DecisionsConfig
from lightning_clip.config.gate import GateConfig
from lightning_clip.config.section import LocalPath, Location, ModelName, Section, Split
from lightning_clip.config.studies import CoverageConfig, DiagnoseConfig, SweepConfig
from lightning_clip.config.task import Task
from lightning_clip.utils.versions import CONFIG_VERSION

ROLES = ("label", "attribute", "split")
SPEED_OPTIONS = ("batch_size", "num_workers")  # of `data`; they change no result
NO_IMAGES = "No images were given. Set data.root to a folder or to shards."
Precision = Literal["32-true", "bf16-true", "16-true", "int8"]
Preambles = Annotated[
    list[Annotated[str, StringConstraints(strip_whitespace=True)]], Field(min_length=1)
]


class DataConfig(Section):
    root: Location | None = None
    """Your images: a folder, a table that lists them, an archive, Parquet files, or shards."""
    dataset: str | None = None
    """A known dataset, such as demo, waterbirds or celeba. Without root, these are fetched."""
    url: Location | None = None
    """A mirror of the known dataset's .tar.gz archive, to download in place of the official one."""
    metadata: Location | None = None
    """The table of labels: CSV, Excel, JSON Lines or Parquet. By default, metadata.csv in root."""
    embeddings: LocalPath | None = None
    """A .npy file with the model's embedding of each row of the table. No image is then needed."""
    row_column: str | None = None
    """The column with each image's row of embeddings, from 0, if the table has another order."""
    file_column: str = "file"
    """The column with each image's path from root, or its key in the shards."""
    label_column: str = "label"
    """The column with the class, as a name or an index."""
    more_labels: list[LocalPath] = Field(default_factory=list)
    """Tables of key and label, or folders of them, that add class labels or correct them."""
    attribute_column: str | list[str] = "attribute"
    """The column with the spurious attribute, or a list of columns to combine. See task.bins."""
    split_column: str = "split"
    """The column that says train, val or test."""
    prediction_columns: list[str] = Field(default_factory=list)
    """Columns with another model's predicted classes. Each is scored as a method of that name."""
    split_fractions: tuple[NonNegativeFloat, NonNegativeFloat, PositiveFloat] = (0.5, 0.2, 0.3)
    """Shares of train, val and test in the split that is drawn when the data gives none."""
    unit: str | None = None
    """A column (patient, product) whose rows stay together. By default, DICOM's patient id."""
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

    @field_validator("attribute_column")
    @classmethod
    def _check_columns(cls, names: str | list[str]) -> str | list[str]:
        if isinstance(names, str):
            return names
        if not names or len({name.casefold() for name in names}) < len(names):
            raise ValueError(f"got {names}; name at least one column, and each only once")
        return names if len(names) > 1 else names[0]

    @property
    def source(self) -> str | None:
        """What names the data."""
        return self.root or self.dataset or self.metadata

    @property
    def columns(self) -> dict[str, str]:
        """The column for each of `ROLES` that has a single one."""
        named = {role: getattr(self, f"{role}_column") for role in ROLES}
        return {role: name for role, name in named.items() if isinstance(name, str)}

    @property
    def attribute_parts(self) -> dict[str, str]:
        """The attribute's columns, if it has several, by their names in a reader's listing."""
        names = [] if isinstance(self.attribute_column, str) else self.attribute_column
        return {f"_attribute {at}": name for at, name in enumerate(names)}


class ModelConfig(Section):
    name: ModelName = "ViT-B-32"
    """An open_clip model, hf-hub:ID, local-dir:FOLDER, or transformers:ID for ALIGN and AltCLIP."""
    pretrained: ModelName = "openai"
    """For an open_clip model's name: a tag, a checkpoint file, or random."""
    trained_like: str | None = None
    """For a checkpoint file: the tag whose activation and preprocessing it has, or scratch."""


class TrainerConfig(Section):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    """The kind of device."""
    devices: PositiveInt | list[NonNegativeInt] | Literal["auto"] = "auto"
    """Devices on each node: a count, a list of GPU indices, or auto for every GPU."""
    num_nodes: PositiveInt | None = None
    """Nodes in the job. By default, those that torchrun or SLURM started."""
    precision: Precision | Literal["auto"] = "auto"
    """Precision of the image encoders. auto is the quickest that suits model and hardware."""
    fast_path: bool = True
    """Swap quicker modules into CLIP and BLIP. false runs them as their libraries built them."""


class BlipConfig(Section):
    model: ModelName = "Salesforce/blip-image-captioning-large"
    """A Hugging Face model id, or the path of a folder."""
    preambles: Literal["auto"] | Preambles = "auto"
    """The openings that BLIP completes. auto picks one that is built from the task's words."""
    resolution: Annotated[int, Field(gt=0, le=1024)] | None = None
    """The side of the image in pixels. By default, the model's own; 224 is three times quicker."""
    max_new_tokens: PositiveInt = 20
    """The longest completion."""
    beams: Annotated[int, Field(gt=0, le=16)] = 1
    """Beams in the search; 1 is greedy."""
    precision: Literal["auto", "32-true"] = "auto"
    """auto is float32 unless trainer.precision is set; 32-true is float32 even then."""
    max_words: PositiveInt | None = 2
    """Keep this many words of a completion, without the scene. null keeps it whole."""
    auto_sample: Annotated[int, Field(ge=8)] = 64
    """Labelled images on which auto compares its candidates."""

    @model_validator(mode="before")
    @classmethod
    def _accept_singular(cls, options: Any) -> Any:
        """`preamble` wins, so that it overrides the `preambles` of a config that it extends."""
        if isinstance(options, dict) and "preamble" in options:
            options = dict(options)
            options["preambles"] = options.pop("preamble")
        return options

    @field_validator("preambles", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        if value == ["auto"]:
            return "auto"
        return [value] if isinstance(value, str) and value != "auto" else value


class ReportConfig(Section):
    audit: list[str] = Field(default_factory=list)
    """Further metadata columns for which to give gaps, and accuracy alone and crossed."""
    find_groups: bool | Literal["auto"] = "auto"
    """Look for groups that nobody labelled. auto does so if the scored images have no attribute."""
    to_label: NonNegativeInt = 40
    """How many unlabelled images to suggest for labelling, where the pool has any."""
    to_check: NonNegativeInt = 200
    """The most labels to list as probably wrong. It takes the method balanced, or auto."""
    images: bool | Literal["auto"] = "auto"
    """Put thumbnails, file names and captions into report.html. auto does so except for DICOM."""


class WandbConfig(Section):
    mode: Literal["offline", "online", "disabled"] | None = None
    """By default WANDB_MODE, or else offline."""
    images: bool = False
    """Also give W&B the thumbnails, file names and captions, unless the images are DICOM."""
    project: str | None = None
    """By default WANDB_PROJECT, or else lightning-clip."""
    entity: str | None = None
    """By default WANDB_ENTITY, or else your own."""
    name: str | None = None
    """By default WANDB_NAME, or else the name of the output folder."""
    group: str | None = None
    """By default WANDB_RUN_GROUP."""
    tags: list[str] = Field(default_factory=list)
    """By default WANDB_TAGS."""
    timeout: PositiveFloat = 60
    """Seconds to wait for the server, when online."""


def default_cache_dir() -> Path:
    return Path(os.environ.get("LIGHTNING_CLIP_CACHE") or user_cache_path("lightning_clip"))


class Config(Section):
    version: int = Field(default=CONFIG_VERSION, ge=1, le=CONFIG_VERSION)
    """The version of the config format."""
    data: DataConfig = Field(default_factory=DataConfig)
    task: Task = Field(default_factory=Task)
    model: ModelConfig = Field(default_factory=ModelConfig)
    methods: list[str] = Field(default=["zero_shot"], min_length=1)
    """Methods to score: built-in names, all, or package.module.Class for your own."""
    settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings for each method, as in --settings.dat.k 5."""
    output_dir: LocalPath = Field(default=Path("runs/run"), validate_default=True)
    """Where results go. By default runs/<the config's name> or runs/run, unless that is taken."""
    cache_dir: LocalPath = Field(default_factory=default_cache_dir, validate_default=True)
    """For downloads, shards and embeddings. By default LIGHTNING_CLIP_CACHE, or the usual place."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the automatic split, max_per_group and every method."""
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    blip: BlipConfig = Field(default_factory=BlipConfig)
    report: ReportConfig = Field(default_factory=ReportConfig)
    decisions: DecisionsConfig = Field(default_factory=DecisionsConfig)
    gate: GateConfig = Field(default_factory=GateConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)
    diagnose: DiagnoseConfig = Field(default_factory=DiagnoseConfig)
    sweep: SweepConfig = Field(default_factory=SweepConfig)
    coverage: CoverageConfig = Field(default_factory=CoverageConfig)
    _file: Path | None = None

    @field_validator("methods")
    @classmethod
    def _check_not_columns(cls, methods: list[str], info: ValidationInfo) -> list[str]:
        columns = info.data["data"].prediction_columns if "data" in info.data else []
        if both := [name for name in methods if name in columns]:
            raise ValueError(
                f"{both[0]!r} is in data.prediction_columns too. A column is scored without being "
                "listed here; if both are meant, rename the column"
            )
        return methods

    @property
    def find_groups(self) -> bool | Literal["auto"]:
        """`report.find_groups`, whose auto a limit on found groups makes true."""
        wanted = self.report.find_groups
        return True if wanted and self.gate.min_worst_found_group else wanted

    @property
    def file(self) -> Path | None:
        """The file that it was read from."""
        return self._file

    def read_from(self, file: Path) -> Self:
        """A copy whose default output_dir is named after the file, and still counts as unset."""
        options = dict(self)
        if "output_dir" not in self.model_fields_set:
            options["output_dir"] = Path("runs", file.stem).resolve()
        config = self.model_construct(self.model_fields_set, **options)
        config._file = file
        return config
