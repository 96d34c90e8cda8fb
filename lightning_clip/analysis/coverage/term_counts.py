"""Counting whole words and phrases in a stream of captions."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

_BREAK = "\0"  # between captions, so that no phrase spans two
_TOKEN = re.compile(rf"[^\W_]+|{_BREAK}")
_GAP = "[^a-z0-9]"  # holds every character that ends a word
_MAX_PATTERN = 30_000  # characters; a far larger automaton outgrows its memory, and is no faster


def words_of(text: str) -> tuple[str, ...]:
    """Lower-case runs of letters and digits."""
    return tuple(_TOKEN.findall(text.lower()))


def count_terms(terms: Sequence[str], batches: Iterable[pa.Array]) -> tuple[list[int], int]:
    """How often each term occurs, and the number of captions.

    Few captions hold any term. An automaton finds those that may, and only they are split.
    """
    phrases = [words_of(term) for term in terms]
    wanted, lengths = set(phrases), {len(phrase) for phrase in phrases}
    options = "|".join(f"{_GAP}+".join(phrase) for phrase in sorted(wanted))
    pattern = f"(?:^|{_GAP})(?:{options})(?:$|{_GAP})"
    counts: Counter[tuple[str, ...]] = Counter()
    total = 0
    for captions in batches:
        total += len(captions)
        if len(pattern) <= _MAX_PATTERN:
            captions = captions.filter(
                pc.match_substring_regex(captions, pattern, ignore_case=True)
            )
        words = words_of(_BREAK.join(captions.to_pylist()))
        for length in lengths:
            runs = zip(*(islice(words, start, None) for start in range(length)), strict=False)
            counts.update(filter(wanted.__contains__, runs))
    return [counts[phrase] for phrase in phrases], total
