"""What a method receives, declares and returns."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

import torch
from pydantic import ConfigDict, Field
from pydantic_core import to_jsonable_python
from torch import Tensor, nn
from torch.nn.functional import normalize

from lightning_clip.config.section import Split
from lightning_clip.config.task import FinerName, Task
from lightning_clip.methods.registry import method_name
from lightning_clip.utils.errors import UserError

UNKNOWN = -1
"""A class or attribute that is blank, or that the method did not declare."""

Input = Literal["class", "attribute", "test attribute", "captions", "test captions"]

Mix = Literal["groups", "guessed groups", "classes", "pool"]
"""Which are equally common: groups, groups whose attribute was guessed, classes, or pool images."""

# Types for settings, which are checked against their annotations.
Splits = Annotated[tuple[Split, ...], Field(min_length=1)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

T = TypeVar("T")


@dataclass(frozen=True)
class Finer:
    """Finer names of the classes or of the attributes."""

    names: list[str]
    embeddings: Tensor  # [S, D]
    parents: Tensor  # [S], the class or attribute of each


@dataclass
class Prompts:
    """Unit text embeddings, each made when a method first asks for it."""

    task: Task
    embed: Callable[[Sequence[str]], Tensor]  # T texts -> [T, D], float32 unit rows

    def merged(self, wordings: Sequence[Sequence[str]]) -> Tensor:
        """One embedding for each list of wordings: their normalised mean."""
        embeddings = self.embed([text for texts in wordings for text in texts])
        parts = embeddings.split([len(texts) for texts in wordings])
        return normalize(torch.stack([part.mean(0) for part in parts]), dim=1)

    @cached_property
    def classes(self) -> Tensor:  # [C, D]
        return self.merged(self.task.class_texts())

    @cached_property
    def attributes(self) -> Tensor:  # [M, D]
        return self.merged(self.task.attribute_texts())

    @cached_property
    def groups(self) -> Tensor:  # [C, M, D]
        return self.merged(self.task.group_texts()).unflatten(0, (len(self.task.classes), -1))

    @cached_property
    def subclasses(self) -> Finer:
        return self._finer(self.task.subclass_texts())

    @cached_property
    def subattributes(self) -> Finer:
        return self._finer(self.task.subattribute_texts())

    @cached_property
    def wordings(self) -> Finer:
        return self._finer(self.task.wording_texts())

    def _finer(self, entries: list[FinerName]) -> Finer:
        parents, names, texts = zip(*entries, strict=True)
        return Finer(list(names), self.merged(texts), torch.tensor(parents))


@dataclass(frozen=True)
class Pool:
    """The images that a method fits on."""

    embeddings: Tensor  # [N, D], float32 unit rows
    labels: Tensor  # [N], class index or UNKNOWN
    attributes: Tensor  # [N], attribute index or UNKNOWN
    is_val: Tensor  # [N], False for train
    units: Tensor  # [N]; rows with one value stay together in folds
    captions: Tensor | None = None  # [N, P, D], one text embedding per preamble
    seed: int = 0
    is_picked: Tensor | None = None  # [N], True where `data.more_labels` has an answer

    def __len__(self) -> int:
        return len(self.embeddings)

    def __getitem__(self, rows: Tensor) -> "Pool":
        chosen: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **chosen)

    def labelled(self) -> "Pool":
        """The rows that have a class; no copy if all do."""
        known = self.labels != UNKNOWN
        return self if known.all() else self[known]

    def groups(self) -> Tensor:
        """[N]: a number for each pair of class and attribute, in a pool that has no blank."""
        return self.labels * (self.attributes.max() + 1) + self.attributes


@dataclass(frozen=True)
class Queries:
    """The images to score. They never carry their class."""

    embeddings: Tensor  # [N, D], float32 unit rows
    attributes: Tensor | None = None  # [N], only with "test attribute"
    captions: Tensor | None = None  # [N, P, D], only with "test captions"


@dataclass(frozen=True)
class HeldOutScores:
    """Labelled images, each scored by a fit that saw nothing of its unit."""

    scores: Tensor  # [N, C], on the scale of the whole fit's
    labels: Tensor  # [N]
    weights: Tensor  # [N], which make the images stand for `mix`
    mix: Mix  # the one that the method is fitted for
    are_ratios: bool = False  # whether two scores compare by their ratio, and not their difference


class Stored(Generic[T]):
    """An attribute that `fit` sets, and the name under which saved classifiers hold it.

    After `weight = Stored[Tensor]("weight")`, the attribute may be renamed and the text may not.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, method: object, owner: type) -> T:
        if method is None:  # asked of the class
            return self  # type: ignore[return-value]
        if self.name not in vars(method):
            raise AttributeError(f"{owner.__name__} has no {self.name} before it is fitted.")
        return vars(method)[self.name]

    def __set__(self, method: object, value: T) -> None:
        vars(method)[self.name] = value


