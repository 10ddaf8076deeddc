"""Hooks that last for a step, and that are taken away while code runs that would act differently with them.

Compiled code would compile again, and attention would leave its fast path. An optimizer would be much slower.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._dynamo import eval_frame

from lightning_evalkit.internals.watched_methods import watch_method

# Every compiled function calls this to switch the compiler on, and again before it returns.
_SWITCH = "_maybe_set_eval_frame" if hasattr(eval_frame, "_maybe_set_eval_frame") else "set_eval_frame"
_original_switch: Any = getattr(eval_frame, _SWITCH, None)
_set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
# This code calls the switch too, but the other way round.
_DISABLING_CODE = torch.compiler.disable(lambda: None).__code__


class HiddenCall(NamedTuple):
    """A call that ran without the hooks."""

    # The module, class or function. For a compiled function that nobody has named, this and the result are None.
    owner: Any
    arguments: Any
    result: Any


@dataclass(eq=False)
class _Hooks:
    install: Callable[[ExitStack], object]
    on_hidden_call: Callable[[HiddenCall], None] | None
    installed: ExitStack = field(default_factory=ExitStack)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.hooks: list[_Hooks] = []
        self.are_removed = False
        self.is_in_hidden_method = False
        # That of the compiled function for which they were removed.
        self.compiled_frame: FrameType | None = None


_state = _ThreadState()
_lock = threading.Lock()
_hooks_of_all_threads: set[_Hooks] = set()


@contextmanager
def step_hooks(
    install: Callable[[ExitStack], object], on_hidden_call: Callable[[HiddenCall], None] | None = None
) -> Iterator[None]:
    """`install` adds the hooks to a stack. It is called now, and again after each call that ran without them."""
    if _original_switch is None:  # A later torch, whose compiled code we could not keep the hooks from.
        yield
        return
    hooks = _Hooks(partial(_install_with, install), on_hidden_call)
    of_this_thread = _state.hooks
    of_this_thread.append(hooks)
    with _lock:
        _hooks_of_all_threads.add(hooks)
        setattr(eval_frame, _SWITCH, _switch_compiler)
    try:
        if not _state.are_removed:
            hooks.install(hooks.installed)
        yield
    finally:
        hooks.installed.close()
        of_this_thread.remove(hooks)
        if not _state.hooks:
            _state.are_removed = False
            _state.compiled_frame = None
        with _lock:
            _hooks_of_all_threads.remove(hooks)
            if not _hooks_of_all_threads:
                setattr(eval_frame, _SWITCH, _original_switch)


def hooks_are_removed() -> bool:
    """Whether such a call is running on this thread."""
    return _state.are_removed


def bring_hooks_back() -> None:
    """Call this only while the compiler is switched off.

    In the middle of compiled code, as under `torch.compiler.disable`, they leave again when it is switched on.
    """
    if _state.are_removed:
        _state.are_removed = False
        for hooks in _state.hooks:
            hooks.install(hooks.installed)


def hide_method(owner: Any, name: str, stack: ExitStack, reports_self: bool = False) -> None:
    """Until the stack closes, this method runs without any hooks. It is reported as `owner`, or else as its `self`."""

    def listener(args: Any, kwargs: Any) -> Any:
        if _state.are_removed:
            return None
        return _without_hooks(args[0] if reports_self else owner, (args, kwargs))

    stack.enter_context(watch_method(owner, name, listener, also_in_transforms=True))


def _install_with(install: Callable[[ExitStack], object], stack: ExitStack) -> None:
    # This method warns of global hooks before the compiler is switched on.
    if "__call__" in vars(eval_frame.OptimizedModule):
        hide_method(eval_frame.OptimizedModule, "__call__", stack, reports_self=True)
    # A strict export compiles without the switch.
    hide_method(torch.export, "export", stack)
    _hide_optimizers(stack)
    install(stack)


def _hide_optimizers(stack: ExitStack) -> None:
    """Only from the end of their closure on, because that holds the training step."""
    hide_method(torch.optim.Optimizer, "zero_grad", stack)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(AttributeError, KeyError):  # It is not imported, or has other names by now.
            package = sys.modules[name]
            strategy, precision = package.strategies.Strategy, package.plugins.Precision
            stack.enter_context(watch_method(strategy, "optimizer_step", lambda *_: _then_hooks_back()))
            stack.enter_context(watch_method(precision, "_after_closure", lambda *_: _remove_hooks()))


@contextmanager
def _then_hooks_back() -> Iterator[Callable[[Any], None]]:
    try:
        yield lambda result: None
    finally:
        bring_hooks_back()


@contextmanager
def _without_hooks(owner: Any, arguments: Any) -> Iterator[Callable[[Any], None]]:
    was_in_hidden_method = _state.is_in_hidden_method
    try:
        _state.is_in_hidden_method = True
        _remove_hooks()
        yield lambda result: _report(HiddenCall(owner, arguments, result))
    finally:
        _state.is_in_hidden_method = was_in_hidden_method
        bring_hooks_back()


def _remove_hooks() -> None:
    _state.are_removed = True
    for hooks in _state.hooks:
        hooks.installed.close()


def _report(call: HiddenCall) -> None:
    for hooks in _state.hooks:
        if hooks.on_hidden_call is not None:
            with suppress(Exception):  # Arguments can be anything.
                hooks.on_hidden_call(call)


def _switch_compiler(callback: Any) -> Any:
    """`callback` is None to switch it off."""
    current = _set_eval_frame(None)  # Otherwise our own functions would be compiled.
    try:
        caller = sys._getframe(1)
        if caller is _state.compiled_frame:
            _state.compiled_frame = None
            bring_hooks_back()
        elif callback is not None and _state.hooks and not _state.are_removed:
            _hide_from_compiler(caller)
    finally:
        _set_eval_frame(current)
    return _original_switch(callback)


def _hide_from_compiler(caller: FrameType) -> None:
    """Remove the hooks until the compiled function returns. `caller` is about to switch the compiler on."""
    frame = _compiled_frame_around(caller) if caller.f_code is _DISABLING_CODE else caller
    if frame is None:  # Under the stance "eager_on_recompile", the compiler is never quite off.
        return
    _remove_hooks()
    if not _state.is_in_hidden_method:
        _state.compiled_frame = _state.compiled_frame or frame
        arguments = [frame.f_locals.get(name) for name in ("args", "kwargs")]
        _report(HiddenCall(None, arguments, None))


def _compiled_frame_around(inner: FrameType) -> FrameType | None:
    """That of the outermost compiled function."""
    switching = [frame for frame, _ in walk_stack(inner) if _SWITCH in frame.f_code.co_names]
    return next((frame for frame in reversed(switching) if frame.f_code is not _DISABLING_CODE), None)


eval_frame.skip_code(_switch_compiler.__code__)
