"""Lets us see the calls of a method for the length of a step. The method's arguments and result stay as they are."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import update_wrapper
from types import FunctionType
from typing import Any, NamedTuple

import torch

from lightning_evalkit.internals.tensors import is_inside_a_transform

# Gets a call's arguments. It may return a context manager, in which the method then runs, and which gives a function
# that takes the method's result.
Listener = Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[Callable[[Any], None]] | None]

_lock = threading.Lock()
# By the owner's identity and the method's name. Several callbacks share a wrapper, and may stop in any order.
_wrappers: dict[tuple[int, str], "_MethodWrapper"] = {}


class _Entry(NamedTuple):
    listener: Listener
    thread: int
    also_in_transforms: bool

    @property
    def wants_this_call(self) -> bool:
        return self.thread == threading.get_ident() and (self.also_in_transforms or not is_inside_a_transform())


class _MethodWrapper:
    def __init__(self, owner: Any, name: str) -> None:
        self.original = vars(owner)[name]
        self.listeners: list[_Entry] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            return self.call(args, kwargs)

        # TorchScript reads the original's source, and looks its names up in the globals of this function.
        names = getattr(self.original, "__globals__", watched.__globals__)
        replacement = FunctionType(watched.__code__, names, closure=watched.__closure__)
        update_wrapper(replacement, self.original)
        # Lightning looks through one decorator, and no more, to see which arguments a step takes.
        vars(replacement)["__wrapped__"] = getattr(self.original, "__wrapped__", self.original)
        setattr(owner, name, replacement)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.original(*args, **kwargs)
        with ExitStack() as stack:
            wait_for_result = []
            for entry in tuple(self.listeners):
                with suppress(Exception):  # Arguments can be anything. A call that we cannot read is not a source.
                    context = entry.listener(args, kwargs) if entry.wants_this_call else None
                    if context is not None:
                        wait_for_result.append(stack.enter_context(context))
            result = self.original(*args, **kwargs)
        for take_result in wait_for_result:
            with suppress(Exception):
                take_result(result)
        return result


@contextmanager
def watch_method(owner: Any, name: str, listener: Listener, also_in_transforms: bool = False) -> Iterator[None]:
    """Call `listener` before each call that this thread makes. `owner` is the class or object that holds the method.

    Calls inside `vmap` and `torch.func.grad` are left out, unless `also_in_transforms` is set.
    """
    key = (id(owner), name)
    entry = _Entry(listener, threading.get_ident(), also_in_transforms)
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
