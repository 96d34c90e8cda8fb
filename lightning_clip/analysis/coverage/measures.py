"""How common each term is: in a caption corpus, on a data card, or to a language model."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, log
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter

from lightning_clip.analysis.coverage.terms import as_term
from lightning_clip.errors import UserError

COUNTS = TypeAdapter(dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]])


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
