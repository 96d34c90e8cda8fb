"""Options of the report and of Weights & Biases."""

from pydantic import Field

from lightning_clip.config.section import Section


class ReportConfig(Section):
    audit: list[str] = Field(default_factory=list)
    """Further metadata columns by which to break accuracy down, alone and crossed."""


class WandbConfig(Section):
    pass
