"""The whole config of a run."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from platformdirs import user_cache_path
from pydantic import Field, NonNegativeInt, PositiveInt

from lightning_clip.config.analysis import CoverageConfig, DiagnoseConfig, SweepConfig
from lightning_clip.config.blip import BlipConfig
from lightning_clip.config.data import DataConfig
from lightning_clip.config.outputs import ReportConfig, WandbConfig
from lightning_clip.config.section import LocalPath, ModelName, Section
from lightning_clip.config.task import Task

Precision = Literal["32-true", "bf16-true", "16-true"]


def default_cache_dir() -> Path:
    return Path(os.environ.get("LIGHTNING_CLIP_CACHE") or user_cache_path("lightning_clip"))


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
    """Precision of the image encoders. auto is bf16-true for ViT-B-32 and RN50, where native."""


class Config(Section):
    version: int = Field(default=1, ge=1, le=1)
    """The version of the config format."""
    data: DataConfig = Field(default_factory=DataConfig)
    task: Task = Field(default_factory=Task)
    model: ModelConfig = Field(default_factory=ModelConfig)
    methods: list[str] = Field(default=["zero_shot"], min_length=1)
    """Methods to score: built-in names, or package.module.Class for your own."""
    settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings for each method, as in --settings.dat.k 5."""
    output_dir: LocalPath = Field(default=Path("runs/run"), validate_default=True)
    """Where results go. By default runs/<the config's name> or runs/run, unless that is taken."""
    cache_dir: LocalPath = Field(default_factory=default_cache_dir, validate_default=True)
    """For downloads, shards and embeddings. By default LIGHTNING_CLIP_CACHE, or the usual place."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the automatic split, max_per_group and the methods that draw samples."""
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    blip: BlipConfig = Field(default_factory=BlipConfig)
    report: ReportConfig = Field(default_factory=ReportConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)
    diagnose: DiagnoseConfig = Field(default_factory=DiagnoseConfig)
    sweep: SweepConfig = Field(default_factory=SweepConfig)
    coverage: CoverageConfig = Field(default_factory=CoverageConfig)
    _file: Path | None = None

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
