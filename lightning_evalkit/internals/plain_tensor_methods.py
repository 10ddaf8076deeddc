"""Finds the methods of a model that act differently on a subclass of `Tensor`, and so must not get a followed one."""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch._dynamo import config, eval_frame

from lightning_evalkit.internals.compiled import _is_compiled, original_module


def parts_outside_graphs(module: nn.Module) -> Iterator[nn.Module]:
    """The module and its parts, without those inside a part that is compiled as a whole."""
    yield module
    if original_module(module) is module and getattr(module, "_compiled_call_impl", None) is None:
        for child in module.children():
            yield from parts_outside_graphs(child)


def compiled_methods(parts: list[nn.Module]) -> list[tuple[Any, str]]:
    """Each as the object or class that holds it, and its name. For another class of tensor it would compile again."""
    return [(owner, name) for owner, name, method in _methods(parts) if _is_compiled(method)]


def needs_exact_class(parts: list[nn.Module]) -> bool:
    """Whether a method, or a global function that it names, has `type(x) is Tensor`. No subclass can pass that."""
    methods = {inspect.unwrap(method) for _, _, method in _methods(parts)}
    methods = set(filter(inspect.isfunction, methods))
    named = (method.__globals__.get(name) for method in methods for name in method.__code__.co_names)
    return any(_has_is_tensor(function.__code__) for function in (*methods, *filter(inspect.isfunction, named)))


def classes_with_fast_path(classes: set[type]) -> list[type]:
    """Those whose `forward` leaves its fast path for a subclass, as that of torch's attention and its copies does."""
    owners = {base for cls in classes for base in cls.__mro__ if inspect.isfunction(vars(base).get("forward"))}
    codes = {cls: getattr(inspect.unwrap(vars(cls)["forward"]), "__code__", None) for cls in owners}
    return [cls for cls, code in codes.items() if code is not None and "has_torch_function" in code.co_names]


def may_compile_again() -> bool:
    """A compiled function that is no method is not found, and compiles once more. The user may have forbidden that."""
    stance = getattr(getattr(eval_frame, "_stance", None), "stance", "default")
    return stance in ("default", "force_eager") and not config.error_on_recompile


def _methods(parts: list[nn.Module]) -> Iterator[tuple[Any, str, FunctionType]]:
    """Each with its owner and its name, without those of torch's classes."""
    classes = {cls for part in parts for cls in type(part).__mro__ if not cls.__module__.startswith("torch.")}
    owners = {id(owner): owner for owner in (*parts, *classes)}
    for owner in owners.values():
        yield from ((owner, name, value) for name, value in vars(owner).items() if inspect.isfunction(value))


def _has_is_tensor(code: CodeType) -> bool:
    instructions = dis.get_instructions(code) if "Tensor" in code.co_names else ()
    if any(first.argval == "Tensor" and second.opname == "IS_OP" for first, second in pairwise(instructions)):
        return True
    return any(_has_is_tensor(inner) for inner in code.co_consts if isinstance(inner, CodeType))
