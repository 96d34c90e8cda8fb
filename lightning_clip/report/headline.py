"""What a reader asks first: where does the model fail, does anything fix it, and what next."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple, Self

from lightning_clip.metrics.schema import Json
from lightning_clip.report import decisions, wording
from lightning_clip.report.formatting import counted, percent
from lightning_clip.report.wording import Worst

LEFT_BEHIND = 0.05
"""How far a group must lie below a method's mean, or its class, to be a failure of its own."""
VAGUE = 0.3
"""A gain whose interval is wider than this, and holds zero, was measured on too few images."""


class Step(NamedTuple):
    text: str
    code: str = ""  # what to type or open
    page: str | None = None  # that shows its images, from the output folder


@dataclass(frozen=True)
class Headline:
    metrics: Json
    model: str  # the method or column that the answers are about
    worst: Worst
    rivals: list[str]  # all others, the best first

    @classmethod
    def of(cls, metrics: Json) -> Self:
        model, worst = wording.subject(metrics), wording.leading(metrics)
        return cls(metrics, model, worst, wording.challengers(metrics))

    @property
    def result(self) -> Json:
        return self.metrics["methods"][self.model]

    @property
    def contenders(self) -> list[str]:
        return self.worst.contenders(self.result)

    @property
    def stands_out(self) -> bool:
        """Whether the model's lowest is more than the low end of noise."""
        is_alone = len(self.contenders) == 1
        return is_alone or self.worst.interval(self.result)[1] < self.result["mean"]

    @property
    def found(self) -> Json | None:
        """The description of the model's lowest, if that is a found group."""
        return self.metrics["found_groups"].get(self.contenders[0]) if self.worst.is_found else None

    @property
    def is_class_wide(self) -> bool:
        """Whether the whole class is about as low, so that the look explains nothing."""
        if not self.found:
            return False
        whole = self.result["groups"][self.found["class"]]["accuracy"]
        return whole - self.worst.value(self.result) < LEFT_BEHIND

    def caution(self) -> str:
        """What the model's lowest does not show."""
        if self.noun == "class":
            return "A class can hide a group that does worse."
        if self.found and self.is_class_wide:
            whole = self.result["groups"][self.found["class"]]["accuracy"]
            return f"The whole class is about as low, at {percent(whole)}%."
        if self.found and not self.result["found_groups"][self.contenders[0]]["clearly_worse"]:
            return "The rest of its class is not clearly better."
        return ""

    @property
    def noun(self) -> str:
        """What the model's lowest is."""
        return self.noun_of(self.model)

    def noun_of(self, method: str) -> str:
        lowest = self.worst.name(self.metrics["methods"][method])
        is_found = self.worst.is_found and lowest in self.metrics["found_groups"]
        return "found group" if is_found else wording.known(self.metrics).noun

    @property
    def best(self) -> str | None:
        return self.rivals[0] if self.rivals else None

    def gain(self, other: str) -> Json:
        """The best rival minus another method."""
        return self.metrics["methods"][self.best]["versus"][other]

    @property
    def is_ahead(self) -> bool:
        return bool(self.best) and self.worst.interval(self.gain(self.model))[0] > 0

    @property
    def is_behind(self) -> bool:
        """Whether even the best rival is clearly worse than the model."""
        return bool(self.best) and self.worst.interval(self.gain(self.model))[1] < 0

    @property
    def is_fixed(self) -> bool:
        """A better worst class is no evidence: a method can raise it by learning the cue."""
        return self.is_ahead and self.noun != "class"

    @property
    def is_vague(self) -> bool:
        low, high = self.worst.interval(self.gain(self.model)) if self.best else (0, 0)
        return low <= 0 <= high and high - low > VAGUE

    @property
    def raises_mean_alone(self) -> bool:
        """With many small groups, the mean is all that can be compared."""
        return self.is_vague and self.gain(self.model)["mean_interval"][0] > 0

    @property
    def is_partial(self) -> bool:
        best = self.metrics["methods"][self.best]
        is_guessing = self.worst.value(best) <= 1 / len(self.metrics["classes"])
        return is_guessing or self.worst.interval(best)[1] < best["mean"] - LEFT_BEHIND

    @property
    def level_with(self) -> list[str]:
        return [name for name in self.rivals[1:] if self.worst.interval(self.gain(name))[0] <= 0]

    @property
    def best_free(self) -> str | None:
        """The best that needs no labels, if it clearly beats the model and is not the best."""
        methods = self.metrics["methods"]
        for name in self.rivals:
            is_ahead = self.worst.interval(methods[name]["versus"][self.model])[0] > 0
            if is_ahead and wording.needs_no_labels(methods[name]):
                return None if name == self.best else name
        return None

    def also_found(self) -> str | None:
        """Where known groups lead: whether the search found a place that they miss."""
        if self.metrics["worst_over"] == "classes" or self.metrics.get("found_groups") is None:
            return None
        failures = []
        for method in filter(None, (self.model, self.best)):
            cells = self.metrics["methods"][method]["found_groups"]
            worse = [
                (cell["accuracy"], name) for name, cell in cells.items() if cell["clearly_worse"]
            ]
            if worse:
                accuracy, name = min(worse)
                failures.append(f"{method} falls to {percent(accuracy)}% on {name!r}")
        return f"{', and '.join(failures)}." if failures else None

    def sentences(self) -> Iterator[str]:
        """Where it fails, and whether a method fixes it."""
        yield wording.worst_sentence(self.noun, self.model, self.contenders, self.stands_out)
        if caution := self.caution():
            yield caution
        if not self.best:
            return
        value = percent(self.worst.value(self.metrics["methods"][self.best]))
        figure = f"worst {self.noun_of(self.best)} is at {value}%"
        if self.is_fixed:
            yield f"{self.best} fixes it{' in part' * self.is_partial}: its own {figure}."
        elif self.is_ahead:
            yield f"{self.best} does better by class: its {figure}."
        elif self.is_behind:
            yield f"{self.best} makes it worse: its own {figure}."
        elif self.raises_mean_alone:
            yield f"{self.best} raises the mean. For the worst {self.noun}, the images are too few."
        elif self.is_vague:
            yield f"There are too few images to tell whether a method raises the worst {self.noun}."
        else:
            yield f"No method clearly has a better worst {self.worst.noun}."
        if price := self.price():
            yield price

    def price(self) -> str:
        """Of the best rival's class shares or operating point, which other figures leave out."""
        return decisions.price(self.metrics, str(self.best), self.worst)

    def steps(self, folder: PurePath) -> Iterator[Step]:
        """The most useful first. `folder` is where the reader finds the results."""
        is_fitted = any("class" in result["uses"] for result in self.metrics["methods"].values())
        if not is_fitted and self.result["train_weighted_mean"] is not None:
            yield Step("Learn from your labels: add", "--methods '[zero_shot, balanced]'")
        if (self.is_ahead or self.raises_mean_alone) and self._has_classifier():
            classifier = shlex.quote((folder / "classifiers" / str(self.best)).as_posix())
            yield Step(f"Use {self.best}:", f"classify --classifier {classifier}")
        if self.is_vague:
            yield Step(f"Label more {self.metrics['split']} images, to narrow the intervals.")
        elif is_fitted and self.best and (group := self._left_behind()):
            yield Step(f"Give the methods more labelled images like {group!r} to learn from.")
        yield from self._labelling(folder)
        if self.noun == "class" and not (self.is_vague or self.metrics["attributes"]):
            yield Step(
                "If you suspect a cause, measure it by a column:", "--data.attribute_column NAME"
            )
        if self.result["mean"] < 1:
            flag = f" --diagnose.method {shlex.quote(self.model)}" * (self.model != "zero_shot")
            yield Step("See why it fails: with the same config, run", f"diagnose{flag}")

    def _left_behind(self) -> str | None:
        """A group in which the best rival still fails."""
        is_group = self.noun_of(str(self.best)) != "class"
        best = self.metrics["methods"][self.best]
        return self.worst.name(best) if is_group and self.is_partial else None

    def _has_classifier(self) -> bool:
        best = self.metrics["methods"][self.best]
        failed = self.best in self.metrics.get("failures", {})
        return not (failed or best["is_column"] or "test attribute" in best["uses"])

    def _labelling(self, folder: PurePath) -> Iterator[Step]:
        for kind, table in (self.metrics.get("labelling") or {}).items():
            count, file = table["count"], folder / table["file"]
            job = f"Label {counted(count, 'telling image')}"
            if kind == "suspect":
                job = f"Check {counted(count, 'doubtful label')}"
            # The folder, which holds the earlier rounds too.
            flag = f"--data.more_labels {shlex.quote(file.parent.as_posix())}"
            yield Step(f"{job} in {table['file']}, and add", flag, table.get("page"))
