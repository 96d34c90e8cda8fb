"""Computing in plain float32, whatever the caller has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def plain_float32() -> Iterator[None]:
    """No autocast, float32 as the default dtype, and no TF32 or bf16 inside matrix products."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                undo.enter_context(torch.autocast(device, enabled=False))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for products in (backends.cuda.matmul, backends.mkldnn.matmul):
            if products.fp32_precision in ("tf32", "bf16"):
                undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
                products.fp32_precision = "ieee"
        yield
