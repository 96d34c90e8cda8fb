"""Getting a model's files, from the disk where they are there, and checking what they hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeVar

import numpy as np
import torch
from huggingface_hub import constants, get_session, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from PIL import Image
from torch import Tensor

from lightning_clip.utils.digests import digest_content, digest_file, digest_json
from lightning_clip.utils.errors import HOW_TO_GO_OFFLINE, UserError
from lightning_clip.utils.guest import plain_float32

HUB_TIMEOUT_SECONDS = 10
GET_IT_AGAIN = "Get the model's files again."
CHECK_THE_NAME = f"Check the name. {HOW_TO_GO_OFFLINE}"

# Embedding tables are padded, and tokenizers have spare tokens that their model never learnt.
SPARE_TOKENS = 256
MIN_SHARE_OF_TABLE = 0.9
MIN_WORDS = 3  # one that was made up may count a space or two as words

T = TypeVar("T")


def local_first(source: str, load: Callable[..., T], part: str = "") -> T:
    """Call a loader of a folder or a Hub model: with `local_files_only` on, then with it off.

    The loader must raise if files are missing, or they are never downloaded.
    """
    subject = f"the {part} of {source}" if part else source
    if Path(source).is_dir():
        with refusing(f"Cannot read {subject}", GET_IT_AGAIN):
            return load(local_files_only=True)
    with refusing(f"Cannot get {subject}", CHECK_THE_NAME):
        with suppress(Exception):
            return load(local_files_only=True)
        if not _hub_answers():
            raise ConnectionError("it is not on this machine in full, and the Hub does not answer")
        return load(local_files_only=False)


def hub_file(repository: str, *names: str) -> Path:
    """The first of the files that the repository has."""

    def download(local_files_only: bool) -> str:
        # Even when told to stay local, hf_hub_download sends a request for its telemetry.
        get: Any = try_to_load_from_cache if local_files_only else hf_hub_download
        for name in names:
            with suppress(EntryNotFoundError):
                if isinstance(path := get(repository, name), str):
                    return path
        raise FileNotFoundError(f"found no {' or '.join(names)}")

    return Path(local_first(repository, download))


def _hub_answers() -> bool:
    """Without a network, the Hub's client would retry each file for half a minute."""
    try:
        get_session().head(constants.ENDPOINT, timeout=HUB_TIMEOUT_SECONDS, follow_redirects=False)
    except Exception:  # of its HTTP library, or its own if the user set HF_HUB_OFFLINE
        return False
    return True


@contextmanager
def refusing(subject: str, fix: str) -> Iterator[None]:
    """Make one line of what a library raises, since each has error types of its own."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = shorten(str(error), 200, placeholder="...") or type(error).__name__
        raise UserError(f"{subject}: {cause.rstrip('.')}. {fix}") from error


@contextmanager
def seeded_init() -> Iterator[None]:
    """A model that is made in here is the same for any caller, whose random numbers it leaves."""
    with plain_float32(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def digest_weights(files: list[Path], cache_dir: Path | None) -> str:
    """Identifies weights by content, wherever they lie. Without a cache, it reads them all."""
    hashes = (digest_file(file, cache_dir) if cache_dir else digest_content(file) for file in files)
    return digest_json(sorted(hashes))


def require_words(tokenizer: Any) -> Any:
    """Without its files, transformers makes up a tokenizer that has only special tokens."""
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < MIN_WORDS:
        raise FileNotFoundError("it has no tokenizer files, which tokenizer.save_pretrained writes")
    return tokenizer


def check_vocabulary(source: str, tokens: int, table_rows: int) -> None:
    """Refuse a tokenizer whose size is not that of the model's table of token embeddings."""
    if not MIN_SHARE_OF_TABLE * table_rows - SPARE_TOKENS <= tokens <= table_rows + SPARE_TOKENS:
        raise UserError(
            f"{source}: the tokenizer has {tokens:,} tokens, and the model knows {table_rows:,}. "
            "Use the tokenizer that the model was trained with."
        )


def check_pixels(
    source: str, ours: Callable[[Image.Image], Tensor], theirs: Callable[[Image.Image], Tensor]
) -> None:
    """Both must make the same model input, of one size, from a wide and a tall picture."""
    noise = np.random.default_rng(0).integers(0, 256, (48, 80, 3), dtype=np.uint8)
    pictures = [Image.fromarray(noise), Image.fromarray(noise.swapaxes(0, 1))]
    found, expected = ([side(picture) for picture in pictures] for side in (ours, theirs))
    is_one_size = len({pixels.shape for pixels in found + expected}) == 1
    if not (is_one_size and torch.allclose(torch.stack(found), torch.stack(expected), atol=0.03)):
        raise UserError(
            f"{source}: its image processor does more than resize to one size and normalise, or "
            "does so in a way that lightning_clip lacks. Choose another model."
        )
