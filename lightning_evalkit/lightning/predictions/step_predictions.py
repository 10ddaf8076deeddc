"""What each source of predictions gives."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor


class StepPredictions(NamedTuple):
    """The predictions and the target of one step."""

    preds: Tensor
    target: Tensor
    # What the returned key or the loss shows about them, as `Evaluator` options.
    inferred_options: dict[str, Any]
    # How they were found, if the user should be told once.
    description: str | None = None
    # A likely mistake in the step. It is repeated on every step for as long as it holds.
    warning: str | None = None
    # The other arguments of `Evaluator.update`, by their names.
    extras: Mapping[str, Any] = MappingProxyType({})