class Method(ABC):
    """A dataclass whose fields are its settings.

    The attributes that `fit` sets are the classifier, and are saved. Those that start with an
    underscore are not, so they must be rebuilt on demand. A built-in method declares each saved
    attribute as `Stored`.
    """

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)  # as in `net: nn.Module | None`

    uses: ClassVar[frozenset[Input]] = frozenset()
    """All that the method may see besides embeddings and prompts. The rest is withheld."""

    reads_subclasses: ClassVar[bool] = False
    """Whether it takes `task.subclasses` as a further hint. The tables then say so."""

    pool: tuple[Split, ...] = ()
    """The splits to fit on. Those that the data lacks are left out."""

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise `UserError` if the task lacks something. Runs before any model loads."""

    def check_pool(self, labels: Tensor) -> None:
        """Raise `UserError` if a pool with these classes [N] will not do. Also runs that early."""
        if "class" not in self.uses:
            return
        self.need_images(len(labels))
        if (labels == UNKNOWN).all():
            raise UserError(
                f"{method_name(self)} needs class labels, and no image in {' or '.join(self.pool)} "
                "has one. Label some, or use label_free."
            )

    def need_images(self, count: int) -> None:
        if not count:
            name = method_name(self)
            raise UserError(
                f"{name} fits on {' and '.join(self.pool)}, where the data has no image. "
                f"Move some there, or set settings.{name}.pool to another split that is not scored."
            )

    def need_attributes(self, task: Task) -> None:
        if not task.attributes:
            name = method_name(self)
            raise UserError(
                f"{name} needs the values of the spurious attribute, and the task has none. "
                f"List them in task.attributes, or take {name} out of methods."
            )
        if not task.has_attribute_words:
            name = method_name(self)
            raise UserError(
                f"{name} needs words for the attribute, and {task.attributes[0]!r} is a bin or a "
                f"code. Give each value its words in task.phrases, or take {name} out of methods."
            )

    @abstractmethod
    def fit(self, prompts: Prompts, pool: Pool) -> Self: ...

    @abstractmethod
    def score(self, queries: Queries) -> Tensor:
        """[N, C]; the highest wins, ties go to the lowest index. A row depends on itself alone.

        What is wider than an embedding or the result is worked out in blocks of rows.
        """

    def references(self) -> Tensor | None:
        """The pool embeddings [R, D] that the fitted method compares against, if it keeps any."""
        return None

    def doubts(self) -> Tensor | None:
        """[pool rows]: the probability that each class label is wrong, if the fit estimated it."""
        return None

    def held_out_scores(self, prompts: Prompts, pool: Pool) -> HeldOutScores | None:
        """What probabilities are fitted on, right after `fit` on this pool. Built-in ones only."""
        return None

    def settings(self) -> dict[str, Any]:
        """The fields that a config could hold. One that holds a tensor or a network is state."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.init}  # type: ignore[arg-type]
        return {name: value for name, value in values.items() if _is_setting(value)}

    def state(self) -> dict[str, Any]:
        """What `fit` set, by the names under which it is saved."""
        settings = self.settings()
        return {
            name: value
            for name, value in vars(self).items()
            if name not in settings and not name.startswith("_")
        }

    def to(self, device: torch.device) -> Self:
        """A copy that scores on `device`. Cached properties are dropped, to be rebuilt there."""
        moved = copy.copy(self)
        moved.__dict__ = {
            name: _moved(value, device)
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
        return moved


def _is_setting(value: object) -> bool:
    try:
        to_jsonable_python(value)
    except (ValueError, TypeError):
        return False
    return True


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor | Method):
        return value.to(device)
    if isinstance(value, nn.Module):  # whose own `to` works in place
        is_there = all(
            tensor.device == device for tensor in (*value.parameters(), *value.buffers())
        )
        return (value if is_there else copy.deepcopy(value).to(device)).eval()
    if isinstance(value, torch.device):
        return device
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    if isinstance(value, dict):
        moved = copy.copy(value)
        for key, item in value.items():
            moved[key] = _moved(item, device)
        return moved
    return value
