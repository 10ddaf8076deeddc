"""Long computations: spread over torch's threads, with a progress bar once they take a while."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

QUIET_SECONDS = 2.0
# Each thread holds scratch memory, and past this many they wait for memory or the GIL.
MOST_THREADS = 8
_SMALL = 200_000
_show_after: ContextVar[float | None] = ContextVar("show_after", default=None)


@contextmanager
def timed(show: bool = True) -> Iterator[None]:
    """Count the quiet time from here, so that many short steps get a bar like one long step."""
    token = _show_after.set(time.monotonic() + QUIET_SECONDS if show else float("inf"))
    try:
        yield
    finally:
        _show_after.reset(token)


def progress(steps: Iterable[T], total: int, title: str) -> Iterator[T]:
    show_after = _show_after.get() or time.monotonic() + QUIET_SECONDS
    remaining = iter(steps)
    for done, step in enumerate(remaining, 1):
        yield step
        if done < total and time.monotonic() >= show_after:
            from tqdm.auto import tqdm

            yield from tqdm(remaining, desc=title, initial=done, total=total, leave=False)


def in_threads(function: Callable[[T], R], jobs: Sequence[T], size: int, title: str) -> list[R]:
    """`function` of each job, which is mostly NumPy that frees the GIL. `size` counts all jobs' values."""
    threads = min(torch.get_num_threads(), MOST_THREADS, len(jobs))
    if threads < 2 or size < _SMALL:
        return list(progress(map(function, jobs), len(jobs), title))
    # A pool that outlived the call would not survive a fork.
    with ThreadPoolExecutor(threads) as pool:
        return list(progress(pool.map(function, jobs), len(jobs), title))
