"""Keeping a completion on its subject: "pelican standing in the woods" becomes "pelican"."""

import re
from itertools import chain, groupby, takewhile

from lightning_clip.config.task import Task

LINKS = frozenset(
    """
    about above across against along among around at behind below beneath beside between by from
    in inside into near next on onto outside over through to under
    which while who that
    """.split()  # noqa: SIM905
)
"""Words that lead from the subject to its surroundings."""

FILLERS = frozenset({"a", "an", "the", "is", "are", "and", "of", "with"})

POSES = frozenset(
    """
    floating flying hanging laying looking lying perched perching posing resting sitting
    standing swimming walking
    """.split()  # noqa: SIM905
)
"""They tell more of the place than of the subject."""

WORD = re.compile(r"\w+(?:[-']\w+)*")


class Trimmer:
    def __init__(self, task: Task, max_words: int | None) -> None:
        self.max_words = max_words
        finer = chain(*task.attribute_wordings.values(), *task.subattributes.values())
        scenes = _words(*map(task.phrase, task.attributes), *finer)
        classes = {task.phrase(name).lower() for name in task.classes}
        subjects = _words(*classes, *chain(*task.subclasses.values()))
        # The "tree" of "tree swallow" stays, and so does a class named "inside".
        self.links = LINKS - classes
        self.banned = (FILLERS - classes) | ((POSES | scenes) - subjects)

    def __call__(self, completion: str) -> str:
        """A completion starts with a space unless it continues the preamble's last word."""
        completion = completion.replace(" - ", "-")
        if self.max_words is None:
            return completion
        ending = re.findall(r"^\w*", completion)[0]  # of the preamble's last word
        words = WORD.findall(completion[len(ending) :])
        subject = takewhile(lambda word: word not in self.links, words)
        without_repeats = [word for word, _ in groupby(subject)]  # BLIP stutters
        kept = [word for word in without_repeats if word not in self.banned]
        return " ".join([ending, *kept[: self.max_words]])


def _words(*texts: str) -> set[str]:
    return set(WORD.findall(" ".join(texts).lower().replace("_", " ")))
