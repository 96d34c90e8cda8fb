"""Python threads among which torch's own are shared out."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier

import torch


@contextmanager
def workers_sharing_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """`count` workers, in each of which torch uses that share of the caller's threads."""
    threads, all_started = torch.get_num_threads(), Barrier(count)

    def confine(_: int) -> None:
        torch.get_num_threads()  # a thread's first call adopts the default, so get that done
        torch.set_num_threads(max(threads // count, 1))
        all_started.wait()

    with ThreadPoolExecutor(count) as pool:
        try:
            list(pool.map(confine, range(count)))
        finally:
            all_started.abort()
            # They also set the default, which any thread that started now would keep for good.
            torch.set_num_threads(threads)
        yield pool
