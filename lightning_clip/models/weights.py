"""Getting model files: from the disk when they are there, so that a second run needs no network."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

from huggingface_hub import constants

from lightning_clip.digests import digest_file, digest_json
from lightning_clip.errors import UserError

T = TypeVar("T")


def fetch(model: str, load: Callable[[], T]) -> T:
    """Call a loader that uses the Hugging Face Hub: offline first, then with the network."""
    with suppress(Exception), patch.object(constants, "HF_HUB_OFFLINE", True):
        return load()
    try:
        return load()
    except Exception as error:  # each library wraps the cause in a type of its own
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"Cannot get {model}: {cause} Check the name. On an offline machine, first run "
            "`python -m lightning_clip download` with the same config where there is a network."
        ) from error


def digest_weights(files: list[Path], cache_dir: Path) -> str:
    """Identifies weights by content, wherever they lie."""
    return digest_json(sorted(digest_file(file, cache_dir) for file in files))
