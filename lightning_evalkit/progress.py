"""Progress bars for computations that turn out to take a while."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 2.0
_show_after: ContextVar[float | None] = ContextVar("show_after", default=None)


@contextmanager
def timed(show: bool = True) -> Iterator[None]:
    """Count the quiet time from here, so that many short loops get a bar like one long loop."""
    token = _show_after.set(time.monotonic() + QUIET_SECONDS if show else math.inf)
    try:
        yield
    finally:
        _show_after.reset(token)


def progress(steps: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Yields the steps, with a bar once the quiet time is over."""
    show_after = _show_after.get() or time.monotonic() + QUIET_SECONDS
    remaining = iter(steps)
    for done, step in enumerate(remaining, 1):
        yield step
        if done < total and time.monotonic() >= show_after:
            from tqdm.auto import tqdm

            yield from tqdm(remaining, desc=title, initial=done, total=total, leave=False)
