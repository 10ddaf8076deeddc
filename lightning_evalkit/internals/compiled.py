"""Looks at what `torch.compile` leaves on modules and functions."""

from typing import Any


def original_module(module: Any) -> Any:
    """The module that was given to `torch.compile`, or `module` itself if it is not compiled."""
    return getattr(module, "_orig_mod", module)


def runs_compiled(module: Any) -> bool:
    """Whether a compiled graph calls this module's children."""
    if original_module(module) is not module or getattr(module, "_compiled_call_impl", None) is not None:
        return True
    owners = [module, *(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))]
    functions = (value for owner in owners for value in vars(owner).values() if callable(value))
    return any(_is_compiled(function) for function in functions)


def has_compiled_step(module: Any) -> bool:
    """Whether the steps of a LightningModule are compiled as a whole."""
    return getattr(module, "_compiler_ctx", None) is not None


def _is_compiled(function: Any) -> bool:
    attributes = getattr(function, "__dict__", {})
    return "_torchdynamo_orig_callable" in attributes and not attributes.get("_torchdynamo_disable")
