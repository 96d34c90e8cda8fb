"""Loading from transformers, which by itself fills in whatever a model's files lack."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import logging

from lightning_clip.models.weights import GET_IT_AGAIN, building, fetch, require_words
from lightning_clip.utils.errors import UserError, some


def load_part(kind: Any, source: str, **options: Any) -> Any:
    """`kind.from_pretrained` of a folder or a Hub model, without running code that it brings."""
    with _quiet():
        load = partial(kind.from_pretrained, source, trust_remote_code=False, **options)
        return fetch(source, load)


def load_model(kind: Any, source: str, **options: Any) -> Any:
    """A frozen model, none of whose weights is left random."""
    with building():
        model, report = load_part(kind, source, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source} has no weights for {some(missing, 2)}. {GET_IT_AGAIN}")
    return model.eval().requires_grad_(False)


def load_tokenizer(source: str) -> Any:
    load = partial(AutoTokenizer.from_pretrained, source, trust_remote_code=False)
    with _quiet():
        return fetch(source, lambda **where: require_words(load(**where)), "tokenizer")


@contextmanager
def _quiet() -> Iterator[None]:
    """Its bar and its report on the weights would bury our one line."""
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda _, args, options: logging.EmptyTqdm(*args, **options))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
