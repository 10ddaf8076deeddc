"""Lets us see the calls of a method for the length of a step. The method's arguments and result stay as they are."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any

import torch

# Gets a call's arguments. It may return a context manager, in which the method then runs.
Listener = Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[Any] | None]

_lock = threading.Lock()
# By the owner's identity and the method's name. Several callbacks share a wrapper, and may stop in any order.
_wrappers: dict[tuple[int, str], "_MethodWrapper"] = {}


class _MethodWrapper:
    def __init__(self, owner: Any, name: str) -> None:
        self.original = vars(owner)[name]
        # Each with the thread that it listens to.
        self.listeners: list[tuple[int, Listener]] = []

        @wraps(self.original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return self.original(*args, **kwargs)
            with ExitStack() as stack:
                self._notify(args, kwargs, stack)
                return self.original(*args, **kwargs)

        setattr(owner, name, watched)

    def _notify(self, args: tuple[Any, ...], kwargs: dict[str, Any], stack: ExitStack) -> None:
        for thread, listener in tuple(self.listeners):
            if thread != threading.get_ident():
                continue
            with suppress(Exception):  # Arguments can be anything. A call that we cannot read is not a source.
                context = listener(args, kwargs)
                if context is not None:
                    stack.enter_context(context)


@contextmanager
def watch_method(owner: Any, name: str, listener: Listener) -> Iterator[None]:
    """Call `listener` before each call that this thread makes. `owner` is the class or object that holds the method."""
    key = (id(owner), name)
    entry = (threading.get_ident(), listener)
    with _lock:
        if key not in _wrappers:
            _wrappers[key] = _MethodWrapper(owner, name)
        wrapper = _wrappers[key]
        wrapper.listeners.append(entry)
    try:
        yield
    finally:
        with _lock:
            wrapper.listeners.remove(entry)
            if not wrapper.listeners:
                setattr(owner, name, wrapper.original)
                del _wrappers[key]
