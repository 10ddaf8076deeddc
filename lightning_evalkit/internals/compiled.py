"""Looks at what `torch.compile` leaves on modules and functions."""

import inspect
from collections.abc import Iterator
from typing import Any


def original_module(module: Any) -> Any:
    """The module that was given to `torch.compile`, or `module` itself if it is not compiled."""
    return getattr(module, "_orig_mod", module)


def has_compiled_step(module: Any) -> bool:
    """Whether the steps of a LightningModule are compiled as a whole."""
    return getattr(module, "_compiler_ctx", None) is not None


def compiled_methods(module: Any) -> list[tuple[Any, str]]:
    """Those of the module and its parts, each as the object or class that holds it, and its name."""
    parts = list(_parts_outside_graphs(module))
    classes = {cls for part in parts for cls in type(part).__mro__ if not cls.__module__.startswith("torch.")}
    owners = {id(owner): owner for owner in (*parts, *classes)}
    attributes = ((owner, name, value) for owner in owners.values() for name, value in vars(owner).items())
    return [(owner, name) for owner, name, value in attributes if inspect.isfunction(value) and _is_compiled(value)]


def _parts_outside_graphs(module: Any) -> Iterator[Any]:
    """The module and its parts, without those inside a part that is compiled as a whole."""
    yield module
    if original_module(module) is module and getattr(module, "_compiled_call_impl", None) is None:
        for child in module.children():
            yield from _parts_outside_graphs(child)


def _is_compiled(function: Any) -> bool:
    attributes = getattr(function, "__dict__", {})
    return "_torchdynamo_orig_callable" in attributes and not attributes.get("_torchdynamo_disable")
