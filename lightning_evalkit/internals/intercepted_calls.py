"""Carries out a call that torch has handed to a `TorchFunctionMode`, just as it would have run without the mode.

To call the function that the mode is given is not enough. Torch looks it up by name, so a wrapper that a library has
put in its place would run twice. And some functions hand over only a part of their arguments: on torch 2.13,
`F.l1_loss` leaves out its `weight`.
"""

from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CellType, FrameType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

# The Python functions of these do nothing but look at their arguments before they hand a call over.
_PLAIN_MODULES = {"torch.nn.functional", "torch.nn.init", "torch.functional", "torch._tensor"}
_BUILT_IN_METHODS = (MethodDescriptorType, WrapperDescriptorType)


def carry_out(function: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
    """`caller` is the frame that called the mode."""
    if caller.f_code is not handle_torch_function.__code__:
        return _built_in_version(function)(*args, **kwargs)
    interrupted = caller.f_back
    if interrupted is not None and interrupted.f_globals.get("__name__") in _PLAIN_MODULES:
        return _run_again(_whole_call(interrupted))
    return function(*args, **kwargs)


def _built_in_version(function: Any) -> Any:
    """For a call that came from C++: the method of `Tensor` that this function has replaced, or else itself."""
    if type(function) is FunctionType:
        for name, method in vars(Tensor).items():
            built_in = getattr(torch._C.TensorBase, name, None) if method is function else None
            if isinstance(built_in, _BUILT_IN_METHODS):
                return built_in
    return function


def _whole_call(frame: FrameType) -> FrameType:
    """The frame whose result the mode has to give.

    On older torch, `torch.unique` hands a call over from a helper, which has three results where it has one.
    """
    caller = frame.f_back
    if caller is None or caller.f_globals is not frame.f_globals:
        return frame
    is_private = caller.f_code.co_name.startswith("_") and not caller.f_code.co_name.startswith("__")
    return caller if is_private and "has_torch_function_unary" in caller.f_code.co_names else frame


def _run_again(frame: FrameType) -> Any:
    """Call the frame's own code, with the frame's own arguments."""
    code = frame.f_code
    values = frame.f_locals
    names = iter(code.co_varnames)
    args = [values[next(names)] for _ in range(code.co_argcount)]
    kwargs = {name: values[name] for name in (next(names) for _ in range(code.co_kwonlyargcount))}
    if code.co_flags & CO_VARARGS:
        args += values[next(names)]
    if code.co_flags & CO_VARKEYWORDS:
        kwargs |= values[next(names)]
    closure = tuple(CellType(values[name]) for name in code.co_freevars)
    return FunctionType(code, frame.f_globals, closure=closure)(*args, **kwargs)
