"""Measure, explain and fix CLIP's zero-shot failures on rare groups, without fine-tuning."""

from typing import Any

from lightning_clip.utils.errors import UserError

__version__ = "0.5.0"

# Imported on first use, so that the command line answers before torch loads.
_HOMES = {
    "BlipCaptioner": "models.blip",
    "Classifier": "serving.classifier",
    "ClassifierModule": "serving.module",
    "ClipEncoder": "models.clip",
    "GroupAccuracy": "metrics.accuracy",
    "Method": "methods.base",
    "Pool": "methods.base",
    "Predictor": "serving.predictor",
    "Prompts": "methods.base",
    "Queries": "methods.base",
    "ShardDataModule": "data.datamodule",
    "classify": "api",
    "classify_embeddings": "api",
    "embed": "api",
    "export": "api",
    "fit": "api",
    "predict": "api",
}
__all__ = ["UserError", *_HOMES]


def __getattr__(name: str) -> Any:
    from lightning_clip.utils.importing import import_large

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_large(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
