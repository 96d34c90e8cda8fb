"""Text embeddings, always in float32, through the cache."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.task import Task
from lightning_clip.models.backbone import Backbone
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.console import progress
from lightning_clip.utils.digests import digest_json
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import plain_float32

BATCH_SIZE = 64
CHUNK_SIZE = 64 * BATCH_SIZE  # texts per cache file

Rivals = list[tuple[int, list[str]]]
"""The classes, attributes or groups that the model has to tell apart: an index and its prompts."""


class TextEmbedder:
    """T texts -> unit rows [T, D] on the CPU.

    Entries are keyed by their tokens, so another tokenizer never finds them. Given the task, it
    refuses to embed prompts of rival names that the model reads alike.
    """

    def __init__(
        self,
        backbone: Backbone,
        cache_dir: Path,
        device: torch.device | str = "cpu",
        task: Task | None = None,
    ) -> None:
        self.backbone = backbone
        identity = {"model": backbone.identity, "text": backbone.text_identity}
        self.cache = Cache(cache_dir, "texts", identity)
        self.device = torch.device(device)
        self.task = task

    def __call__(self, texts: Sequence[str]) -> Tensor:
        keys = _keys(texts, self.backbone)
        by_key = {key: text for text, key in keys.items()}
        if self.task and len(by_key) < len(keys):
            for rivals in (*_class_rivals(self.task), *_other_rivals(self.task)):
                _refuse_alike(rivals, keys)
        missing = self.cache.missing(list(by_key))
        absent = [text for text, gone in zip(by_key.values(), missing, strict=True) if gone]
        new = sorted(absent, key=lambda text: (len(text), text))
        with progress("Embedding texts", len(new), "text", delay=5) as bar:
            for start in range(0, len(new), CHUNK_SIZE):
                chunk = new[start : start + CHUNK_SIZE]
                self.cache.append([keys[text] for text in chunk], self._encode(chunk).numpy())
                bar.update(len(chunk))
        return torch.from_numpy(self.cache.read_vectors([keys[text] for text in texts]))

    @torch.no_grad()
    @plain_float32()
    def _encode(self, texts: list[str]) -> Tensor:
        batches = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
        features = torch.cat([self.backbone.encode_texts(batch, self.device) for batch in batches])
        if not features.isfinite().all():
            raise UserError(f"{self.backbone.name} embeds texts as NaN. Use other weights.")
        return normalize(features, dim=1).cpu()


def check_prompts(task: Task, backbone: Backbone) -> None:
    """Raise `UserError` for what would otherwise fail after the images are encoded."""
    keys = _keys(task.all_texts(), backbone)
    for rivals in _class_rivals(task):
        _refuse_alike(rivals, keys)


def _keys(texts: Sequence[str], backbone: Backbone) -> dict[str, str]:
    """The hash of each text's tokens."""
    keys = {}
    for text in dict.fromkeys(texts):
        tokens = backbone.tokenize(text)
        if len(tokens) > backbone.max_tokens:  # a tokenizer would cut it in silence
            raise UserError(f"This prompt is too long for the model. Shorten it: {text!r:.200}")
        if max(tokens, default=0) >= backbone.vocabulary_size:
            raise UserError(
                f"{backbone.name}: the tokenizer gives {text!r:.80} a token that the model lacks. "
                "Use the tokenizer that the model was trained with."
            )
        keys[text] = digest_json(tokens)
    return keys


def _class_rivals(task: Task) -> Iterator[Rivals]:
    for wording in (task.class_prompts, *task.prompt_sets.values()):
        yield list(enumerate(task.model_copy(update={"class_prompts": wording}).class_texts()))


def _other_rivals(task: Task) -> Iterator[Rivals]:
    """Not every method reads these, so they are checked only once it does."""
    yield list(enumerate(task.attribute_texts()))
    yield list(enumerate(task.group_texts()))
    for finer in (task.subclass_texts(), task.subattribute_texts(), task.wording_texts()):
        yield [(parent, texts) for parent, _, texts in finer]


def _refuse_alike(rivals: Rivals, keys: dict[str, str]) -> None:
    """Wordings of one name may coincide, and rivals may share a prompt that is spelt the same."""
    seen: dict[str, list[tuple[int, str]]] = {}
    for name, texts in rivals:
        for text in filter(keys.__contains__, texts):
            for other_name, other in seen.setdefault(keys[text], []):
                if other_name != name and other != text:
                    raise UserError(
                        f"The model cannot tell {other!r:.100} from {text!r:.100}: its tokenizer "
                        "gives both the same tokens. Reword one, for example in task.phrases."
                    )
            seen[keys[text]].append((name, text))
