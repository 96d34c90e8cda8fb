"""Options of the report and of Weights & Biases."""

from typing import Literal

from pydantic import Field, PositiveFloat

from lightning_clip.config.section import Section


class ReportConfig(Section):
    audit: list[str] = Field(default_factory=list)
    """Further metadata columns by which to break accuracy down, alone and crossed."""
    images: bool = True
    """Put thumbnails, with their file names and captions, into report.html."""


class WandbConfig(Section):
    mode: Literal["offline", "online", "disabled"] | None = None
    """By default WANDB_MODE, or else offline."""
    images: bool = False
    """Also give W&B the thumbnails, file names and captions."""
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
