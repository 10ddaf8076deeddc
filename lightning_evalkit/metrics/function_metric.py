"""Any function of all targets and probabilities, as a metric."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multilabel, Task
from lightning_evalkit.messages import describe_error
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import AllPredictions, State
from lightning_evalkit.states.probability_sums import float64_scores


class FunctionMetric(Metric):
    """A metric from any function of the whole dataset, such as one of scikit-learn's.

    It is exact under DDP, and has slices and bootstrap intervals. For that, every rank keeps and receives all
    predictions, whatever `max_score_bytes` is, and an interval calls the function 1,000 times. Where a
    `CountMetric` or `MeanMetric` can do the job, it is much cheaper.

    Args:
        fn: `fn(target, probabilities)` gets NumPy arrays in scikit-learn's shapes, and returns one number.
            With two classes both are `(N,)`, and the probability is that of class 1. With more classes they are
            `(N,)` and `(N, C)`. For a multilabel task both are `(N, C)`. Logits are turned into probabilities, and
            ignored rows are left out. If there are weights, `fn` also gets them as `sample_weight`. If it raises,
            the value is NaN, with a warning. The target comes first, as in scikit-learn. A function of labels,
            such as `f1_score`, needs a wrapper that applies a threshold or argmax.
        name: What it is logged and reported as. By default, the function's name.
        higher_is_better: Set it to False for a loss or an error rate. By default it follows scikit-learn's
            convention: False if the function's name ends in "loss" or "error", and otherwise True.
        **options: The options of all metrics that describe the data, such as `task` and `ignore_index`.

    Example:
        >>> from lightning_evalkit import FunctionMetric
        >>> def worst_error(target, probabilities):
        ...     return abs(target - probabilities).max()
        >>> metric = FunctionMetric(worst_error, higher_is_better=False)
        >>> metric(preds=[0.9, 0.25, 0.5], target=[1, 1, 0]).item()
        0.75
    """

    def __init__(
        self, fn: Callable[..., Any], *, name: str | None = None, higher_is_better: bool | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        if not callable(fn):
            raise ValueError(f"fn={fn!r:.80} is not a function. Pass one that takes (target, probabilities).")
        if not _accepts(fn, "target", "probabilities"):
            raise ValueError(
                f"{fn!r:.80} cannot be called as fn(target, probabilities). Set its other arguments with "
                "functools.partial."
            )
        for option in ("threshold", "average", "zero_division"):
            if option in self.options.given():
                raise ValueError(
                    f"{option} has no effect on a FunctionMetric. If the function takes it, pass "
                    f"functools.partial(fn, {option}=...)."
                )
        if not isinstance(higher_is_better, bool | None):
            raise ValueError(f"higher_is_better={higher_is_better!r} must be True or False.")
        self.fn = fn
        self.name = _name_of(fn) if name is None else name
        if higher_is_better is None:
            higher_is_better = not _name_of(fn).endswith(("loss", "error"))
        self.higher_is_better = higher_is_better
        if not isinstance(self.name, str) or self.name in ("", "<lambda>"):
            raise ValueError('This FunctionMetric needs a name to be logged under. Pass name="my_metric".')

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        if input_format.has_weights and not _accepts(self.fn, "target", "probabilities", sample_weight=None):
            raise ValueError(
                f"The batches have weights, but the function of {self.name} has no sample_weight argument, so it "
                "would ignore them. Add that argument, or leave the weights out."
            )
        return (AllPredictions(),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        batch, score_type = states[0]
        valid = batch.valid_mask().reshape(batch.num_rows, -1)
        rows = valid.all(1)
        if (valid.any(1) != rows).any():
            return _no_value("it cannot ignore single labels of a sample, so mask whole samples or remove ignore_index")

        target, probabilities = _scikit_learn_arrays(batch, input_format.task, score_type)
        extra = {} if batch.weights is None else {"sample_weight": batch.weights[rows].astype(float)}
        try:
            # Indexing copies, so the function is free to change its arguments.
            result = self.fn(target[rows], probabilities[rows], **extra)
            if np.ndim(result):
                return _no_value(f"its function returned shape {tuple(np.shape(result))}")
            value = np.array(float(result))
        except Exception as error:
            # A slice or a resample can lack a class, and one metric must not cost the others their values.
            return _no_value(f"its function raised {describe_error(error)}")
        saturated = score_type == "logits" and _is_sure_and_wrong(target[rows], probabilities[rows])
        return MetricValue(value, undefined=Undefined(codes.SATURATED, np.array(saturated)))

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"name={self.name!r}", super().extra_repr()]))


def _scikit_learn_arrays(batch: Batch, task: Task, score_type: str) -> tuple[np.ndarray, np.ndarray]:
    target = batch.target.astype(np.int64)
    probabilities = task.probabilities(float64_scores(batch, task, score_type), score_type).numpy()
    if task.num_classes == 2 and not isinstance(task, Multilabel):
        return target.ravel(), probabilities[:, -1]
    return target, probabilities


def _is_sure_and_wrong(target: np.ndarray, probabilities: np.ndarray) -> bool:
    """Whether a wrong class has a probability of exactly 1, or the right one exactly 0."""
    if target.shape == probabilities.shape:
        return bool((probabilities == 1 - target).any())
    of_truth = arrays.gather(probabilities, target)
    return bool(((of_truth == 0) | ((probabilities.max(1) == 1) & (of_truth < 1))).any())


def _no_value(reason: str) -> MetricValue:
    return MetricValue(np.array(math.nan), undefined=Undefined(codes.FUNCTION_FAILED, np.array(True), reason))


def _name_of(fn: Callable[..., Any]) -> str:
    return _name_of(fn.func) if isinstance(fn, partial) else getattr(fn, "__name__", "")


def _accepts(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # A function written in C may not tell.
        return True
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
