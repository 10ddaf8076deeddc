"""Lets a module pass for a `torchmetrics.Metric`, the only kind of module that Lightning's `self.log` takes.

That class is abstract, so another class can be registered with it. Lightning has always imported torchmetrics by then.
"""

import inspect
import sys
from typing import Any, ClassVar

from torch import Tensor, nn


class LoggableModule(nn.Module):
    """Has the private attributes that Lightning and torchmetrics' containers read of a metric."""

    # What `self.log` logs for a step.
    _forward_cache: Tensor | None = None
    _computed = None
    # A `MetricCollection` lets metrics with equal states share them. It leaves alone those that list none.
    _defaults: ClassVar[dict[str, Any]] = {}
    _persistent: ClassVar[dict[str, Any]] = {}
    _reductions: ClassVar[dict[str, Any]] = {}

    def _set_step_value(self, value: Tensor | None) -> None:
        vars(self)["_forward_cache"] = value  # `nn.Module.__setattr__` takes microseconds.

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """Those of a `MetricCollection`'s arguments that this metric takes."""
        parameters = inspect.signature(self.forward).parameters
        return {name: value for name, value in kwargs.items() if name in parameters}


def register_with_torchmetrics() -> None:
    """Does nothing until torchmetrics is loaded, so call it again whenever a module may be about to be logged."""
    base = getattr(sys.modules.get("torchmetrics.metric"), "Metric", None)
    if base is not None and not issubclass(LoggableModule, base):
        base.register(LoggableModule)
