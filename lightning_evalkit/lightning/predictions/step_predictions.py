"""What each source of predictions gives."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor


class FoundInputs(NamedTuple):
    """What the option `inputs` names in one step."""

    values: Any
    # If the step has returned them, their order is that of its predictions. That of the batch may be another.
    are_returned: bool = False
    # Set if they are nowhere.
    error: str | None = None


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
    # Where the step's result has the predictions, as the `preds` option would say it.
    preds_path: str | None = None
    # The step's own tensor, where `target` is a copy. It shows whether the step flattened its labels or selected some.
    original_target: Tensor | None = None
    # Whether these are the cells of a matrix, in the shape `(N, 1, L, 1)`, which may be tokens or labels.
    is_label_matrix: bool = False
    # Not among `extras`, so that they have no say in how the step is read.
    inputs: FoundInputs | None = None

    @property
    def uncopied_target(self) -> Tensor:
        """The step's own tensor, whether or not `target` is a copy of it."""
        return self.target if self.original_target is None else self.original_target


class LossInputs(NamedTuple):
    """What a step passed to one loss function or loss module."""

    # For messages. It prints as `cross_entropy(scores (8, 3), target (8,))`.
    call: object
    step: StepPredictions
    # Whether the loss normalizes over the classes on `class_axis`. Otherwise each score stands for itself.
    class_axis: int | None = None
    # Whether the step may mask this loss in any batch, also if it did not in this one.
    may_be_masked: bool = False
    # About a mask that could not be observed.
    mask_warning: str | None = None


class NoPredictionsError(ValueError):
    """A source has nothing in this step, or more than one candidate. The next source may have the predictions."""
