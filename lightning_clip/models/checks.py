"""What a tokenizer and a preprocessing must show before their model is used."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_clip.errors import UserError

# Embedding tables are padded, and tokenizers have spare tokens that their model never learnt.
SPARE_TOKENS = 256
MIN_SHARE_OF_TABLE = 0.9
MIN_WORDS = 3  # one that was made up may count a space or two as words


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
