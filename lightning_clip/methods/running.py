"""Calling a method, which may be a user's: seeded, kept apart from the others, and checked."""

import random
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_clip.methods.base import Method, Pool, Prompts, Queries
from lightning_clip.methods.registry import is_built_in, method_name
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import plain_float32


class MethodError(UserError):
    """A fault in a method's code. Data that does not suit a method gives a plain `UserError`."""


def fit_method(method: Method, prompts: Prompts, pool: Pool) -> Method:
    """A fitted copy on the CPU. A plug-in may change `pool` in place, so pass one of its own."""
    if not is_built_in(method):
        prompts = Prompts(deepcopy(prompts.task), prompts.embed)  # so it shares no tensor
    with (
        blamed(method, "fit"),
        seeded(method, pool.seed),
        plain_float32(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        fitted = type(method)(**deepcopy(method.settings()))  # __post_init__ may draw weights too
        fitted.fit(prompts, pool)
        if fitted.pool != method.pool:
            raise MethodError(
                f"{method_name(method)}.fit changes self.pool, which names its splits. "
                "Keep the images under another name."
            )
        return fitted.to(torch.device("cpu"))


def checked_scores(method: Method, queries: Queries, class_count: int | None = None) -> Tensor:
    """[N, C], in float32 or float64 under a Trainer of any precision."""
    with blamed(method, "score"), plain_float32():
        scores = torch.as_tensor(method.score(queries))
        rows = len(queries.embeddings)
        if scores.ndim != 2 or scores.shape != (rows, class_count or scores.shape[1]):
            raise MethodError(
                f"{method_name(method)}.score returned {list(scores.shape)} scores for {rows} "
                f"images. It must return [{rows}, {class_count or 'C'}], one for each class."
            )
        if scores.isnan().any():
            raise MethodError(f"{method_name(method)}.score returned NaN. It must return numbers.")
        return scores if scores.dtype == torch.float64 else scores.float()


def score_method(method: Method, queries: Queries, class_count: int, seed: int) -> Tensor:
    """`checked_scores` of one batch, without a Trainer."""
    with seeded(method, seed), torch.no_grad():
        return checked_scores(method, queries, class_count)


@contextmanager
def seeded(method: Method, seed: int) -> Iterator[None]:
    """Seed torch, numpy and random for a plug-in, and put them back afterwards.

    A built-in method makes its own generators from `Pool.seed`.
    """
    with ExitStack() as undo:
        if not is_built_in(method):
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state(legacy=False))
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            devices = range(torch.accelerator.device_count() if accelerator else 0)
            kind = accelerator.type if accelerator else "cuda"
            undo.enter_context(torch.random.fork_rng(devices, device_type=kind))
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.manual_seed(seed)
        yield


@contextmanager
def blamed(method: Method, step: str) -> Iterator[None]:
    """Turn whatever goes wrong into one line that names the method, the cause and the place."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # a Trainer exits on Ctrl-C
            raise
        cause = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        raise MethodError(
            f"{method_name(method)} failed in {step}{_place(method, error)}: {cause.rstrip('.')}."
        ) from error


def _place(method: Method, error: BaseException) -> str:
    """The last line of the method's own module that ran."""
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == type(method).__module__
    ]
    return places[-1] if places else ""
