"""The explained method and the fixes, scored side by side on given or found groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Self

from lightning_clip import pipeline
from lightning_clip.config.run import Config
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.finding.found import Found
from lightning_clip.methods.base import Method, Prompts
from lightning_clip.methods.lineup import Lineup
from lightning_clip.methods.registry import ALL, CATALOG, method_class
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.metrics.schema import Json
from lightning_clip.report.headline import Headline, Step
from lightning_clip.studies.diagnose.fixes import Fix
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest


def explained_method(config: Config) -> str:
    """diagnose.method, or else a method that `methods` names alone, or else as in report.html."""
    columns, name = config.data.prediction_columns, config.diagnose.method
    listed = [n for word in config.methods for n in (CATALOG if word == ALL else [word])]
    if name is None:
        baseline = "zero_shot" if "zero_shot" in listed else listed[0]
        is_chosen = len(listed) == 1 and baseline != "zero_shot"
        name = columns[0] if columns and not is_chosen else baseline
        others = columns + (listed if "methods" in config.model_fields_set else [])
        if others := [other for other in dict.fromkeys(others) if other != name]:
            log.warning(
                f"diagnose explains one method at a time, here {name}. For {some(others, 3)}, "
                "set diagnose.method."
            )
    elif name not in columns:
        if name not in CATALOG and "." not in name:
            raise UserError(
                f"diagnose.method: {name!r} is neither a method nor in data.prediction_columns. "
                + suggest(name, [*columns, *CATALOG])
            )
        method_class(name)
    return name


def lineup_of(config: Config, names: list[str]) -> Lineup:
    methods = [name for name in names if name not in config.data.prediction_columns]
    return Lineup(config.model_copy(update={"methods": methods}))


@dataclass(frozen=True)
class Advice(Headline):
    """The answers of report.html, with a config to run as the next step."""

    fixes: tuple[Fix, ...] = ()  # the one to try first leads

    @property
    def best_free(self) -> str | None:
        """The words of a named fix came from labels."""
        return None if any(fix.words for fix in self.fixes) else super().best_free

    def steps(self, folder: PurePath) -> Iterator[Step]:
        if self.result["mean"] == 1:
            return
        if not (self.is_ahead or self.raises_mean_alone):
            lowest = self.worst.name(self.result)
            yield Step(f"No config clearly helps. Add labelled images like those of {lowest}.")
            return
        fix = self.fixes[0]
        condition = ", if the cue is no part of the class" * bool(fix.words)
        yield Step(f"Save the better classifier{condition}:", fix.command(folder))


@dataclass(frozen=True)
class Trial:
    run: Run  # its first scores are those of the explained method
    metrics: Json  # as in metrics.json
    found: Found | None
    advice: Advice

    @classmethod
    def of(cls, config: Config, data: Encoded, explained: str, fixes: list[Fix]) -> Self:
        """Each fix is fitted just as `predict` would fit it."""
        methods: dict[str, Method]
        if explained in config.data.prediction_columns:
            methods, scores = {}, {explained: data.column_scores(config.data.evaluate)[explained]}
        else:
            methods, scores = pipeline.fit_and_score(lineup_of(config, [explained]), data, config)
        tried = {}
        for fix in fixes:
            task = data.task.replace(**fix.naming)
            worded = replace(data, prompts=Prompts(task, data.prompts.embed))
            for name in fix.methods:
                try:
                    lineup = lineup_of(fix.config, [name])
                    with _unlogged():
                        fitted, scored = pipeline.fit_and_score(lineup, worded, config)
                except UserError as error:
                    log.warning("%s could not be tried: %s", fix.key(name), error)
                    continue
                methods[fix.key(name)], scores[fix.key(name)] = fitted[name], scored[name]
                tried[fix.key(name)] = fix

        unaudited = config.report.model_copy(update={"audit": []})
        run = Run(config.model_copy(update={"report": unaudited}), data, methods, scores)
        found, metrics = pipeline.with_groups(run, evaluate(run) | {"baseline": explained})
        return cls(run, metrics, found, _advice(metrics, tried))


@contextmanager
def _unlogged() -> Iterator[None]:
    """A method that is only tried has its say when the user runs the config."""

    def refuse(_: object) -> bool:
        return False

    log.addFilter(refuse)
    try:
        yield
    finally:
        log.removeFilter(refuse)


def _advice(metrics: Json, tried: dict[str, Fix]) -> Advice:
    """Naming a cue takes the user's judgement, so that fix leads only if it is clearly better."""
    headline = Headline.of(metrics)
    rivals = headline.rivals
    plain = next((name for name in rivals if not tried[name].words), None)
    if plain and plain != headline.best and headline.worst.interval(headline.gain(plain))[0] <= 0:
        rivals = sorted(rivals, key=lambda name: name != plain)
    fixes = {tried[name].file: tried[name] for name in rivals}
    return Advice(metrics, headline.model, headline.worst, rivals, tuple(fixes.values()))
