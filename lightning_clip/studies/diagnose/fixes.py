"""Configs that may fix the failures. No label of the scored images goes into one."""

import shlex
from dataclasses import dataclass
from pathlib import PurePath

import torch
import yaml

from lightning_clip.config.load import Options, merge
from lightning_clip.config.run import Config
from lightning_clip.data.locations import public
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.finding.naming import Namer
from lightning_clip.methods.base import UNKNOWN
from lightning_clip.studies.diagnose.positions import principal_axes

PLAIN, NAMED = "fix.yaml", "fix-named.yaml"
SECTIONS_LEFT_OUT = {"methods", "decisions", "gate", "output_dir", "sweep", "coverage"}


@dataclass(frozen=True)
class Fix:
    file: str
    methods: list[str]  # those that it adds to the one explained
    options: Options  # the whole config, less the defaults
    naming: Options  # those of the task's options that name the cue, if it does

    @property
    def words(self) -> list[str]:
        return self.naming.get("attributes", [])

    @property
    def config(self) -> Config:
        return Config.model_validate(self.options)

    @property
    def text(self) -> str:
        options = yaml.safe_dump(self.options, sort_keys=False, allow_unicode=True, width=1000)
        return f"# Written by diagnose, for predict --config.\n{options}"

    def key(self, method: str) -> str:
        """What one of its methods is called beside those of the other fix."""
        return f"{method} (named)" if self.words else method

    def command(self, folder: PurePath) -> str:
        return f"python -m lightning_clip predict --config {shlex.quote(str(folder / self.file))}"

    @property
    def cue(self) -> str:
        return " against ".join(f"“{word}”" for word in self.words)

    @property
    def about(self) -> str:
        if not self.words:
            return " ".join(ABOUT[method] for method in self.methods)
        return (
            f"This config names {self.cue} as the cue, since the labelled classes differ in that. "
            "Use it only if that is no part of what makes a class. The name helps where "
            "balanced cannot find the cue itself, as when many labels are wrong."
        )


ABOUT = {
    "label_free": "label_free adapts the prompts to your images, and reads no label.",
    "balanced": "balanced learns from your labels, and weighs rare groups as much as common ones. "
    "Where no attribute is given, it looks for the cue itself.",
}


def fixes(config: Config, data: Encoded, explained: str, namer: Namer) -> list[Fix]:
    """The methods to try, and the same again with the cue's name if the task has none."""
    pool = [split for split in ("train", "val") if split != config.data.evaluate]
    rows = data.rows(pool)
    can_adapt = bool(len(rows) or data.task.subclasses)  # or label_free is zero_shot
    rows = rows[data.column("label", rows) != UNKNOWN]
    has_labels = len(data.column("label", rows).unique()) > 1
    base = _given(config)
    if has_labels and config.data.evaluate != "test":
        base = merge({"settings": {"balanced": {"pool": pool}}}, base)
    own = [] if explained in config.data.prediction_columns else [explained]

    def fix(file: str, methods: list[str], task: Options) -> Fix:
        first = {"methods": list(dict.fromkeys([*own, *methods]))}
        return Fix(file, methods, first | (merge(base, {"task": task}) if task else base), task)

    # Without words for a cue, label_free is of use only where there is nothing else.
    plain = ["label_free"] * (data.task.has_attribute_words or (can_adapt and not has_labels))
    plain = [name for name in plain + ["balanced"] * has_labels if name != explained]
    found = [fix(PLAIN, plain, {})] if plain else []
    is_named = data.task.attributes or data.task.attribute_wordings or data.task.subattributes
    if has_labels and not is_named and (words := _cue_words(data, rows, namer)):
        found.append(fix(NAMED, ["label_free", "balanced"], _naming(data, words)))
    return found


def _given(config: Config) -> Options:
    """The user's options, with absolute paths, and less the secrets in URLs."""
    options = config.model_dump(mode="json", exclude_defaults=True, exclude=SECTIONS_LEFT_OUT)
    for name in options.get("data", {}).keys() & {"root", "metadata", "url"}:
        options["data"][name] = public(options["data"][name])
    options.get("diagnose", {}).pop("method", None)
    options.get("wandb", {}).pop("name", None)
    return {k: v for k, v in options.items() if v != {}} | {"version": config.version}


def _cue_words(data: Encoded, rows: torch.Tensor, namer: Namer) -> list[str]:
    """How the classes of these rows differ most, in words that are not about the classes.

    A cue that goes with the class shows here even if no image breaks the link.
    """
    strata = data.column("label", rows).unique(return_inverse=True)[1]
    means = torch.stack([data.embeddings[rows[strata == y]].mean(0) for y in strata.unique()])
    is_high = ((means - means.mean(0)) @ principal_axes(means, 1)[0][0] > 0)[strata]
    return list(filter(None, namer.words(rows[is_high], rows[~is_high])))


def _naming(data: Encoded, words: list[str]) -> Options:
    prompts = data.task.class_prompts
    template = prompts[0] if isinstance(prompts, list) else "a photo of a {class}."
    return {
        "attributes": words,
        "attribute_prompts": ["{attribute}"],
        "group_prompts": [template.removesuffix(".") + ", {attribute}."],
    }
