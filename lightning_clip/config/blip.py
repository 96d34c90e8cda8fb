"""Options of BLIP captioning and of the BLIP-CLIP vote."""

from dataclasses import dataclass

from pydantic import PositiveInt

from lightning_clip.config.section import Section, Split


class BlipConfig(Section):
    model: str = "Salesforce/blip-image-captioning-large"
    """A Hugging Face model id, or a folder."""


@dataclass
class BlipClipSettings:
    k: PositiveInt = 11
    pool: tuple[Split, ...] = ("train",)
