"""`balanced` without attribute labels: it infers them, as it does for any row that lacks one."""

from dataclasses import dataclass
from typing import ClassVar

from lightning_clip.methods.balanced import Balanced
from lightning_clip.methods.base import Input


@dataclass
class BalancedStar(Balanced):
    uses: ClassVar[frozenset[Input]] = frozenset({"class"})
