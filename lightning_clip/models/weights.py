"""Getting model files: from the disk when they are there, so that a second run needs no network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeVar

import torch
from huggingface_hub import constants, get_session, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from lightning_clip.digests import digest_file, digest_json
from lightning_clip.errors import HOW_TO_GO_OFFLINE, UserError
from lightning_clip.guest import plain_float32

HUB_TIMEOUT_SECONDS = 10
GET_IT_AGAIN = "Get the model's files again."
CHECK_THE_NAME = f"Check the name. {HOW_TO_GO_OFFLINE}"

T = TypeVar("T")


def fetch(source: str, load: Callable[..., T], part: str = "") -> T:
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

    return Path(fetch(repository, download))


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
def building() -> Iterator[None]:
    """A model that is made in here is the same for any caller, whose random numbers it leaves."""
    with plain_float32(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def digest_weights(files: list[Path], cache_dir: Path) -> str:
    """Identifies weights by content, wherever they lie."""
    return digest_json(sorted(digest_file(file, cache_dir) for file in files))
