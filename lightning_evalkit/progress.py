"""Progress bars for computations that turn out to take a while."""

import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

T = TypeVar("T")

QUIET_SECONDS = 2.0


class _BarSettings(NamedTuple):
    # None: only on a terminal or in a notebook.
    show: bool | None
    start_time: float


_settings: ContextVar[_BarSettings | None] = ContextVar("progress_settings", default=None)
# A bar within a bar leaves litter in a notebook, so there is one at a time.
_has_bar: ContextVar[bool] = ContextVar("has_progress_bar", default=False)


@contextmanager
def progress_bars(show: bool | None = None) -> Iterator[None]:
    """Count the quiet time from here, so that many short loops get a bar like one long loop.

    With `show=None` an enclosing block decides, and without one, bars appear on a terminal or in a notebook only.
    """
    enclosing = _settings.get()
    if show is None and enclosing is not None:
        show = enclosing.show
    token = _settings.set(_BarSettings(show, time.monotonic()))
    try:
        yield
    finally:
        _settings.reset(token)


def progress(steps: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Yields the steps, with a bar once the quiet time is over."""
    show, start_time = _settings.get() or _BarSettings(None, time.monotonic())
    if show is None:
        show = _is_interactive()
    remaining = iter(steps)
    for done, step in enumerate(remaining, 1):
        yield step
        if show and done < total and time.monotonic() >= start_time + QUIET_SECONDS and not _has_bar.get():
            yield from _with_bar(remaining, done, total, title)


def _with_bar(remaining: Iterator[T], done: int, total: int, title: str) -> Iterator[T]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A notebook without ipywidgets gets a text bar, which is no reason to warn.
        from tqdm.auto import tqdm

    _has_bar.set(True)
    try:
        yield from tqdm(remaining, desc=title, initial=done, total=total, leave=False)
    finally:
        _has_bar.set(False)


def _is_interactive() -> bool:
    ipython = sys.modules.get("IPython")
    shell = None if ipython is None else ipython.get_ipython()
    in_notebook = hasattr(shell, "kernel")
    # stderr can be None, or any object that has `write`.
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
