"""A fitted method with all that it takes to use it again: the task and the backbone's identity."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from safetensors import SafetensorError

from lightning_clip.config.load import merge
from lightning_clip.config.run import Config
from lightning_clip.digests import digest
from lightning_clip.encoded import Run
from lightning_clip.errors import UserError
from lightning_clip.files import replacing
from lightning_clip.methods.base import Method
from lightning_clip.methods.parts.storage import put_together, take_apart

VERSION = 1
DESCRIPTION, TENSORS = "classifier.json", "tensors.safetensors"


@dataclass(frozen=True)
class Classifier:
    method: Method
    config: Config  # only task, model, blip and trainer.precision matter
    backbone: dict[str, object]  # its `identity`: the weights' hash, architecture and preprocessing
    width: int  # of an embedding

    @property
    def classes(self) -> list[str]:
        return self.config.task.classes

    @classmethod
    def of(cls, run: Run, name: str) -> Self:
        config = run.config
        if run.data.captions is not None:  # new images have no labels by which `auto` could choose
            blip = config.blip.model_copy(update={"preambles": run.data.captions.preambles})
            config = config.model_copy(update={"blip": blip})
        return cls(run.methods[name], config, run.data.backbone, run.data.embeddings.shape[1])

    def check_backbone(self, identity: dict[str, object]) -> None:
        """Refuse other embeddings. A setting that only one side knows is from another release."""
        for part in sorted(self.backbone.keys() & identity.keys()):
            fitted, given = {part: self.backbone[part]}, {part: identity[part]}
            if merge(fitted, given) != merge(given, fitted):
                raise UserError(
                    f"The model differs in its {part} from the one that the classifier was fitted "
                    f"on, {self.config.model.name}. Point --model.name and --model.pretrained at "
                    "that one."
                )

    def save(self, folder: str | Path) -> None:
        method, tensors = take_apart(self.method)
        data = safetensors.torch.save(tensors)
        kept: Any = {"task": True, "model": True, "trainer": {"precision"}}
        if "test captions" in self.method.uses:
            kept["blip"] = True
        description = {
            "version": VERSION,
            "method": method,
            "config": self.config.model_dump(mode="json", include=kept),
            "backbone": self.backbone,
            "width": self.width,
            "tensors": digest(data),
        }
        with (
            replacing(Path(folder, DESCRIPTION)) as description_file,
            replacing(Path(folder, TENSORS)) as tensors_file,
        ):
            description_file.write_text(json.dumps(description, indent=1), "utf-8")
            tensors_file.write_bytes(data)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        if not Path(folder, DESCRIPTION).is_file():
            raise UserError(f"{folder} has no {DESCRIPTION}. Pass OUTPUT_DIR/classifiers/METHOD.")
        try:
            saved = json.loads(Path(folder, DESCRIPTION).read_bytes())
            if saved["version"] != VERSION:
                raise UserError(f"{folder} has format {saved['version']}. Upgrade lightning_clip.")
            data = Path(folder, TENSORS).read_bytes()
            if digest(data) != saved["tensors"]:
                raise ValueError(f"{TENSORS} is not the file that was saved")
            method = put_together(saved["method"], safetensors.torch.load(data))
            return cls(method, Config(**saved["config"]), saved["backbone"], saved["width"])
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, SafetensorError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"{folder}: the classifier is damaged ({cause}). Copy it again."
            ) from error
