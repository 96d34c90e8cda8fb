"""Images without labels: embedding them, and applying a saved classifier."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_clip.classifier import Classifier
from lightning_clip.config.load import merge
from lightning_clip.config.method_settings import method_name
from lightning_clip.config.run import Config
from lightning_clip.config.section import absolute
from lightning_clip.data.dataset import Dataset
from lightning_clip.data.shards.pack import with_addresses
from lightning_clip.data.unlabelled import load_unlabelled
from lightning_clip.devices import hardware
from lightning_clip.devices.trainers import single_device_trainer
from lightning_clip.digests import source_lock
from lightning_clip.encoded import Encoded
from lightning_clip.encoding import encode_dataset
from lightning_clip.errors import UserError
from lightning_clip.methods.base import UNKNOWN
from lightning_clip.models.backbones.base import load_backbone
from lightning_clip.models.classifier import score

SPLIT = "test"


def classify_images(
    classifier: Classifier, images: Sequence[str], options: Config
) -> pd.DataFrame | None:
    """One row per image. Ranks other than 0 get None.

    Whatever was set in `options` holds over the classifier's own config.
    """
    method = classifier.method
    if "test attribute" in method.uses:
        raise UserError(
            f"{method_name(method)} needs the true attribute of each image, which new ones lack. "
            "Use a classifier that does not, such as tie_star or balanced."
        )
    saved = classifier.config.model_dump(include={"task", "model", "blip"})
    fitted_in = classifier.config.trainer.precision
    is_native = hardware.precision(options.trainer) != "32-true"  # else far slower than float32
    saved["trainer"] = {"precision": fitted_in if is_native else "32-true"}
    config = Config(**merge(saved, options.model_dump(exclude_unset=True)))
    data = encode_images(config, images, classifier)
    if data is None:
        return None
    scores = score(method, data.batches(method, SPLIT), single_device_trainer(config.trainer))
    return pd.concat([data.table["key"], as_table(scores, classifier.classes)], axis=1)


def encode_images(
    config: Config, images: Sequence[str], classifier: Classifier | None = None
) -> Encoded | None:
    """With a classifier: all that it needs, from the weights that it was fitted on."""
    source = absolute(images[0]) if images else None
    with source_lock(source, config.cache_dir):
        table = load_unlabelled(list(images), config.cache_dir)
        table = with_addresses(table, source, config.cache_dir)
    table = table.assign(label=UNKNOWN, attribute=UNKNOWN, split=SPLIT, unit=table.index)
    fitted_on = classifier.backbone if classifier else None
    backbone = load_backbone(config.model, config.cache_dir, fitted_on)
    if classifier:
        classifier.check_backbone(backbone.identity)
    captioned = [SPLIT] if classifier and "test captions" in classifier.method.uses else []
    return encode_dataset(
        config, Dataset(table, config.task, np.zeros((0, 1))), backbone, captioned
    )


def as_table(scores: Tensor, classes: list[str]) -> pd.DataFrame:
    """`prediction`, and `score:CLASS` for each class."""
    columns = [f"score:{name}" for name in classes]
    table = pd.DataFrame(scores.numpy(), columns=columns, copy=False)
    table.insert(0, "prediction", pd.array(classes, dtype="str")[scores.argmax(1).numpy()])
    return table
