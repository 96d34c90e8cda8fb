"""Getting model files: from the disk when they are there, so that a second run needs no network."""

from collections.abc import Callable
from pathlib import Path
from textwrap import shorten
from typing import TypeVar
from unittest.mock import patch

from huggingface_hub import constants, get_session

from lightning_clip.digests import digest_file, digest_json
from lightning_clip.errors import HOW_TO_GO_OFFLINE, UserError

HUB_TIMEOUT_SECONDS = 10

T = TypeVar("T")


def fetch(model: str, load: Callable[[], T]) -> T:
    """Call a loader that uses the Hugging Face Hub: offline first, then with the network."""
    try:
        try:
            with patch.object(constants, "HF_HUB_OFFLINE", True):
                return load()
        except Exception:
            if not _hub_answers():
                raise
        return load()
    except Exception as error:  # each library wraps the cause in a type of its own
        cause = shorten(str(error), 200, placeholder="...")
        raise UserError(
            f"Cannot get {model}: {cause} Check the name. {HOW_TO_GO_OFFLINE}"
        ) from error


def _hub_answers() -> bool:
    """Without a network, the Hub's client would retry each file for half a minute."""
    try:
        get_session().head(constants.ENDPOINT, timeout=HUB_TIMEOUT_SECONDS, follow_redirects=False)
    except Exception:  # of its HTTP library, or its own if the user set HF_HUB_OFFLINE
        return False
    return True


def digest_weights(files: list[Path], cache_dir: Path) -> str:
    """Identifies weights by content, wherever they lie."""
    return digest_json(sorted(digest_file(file, cache_dir) for file in files))
