"""Each method's name and settings, apart from its maths so that checking them needs no torch."""

from dataclasses import dataclass

from lightning_clip.config.blip import BlipClipSettings


@dataclass
class NoSettings:
    pass


CATALOG: dict[str, tuple[str, type]] = {
    "zero_shot": ("zero_shot.ZeroShot", NoSettings),
    "blip_clip_image": ("blip_clip.BlipClipImage", BlipClipSettings),
    "blip_clip_caption": ("blip_clip.BlipClipCaption", BlipClipSettings),
}
"""A method's name, its class under `lightning_clip.methods`, and the settings it inherits."""
