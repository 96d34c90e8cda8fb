"""A task's terms, how common each is, and the classes whose names are rare."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, log
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, TypeAdapter

from lightning_clip.config.studies import CoverageConfig
from lightning_clip.config.task import Task
from lightning_clip.studies.coverage.corpus import words_of
from lightning_clip.utils.errors import UserError, some

COUNTS = TypeAdapter(dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]])


@dataclass(frozen=True)
class Terms:
    """Lower-case terms."""

    classes: dict[str, str]  # each class's own term
    subclasses: dict[str, list[str]]  # each class's finer terms, without its own
    further: list[str]

    @property
    def kinds(self) -> dict[str, str]:
        """Every term once, as a class, a subclass or a further term."""
        finer = [term for terms in self.subclasses.values() for term in terms]
        by_kind = {"class": self.classes.values(), "subclass": finer, "further": self.further}
        kinds: dict[str, str] = {}
        for kind, terms in by_kind.items():
            for term in terms:
                kinds.setdefault(term, kind)
        return kinds


def task_terms(task: Task, config: CoverageConfig) -> Terms:
    task = task.worded()
    subclass_names, *_ = task.finer_names()
    names = [*task.classes, *subclass_names]
    if wordless := [name for name in names if not words_of(task.phrase(name))]:
        raise UserError(f"{some(wordless)} has no letter or digit. Word it in task.phrases.")

    def finer(name: str) -> str:
        term = as_term(task.phrase(name))
        words = [word for word in term.split() if words_of(word)]
        return words[-1].strip("(),") if config.subclass_terms == "last_word" else term

    classes = {name: as_term(task.phrase(name)) for name in task.classes}
    subclasses = {
        name: sorted(set(map(finer, task.subclasses.get(name, []))) - {classes[name]})
        for name in task.classes
    }
    return Terms(classes, subclasses, [as_term(term) for term in config.terms])


def as_term(name: str) -> str:
    """In lower case, with single spaces between the words."""
    return " ".join(name.replace("_", " ").lower().split())


@dataclass(frozen=True)
class Measure:
    name: str  # corpus, card or language_model
    source: str  # what was measured, in words
    log10: dict[str, float]  # of each term's frequency or probability; -inf where it is absent
    counts: dict[str, int] | None = None


def corpus_measure(terms: Sequence[str], counts: Sequence[int], captions: int) -> Measure:
    by_term = dict(zip(terms, counts, strict=True))
    frequency = {term: _log10(count / captions) for term, count in by_term.items()}
    return Measure("corpus", f"{captions:,} captions", frequency, by_term)


def card_measure(terms: Sequence[str], path: Path) -> Measure:
    """Entries that differ in case alone are added up."""
    try:
        entries = COUNTS.validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Correct coverage.card.") from error
    except ValueError:
        entries = {}
    if not (total := sum(entries.values())):
        raise UserError(
            f"{path} is not a data card. Set coverage.card to a JSON object from entry to count, "
            'such as {"gull": 1200}.'
        )
    folded: dict[str, float] = defaultdict(float)
    for entry, count in entries.items():
        folded[as_term(entry)] += count
    return Measure("card", path.name, {term: _log10(folded[term] / total) for term in terms})


def language_model_measure(
    terms: Sequence[str], log_probabilities: Sequence[float], source: str
) -> Measure:
    log10 = {term: value / log(10) for term, value in zip(terms, log_probabilities, strict=True)}
    return Measure("language_model", source, log10)


def _log10(value: float) -> float:
    return float(np.log10(value)) if value else -inf


def coverage_table(terms: Terms, measures: list[Measure]) -> pd.DataFrame:
    """A row for each term, the rarest first. Rank 1 is the commonest; an absent term has NaN."""
    table = pd.DataFrame({"term": list(terms.kinds), "kind": list(terms.kinds.values())})
    for measure in measures:
        if measure.counts is not None:
            table[f"{measure.name}_count"] = table["term"].map(measure.counts)
        values = table["term"].map(measure.log10)
        table[f"{measure.name}_log10"] = values.replace(-inf, np.nan)
        table[f"{measure.name}_rank"] = values.rank(method="max", ascending=False).astype(int)
    order = (-table.filter(like="_rank").mean(axis=1)).argsort(kind="stable")
    return table.iloc[order].reset_index(drop=True)


def rare_classes(terms: Terms, measures: list[Measure], factor: float) -> list[dict[str, Any]]:
    """Each class whose name is `factor` times rarer than the median of its subclasses' names."""
    found = []
    for name, finer in terms.subclasses.items():
        if not finer:
            continue
        for measure in measures:
            own = 10 ** measure.log10[terms.classes[name]]
            values = [10 ** measure.log10[term] for term in finer]
            median = float(np.median(values))
            if median > 0 and median >= factor * own:
                found.append(
                    {
                        "class": name,
                        "term": terms.classes[name],
                        "measure": measure.name,
                        "times_rarer": median / own if own else None,
                        "commoner_subclass_terms": sum(value > own for value in values),
                        "subclass_terms": len(finer),
                    }
                )
    return found
