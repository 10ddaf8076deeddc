"""Reports the torch operations of this thread, through a `TorchFunctionMode`. No tensor is changed for that."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _device

from lightning_evalkit.internals.class_by_name import all_subclasses
from lightning_evalkit.internals.intercepted_calls import carry_out
from lightning_evalkit.internals.step_hooks import HiddenCall, hide_method, step_hooks

# After torch 2.4, the mode behind `set_default_device` has to be the lowest of all.
_DEVICE_MODE_IS_LOWEST = hasattr(_device, "_push_mode")
# Calls that only ask for a shape, a type or the like. They are frequent, and not reported.
_METADATA_CALLS = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point"}


class Operation(NamedTuple):
    """One call of a torch function, or of code whose operations cannot be seen."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    # All tensors among the arguments.
    tensors: list[Tensor]
    # Set for compiled code, TorchScript and attention. `function` and `result` are None if they are unknown.
    is_hidden: bool = False

    @property
    def name(self) -> str:
        """Without underscores, so that `mul`, `mul_` and `__mul__` are one."""
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


Listener = Callable[[Operation], None]


class _ReportingMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # A listener is here once for each time that it was added.
        self.listeners: list[Listener] = []
        self.hooks = ExitStack()
        # Torch takes a mode off the stack while it runs, and puts it back afterwards.
        self._is_running = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        was_running = self._is_running
        self._is_running = True
        try:
            result = carry_out(function, args, kwargs, sys._getframe(1))
            if isinstance(result, Tensor) or getattr(function, "__name__", "") not in _METADATA_CALLS:
                self._report(Operation(function, args, kwargs, result, _tensors_of_call(args, kwargs)))
        finally:
            self._is_running = was_running
        return result

    def install(self, stack: ExitStack) -> None:
        for cls in _classes_with_fast_path():
            hide_method(cls, "forward", stack)
        for cls in (torch.jit.ScriptFunction, torch.ScriptMethod):
            hide_method(cls, "__call__", stack, reports_self=True)
        stack.callback(self.leave_stack)
        if not self._is_running:
            # Below the user's modes, each of which takes the topmost off the stack when it ends.
            modes = [mode for mode in _get_current_function_mode_stack() if mode is not self]
            position = 1 if modes and _has_to_be_lowest(modes[0]) else 0
            _set_modes([*modes[:position], self, *modes[position:]])

    def report_hidden_call(self, call: HiddenCall) -> None:
        if not self._is_running:
            self._report(Operation(call.owner, (), {}, call.result, list(tensors_among(call.arguments)), True))

    def leave_stack(self) -> None:
        _set_modes([mode for mode in _get_current_function_mode_stack() if mode is not self])

    def _report(self, operation: Operation) -> None:
        if torch._C._is_tracing():  # What a listener computes would become a part of the trace.
            return
        with torch._C.DisableTorchFunction():
            for listener in dict.fromkeys(self.listeners):
                with suppress(Exception):  # At worst a tensor is not followed further. The step must go on.
                    listener(operation)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.mode = _ReportingMode()
        self.has_had_default_device = False


_this_thread = _ThisThread()


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Call `listener` after each operation. Several may overlap, and end in any order."""
    mode = _this_thread.mode
    _this_thread.has_had_default_device |= _has_default_device()
    if not mode.listeners and _can_add_a_mode():
        mode.hooks.callback(mode.leave_stack)  # Torch may have put it back while the hooks were away.
        mode.hooks.enter_context(step_hooks(mode.install, mode.report_hidden_call))
    mode.listeners.append(listener)
    try:
        yield
    finally:
        mode.listeners.remove(listener)
        if not mode.listeners:
            mode.hooks.close()


def may_have_default_device() -> bool:
    """As after `torch.set_default_device`, which each step may call anew.

    The reporting then cannot begin in the middle of an operation.
    """
    return _this_thread.has_had_default_device or _has_default_device()


def find_fast_paths_again() -> None:
    """There may be new classes by now."""
    _classes_with_fast_path.cache_clear()


def tensors_among(value: Any) -> Iterator[Tensor]:
    """Those in tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_among(part)


def _tensors_of_call(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments, and those in a list or tuple. This runs for every operation, so it looks no deeper."""
    tensors = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += [part for part in value if isinstance(part, Tensor)]
    return tensors


@cache
def _classes_with_fast_path() -> list[type]:
    """Those whose `forward` leaves its fast path under any mode, as that of torch's attention and its copies does."""
    owners = [cls for cls in all_subclasses(nn.Module) if inspect.isfunction(vars(cls).get("forward"))]
    codes = {cls: getattr(inspect.unwrap(vars(cls)["forward"]), "__code__", None) for cls in owners}
    return [cls for cls, code in codes.items() if code is not None and "has_torch_function" in code.co_names]


def _can_add_a_mode() -> bool:
    """Not while the default device's mode runs, which would return to the stack above ours."""
    if not _has_default_device():
        return True
    code = _device.DeviceContext.__torch_function__.__code__
    running = (frame.f_locals["self"] for frame, _ in walk_stack(sys._getframe()) if frame.f_code is code)
    return not any(map(_has_to_be_lowest, running))


def _has_default_device() -> bool:
    """In any thread."""
    return _device.CURRENT_DEVICE is not None


def _has_to_be_lowest(mode: Any) -> bool:
    """`with torch.device(...)` has a mode of the same class, but takes the topmost off the stack when it ends."""
    is_default_device = isinstance(mode, _device.DeviceContext) and hasattr(mode, "old_device")
    return _DEVICE_MODE_IS_LOWEST and is_default_device and _has_default_device()


def _set_modes(modes: list[Any]) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
