"""A fitted method with all that it takes to use it again: the task and the backbone's identity."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch.nn.functional import normalize

from lightning_clip.config.load import merge
from lightning_clip.config.run import Config
from lightning_clip.embedding import hardware
from lightning_clip.embedding.encoded import Run
from lightning_clip.embedding.given import GIVEN
from lightning_clip.methods.base import Method, Queries
from lightning_clip.methods.parts.rows import generator
from lightning_clip.methods.registry import is_built_in, method_name
from lightning_clip.methods.running import MethodError, blamed, score_method
from lightning_clip.methods.storage import put_together, take_apart
from lightning_clip.models.backbone import as_fitted_on
from lightning_clip.serving.parts import Part, pack_parts, unpack_parts
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import digest, digest_content
from lightning_clip.utils.errors import UserError, some
from lightning_clip.utils.files import check_writable, replacing, would_be_lost
from lightning_clip.utils.guest import as_guest
from lightning_clip.utils.versions import CLASSIFIER_VERSION

DESCRIPTION, TENSORS = "classifier.json", "tensors.safetensors"
AS_SAVED = "lightning_clip.description"  # the tensors' own copy, against which edits show
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, SafetensorError)
PROBE_ROWS = 16

Description = dict[str, Any]
P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Classifier:
    method: Method
    config: Config  # only task, model, blip, seed and trainer.precision matter
    backbone: dict[str, object]  # its `identity`: the weights' hash, architecture and preprocessing
    width: int  # of an embedding
    parts: tuple[Part, ...] = ()  # fitted beside the method; at most one of each kind

    @property
    def classes(self) -> list[str]:
        return self.config.task.classes

    @classmethod
    def of(cls, run: Run, name: str) -> Self:
        config = run.config.model_copy(update={"task": run.data.task})  # no audited columns
        if run.data.captions is not None:  # new images have no labels by which `auto` could choose
            blip = config.blip.model_copy(update={"preambles": run.data.captions.preambles})
            config = config.model_copy(update={"blip": blip})
        return cls(
            run.methods[name], config, as_fitted_on(run.data.backbone), run.data.embeddings.shape[1]
        )

    def part(self, kind: type[P]) -> P | None:
        return next((part for part in self.parts if isinstance(part, kind)), None)

    def with_parts(self, *parts: Part | None) -> Self:
        """Each takes the place of any other of its kind."""
        by_kind = {type(part): part for part in (*self.parts, *parts) if part is not None}
        return replace(self, parts=tuple(by_kind.values()))

    def to(self, device: torch.device) -> Self:
        parts = tuple(part.to(device) for part in self.parts)
        with blamed(self.method, f"moving to {device}"):
            return replace(self, method=self.method.to(device), parts=parts)

    def config_with(self, options: Config) -> Config:
        """For new images. Whatever was set in `options` holds over what it was fitted with."""
        saved = self.config.model_dump(include={"task", "model", "blip"})
        fitted = self.config.trainer.precision
        is_native = fitted != "auto" and hardware.is_native(fitted, options.trainer)
        saved["trainer"] = {"precision": fitted if is_native else "32-true"}
        return Config(**merge(saved, options.model_dump(exclude_unset=True)))

    def check_images_suffice(self) -> None:
        if "test attribute" in self.method.uses:
            raise UserError(
                f"{method_name(self.method)} needs the true attribute of each image, which new "
                "ones lack. Use a classifier that does not, such as tie_star or balanced."
            )

    def check_embeddings_suffice(self) -> None:
        self.check_images_suffice()
        if "test captions" in self.method.uses:
            raise UserError(
                f"{method_name(self.method)} needs a caption of each new image, which only "
                "classify writes. Use that, or a classifier such as blip_clip_image or balanced."
            )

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
        if self.backbone.get(GIVEN):
            log.warning(
                "The classifier was fitted on data.embeddings. It suits images only if "
                f"{self.config.model.name} made those, with its usual preprocessing."
            )

    def check_saving(self) -> None:
        """A plug-in can be saved if a copy made from what is saved gives the same scores."""
        if is_built_in(self.method):
            return
        with blamed(self.method, "saving"):
            description, tensors = take_apart(self.method)
            text, data = json.dumps(description), safetensors.torch.save(tensors)
            restored = put_together(json.loads(text), safetensors.torch.load(data))
        wanted = self._probe_scores(self.method)
        try:
            if torch.allclose(self._probe_scores(restored), wanted, atol=1e-5):
                return
            fault = "gives other scores"
        except UserError as error:
            fault = str(error).removeprefix(f"{method_name(restored)} ").rstrip(".")
        private = [name for name in vars(self.method) if name.startswith("_")]
        unsaved = [*description.get("left_out", []), *(f"{n} (it starts with _)" for n in private)]
        lacking = f", which lacks {some(unsaved)}," if unsaved else ""
        raise MethodError(
            f"{method_name(restored)} cannot be saved: its saved copy{lacking} {fault}. "
            "Keep what score needs as tensors, arrays, networks or plain values."
        )

    @as_guest()
    def save(self, folder: str | Path) -> None:
        """Of the files in `folder`, it replaces only those of a classifier, and if unedited."""
        _check_replaceable(Path(folder))
        self.check_saving()
        method, tensors = take_apart(self.method)
        parts, of_parts = pack_parts(self.parts)
        kept: Any = {"task": True, "model": True, "trainer": {"precision"}}
        if "test captions" in self.method.uses:
            kept["blip"] = True
        if not is_built_in(self.method):  # its `score` may draw numbers
            kept["seed"] = True
        description = {
            "version": CLASSIFIER_VERSION,
            "method": method,
            "config": self.config.model_dump(mode="json", include=kept),
            "backbone": self.backbone,
            "width": self.width,
            "parts": parts,
        }
        data = safetensors.torch.save(tensors | of_parts, {AS_SAVED: json.dumps(description)})
        description["tensors"] = digest(data)
        with (
            replacing(Path(folder, DESCRIPTION)) as description_file,
            replacing(Path(folder, TENSORS)) as tensors_file,
        ):
            description_file.write_text(json.dumps(description, indent=1), "utf-8")
            tensors_file.write_bytes(data)

    @classmethod
    @as_guest()
    def load(cls, folder: str | Path) -> Self:
        if not Path(folder, DESCRIPTION).is_file():
            raise UserError(f"{folder} has no {DESCRIPTION}. Pass OUTPUT_DIR/classifiers/METHOD.")
        try:
            saved = json.loads(Path(folder, DESCRIPTION).read_bytes())
            if saved["version"] not in range(1, CLASSIFIER_VERSION + 1):
                raise UserError(f"{folder} has format {saved['version']}. Upgrade lightning_clip.")
            data = Path(folder, TENSORS).read_bytes()
            if digest(data) != saved["tensors"]:
                raise ValueError(f"{TENSORS} is not the file that was saved")
            if original := _as_saved(Path(folder)):
                _check_edits(saved, original, Path(folder))
            tensors = safetensors.torch.load(data)
            method, config = put_together(saved["method"], tensors), Config(**saved["config"])
            parts = unpack_parts(saved.get("parts", {}), tensors)  # version 1 has none
            loaded = cls(method, config, saved["backbone"], saved["width"], parts)
            if not original:
                loaded._check_class_count(Path(folder))
            return loaded
        except UserError:
            raise
        except MALFORMED as error:
            raise UserError(
                f"{folder}: the classifier is damaged ({_cause(error)}). "
                f"Undo any edit to {DESCRIPTION}, or copy it again."
            ) from error

    def _probe(self) -> Queries:
        """Made-up queries, with all that the method uses."""
        rows = normalize(torch.randn(PROBE_ROWS, self.width, generator=generator(0)), dim=1)
        captions = rows[:, None].repeat(1, len(self.config.blip.preambles), 1)
        uses = self.method.uses
        return Queries(
            rows,
            attributes=torch.zeros(PROBE_ROWS).long() if "test attribute" in uses else None,
            captions=captions if "test captions" in uses else None,
        )

    def _probe_scores(self, method: Method) -> torch.Tensor:
        return score_method(method, self._probe(), len(self.classes), self.config.seed).double()

    def _check_class_count(self, folder: Path) -> None:
        """The tensors of 0.1.0 and 0.2.0 hold no description, so scores tell their classes."""
        if (fitted := self.method.score(self._probe()).shape[1]) != len(self.classes):
            raise _edited(folder, f"lists {len(self.classes)} classes, and {fitted} were fitted")


def _as_saved(folder: Path) -> Description | None:
    with safe_open(folder / TENSORS, "pt") as tensors:
        return json.loads((tensors.metadata() or {}).get(AS_SAVED, "null"))


def _check_edits(saved: Description, original: Description, folder: Path) -> None:
    """Names may change, and where the models lie. All else is built into the tensors."""
    task, fitted = saved["config"]["task"], original["config"]["task"]
    for role in ("classes", "attributes"):
        names, before = task[role], fitted[role]
        if len(names) != len(before):
            raise _edited(folder, f"lists {len(names)} {role}, and {len(before)} were fitted")
        places = {name: place for place, name in enumerate(before)}
        if moved := [name for place, name in enumerate(names) if places.get(name, place) != place]:
            raise _edited(folder, f"has {moved[0]!r} in another place among the {role}")

    def fixed(description: Description) -> Description:
        config = description["config"]
        is_renamed = any(task[role] != fitted[role] for role in ("classes", "attributes"))
        return {name: description[name] for name in ("method", "backbone", "width")} | {
            "task": None if is_renamed else config["task"],  # names also occur in its prompts
            "blip": config.get("blip", {}) | {"model": None},
            "parts": description.get("parts", {}),
        }

    if changed := [name for name, value in fixed(saved).items() if value != fixed(original)[name]]:
        raise _edited(folder, f"differs in its {changed[0]} from what was fitted")


def _edited(folder: Path, fault: str) -> UserError:
    return UserError(
        f"{folder / DESCRIPTION} {fault}. Undo the edit: classes may be renamed, and any other "
        "change needs a new fit."
    )


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]


def _check_replaceable(folder: Path) -> None:
    check_writable(folder, "folder")
    for path in (folder / DESCRIPTION, folder / TENSORS):
        if path.is_symlink() or (path.exists() and not _is_as_saved(folder)):
            raise would_be_lost(path, "folder")


def _is_as_saved(folder: Path) -> bool:
    with suppress(OSError, *MALFORMED):
        saved = json.loads((folder / DESCRIPTION).read_bytes())
        if saved.pop("tensors") != digest_content(folder / TENSORS):
            return False
        if original := _as_saved(folder):
            return saved == original
        # In a classifier of 0.1.0 or 0.2.0, an edit shows only in the files' times.
        return (folder / DESCRIPTION).stat().st_mtime < (folder / TENSORS).stat().st_mtime + 2
    return False
