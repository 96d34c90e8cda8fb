"""The terms that stand for a task's classes and subclasses."""

from dataclasses import dataclass

from lightning_clip.analysis.coverage.term_counts import words_of
from lightning_clip.config.analysis import CoverageConfig
from lightning_clip.config.task import Task
from lightning_clip.errors import UserError, some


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
    names = [*task.classes, *(name for finer in task.subclasses.values() for name in finer)]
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
