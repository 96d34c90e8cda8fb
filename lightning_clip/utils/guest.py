"""In a caller's process: their settings do not reach our results, nor ours outlast a call."""

import multiprocessing
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from tqdm import TMonitor

from lightning_clip.utils.console import passing_interrupts, quiet_lightning

is_guest = ContextVar("is_guest", default=False)
"""True within a library call, and False where the process is our own."""


@contextmanager
def as_guest() -> Iterator[None]:
    """Around every public call."""
    with ExitStack() as undo:
        undo.callback(is_guest.reset, is_guest.set(True))
        undo.enter_context(_visit)
        with plain_float32(), torch.inference_mode(False), passing_interrupts():
            yield


@contextmanager
def inferring() -> Iterator[None]:
    """For short calls from many threads. `as_guest` would rewind the others' random numbers."""
    with _shared_float32, plain_float32(), torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def plain_float32() -> Iterator[None]:
    """New tensors are float32 on the CPU, and products of float32 tensors are not rounded."""
    with _process_wide_float32(), ExitStack() as undo:
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                undo.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":  # the context slows every torch call
            undo.enter_context(torch.device("cpu"))
        yield


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """For image encoders alone: meanwhile, `cudnn.flags` and `torch.export` raise in any thread."""
    with _shared_convolutions:
        yield


def _unrounded_convolutions() -> AbstractContextManager[None]:
    cudnn: Any = torch.backends.cudnn
    return _unrounded(cudnn, cudnn.conv)  # in TF32 by default


@contextmanager
def _process_wide_float32() -> Iterator[None]:
    backends: Any = torch.backends
    products = (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv)
    with _unrounded(*products), ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # torch keeps this older switch as well, and raises where it disagrees with the others.
        if (overall := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, overall)
            torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def _unrounded(*products: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for product in products:
            if product.fp32_precision != "ieee":
                undo.callback(_put_back, product, product.fp32_precision)
                product.fp32_precision = "ieee"
        yield


def _put_back(product: Any, precision: str) -> None:
    for value in ("none", precision):  # with none, it follows the wider setting again
        if product.fp32_precision != precision:
            product.fp32_precision = value


class _Shared:
    """A process-wide context. Of calls that overlap, the first enters it and the last leaves."""

    def __init__(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self.context = context
        self.lock = threading.Lock()
        self.calls = 0
        self.undo = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.calls:
                self.undo.enter_context(self.context())
            self.calls += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.calls -= 1
            if not self.calls:
                self.undo.close()


def _set_aside() -> ExitStack:
    """All that the libraries change as they build a model, join ranks or run a Trainer."""
    with ExitStack() as undo:
        undo.callback(_put_back_environment, os.environ.copy())
        undo.callback(setattr, sys, "excepthook", sys.excepthook)
        undo.callback(_stop_new_monitors, threading.enumerate())
        start_method = multiprocessing.get_start_method(allow_none=True)
        undo.callback(multiprocessing.set_start_method, start_method, force=True)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        undo.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        if gpus:
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        undo.enter_context(_shared_float32)
        undo.enter_context(quiet_lightning())
        return undo.pop_all()


_visit = _Shared(_set_aside)
_shared_float32 = _Shared(_process_wide_float32)
_shared_convolutions = _Shared(_unrounded_convolutions)


def _stop_new_monitors(before: list[threading.Thread]) -> None:
    """A library's progress bar leaves this thread behind. The next bar starts another."""
    for thread in threading.enumerate():
        if isinstance(thread, TMonitor) and thread not in before:
            thread.exit()


def _put_back_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())
