"""From predictions to figures: group accuracy, intervals and the content of metrics.json."""

from lightning_clip.metrics.accuracy import GroupAccuracy

__all__ = ["GroupAccuracy"]
