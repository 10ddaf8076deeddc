"""Looks inside the wrapper that `torch.compile` puts around a module."""

from typing import Any


def original_module(module: Any) -> Any:
    """The module that was given to `torch.compile`, or `module` itself if it is not compiled."""
    return getattr(module, "_orig_mod", module)
