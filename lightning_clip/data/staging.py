"""Building a folder so that it appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from lightning_clip.files import PARTIAL


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` if the block succeeds."""
    temporary = folder.with_name(f".{uuid4().hex}{PARTIAL}")
    temporary.mkdir(parents=True)
    try:
        yield temporary
        if not folder.exists():  # another run may have been quicker
            temporary.rename(folder)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
