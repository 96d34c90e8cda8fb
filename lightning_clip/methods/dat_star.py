"""DAT without attribute labels: the pool's attributes are read off by zero-shot CLIP."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from lightning_clip.config.methods import DatStarSettings
from lightning_clip.config.task import Task
from lightning_clip.errors import UserError, suggest
from lightning_clip.methods.base import Input, Pool
from lightning_clip.methods.dat import Dat
from lightning_clip.methods.parts.attributes import attribute_embeddings
from lightning_clip.methods.parts.blocks import nearest_prompts
from lightning_clip.methods.prompts import Prompts


@dataclass
class DatStar(DatStarSettings, Dat):
    uses: ClassVar[frozenset[Input]] = frozenset({"class"})

    def check(self, task: Task) -> None:
        known = [word for words in task.attribute_wordings.values() for word in words]
        for word in self.wordings:
            if word not in known:
                hint = suggest(word, known) if known else "Set it to []."
                raise UserError(
                    f"settings.dat_star.wordings: {word!r} is not in task.attribute_wordings. "
                    f"{hint}"
                )

    def pool_attributes(self, prompts: Prompts, pool: Pool) -> Tensor:
        if not prompts.task.attributes:
            return pool.attributes
        kept = {  # an attribute with none of them keeps all its own
            attribute: [word for word in words if word in self.wordings] or words
            for attribute, words in prompts.task.attribute_wordings.items()
        }
        worded = Prompts(
            prompts.task.model_copy(update={"attribute_wordings": kept}), prompts.embed
        )
        return nearest_prompts(pool.embeddings, attribute_embeddings(worded))
