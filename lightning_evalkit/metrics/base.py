"""The contract of a metric, and what makes each one a module that works by itself."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.result import NO_SAMPLES, MergedState, SyncResult
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS, Binary, Task
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.internals.movable_module import MovableModule
from lightning_evalkit.internals.torchmetrics_protocol import LoggableModule, register_with_torchmetrics
from lightning_evalkit.messages import warn
from lightning_evalkit.metrics.averaging import NO_SAMPLES_AVERAGE
from lightning_evalkit.metrics.labels import label_indices
from lightning_evalkit.metrics.value import MetricValue, histogram_note, undefined_notes
from lightning_evalkit.options import DEFAULT, MAX_SCORE_BYTES, SAMPLES, SCORING_OPTIONS, Options
from lightning_evalkit.pipeline import Pipeline, PipelineConfig
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import State
from lightning_evalkit.states.counts import SampleCounts
from lightning_evalkit.states.plan import StatePlan

if TYPE_CHECKING:
    from typing_extensions import Self


class _Standalone(NamedTuple):
    """What a metric needs when it is used by itself, outside an `Evaluator`."""

    # A copy for the pipeline to refer to. The original would form a cycle, which delays freeing the scores.
    metric: Metric
    pipeline: Pipeline


class Metric(MovableModule, LoggableModule):
    """A metric is a `name`, a direction, the states that it needs (`required_states`) and a formula (`from_states`).

    Updating, syncing, slices and intervals follow from these four. The states are not buffers: DDP does not
    broadcast them, `half()` does not round them, and checkpoints leave them out.

    In a LightningModule, `self.log("f1", self.f1)` logs the value of the last call for a step, and that of all
    batches for an epoch. Lightning then resets the metric.

    Attributes:
        name: What the metric is logged and reported as.
        higher_is_better: Whether a higher value means a better model.
    """

    name = ""
    higher_is_better = True
    # The attributes that hold a subclass's own constructor arguments.
    _arguments: ClassVar[tuple[str, ...]] = ()
    # Whether only the order of the scores matters, so that integers can serve as scores.
    only_ranks_scores: ClassVar[bool] = False
    # Whether one-hot classes, read as a multilabel task, give another value than the classes themselves.
    differs_for_one_hot: ClassVar[bool] = False

    def __init__(
        self,
        task: str | None = None,
        *,
        num_classes: int | None = None,
        num_labels: int | None = None,
        threshold: float | Sequence[float] | None = None,
        average: str | None = DEFAULT,
        labels: Sequence[int | str] | None = None,
        ignore_index: float | None = None,
        zero_division: float | str = "warn",
        scores: str = "auto",
        class_names: Sequence[str] | Mapping[Any, Any] | None = None,
        class_dim: int | None = None,
        max_score_bytes: int = MAX_SCORE_BYTES,
    ) -> None:
        """Every metric takes these options. Inside an `Evaluator` or `EvalCallback`, it inherits those left out.

        Args:
            task: "binary", "multiclass" or "multilabel". By default the shapes of the first batch tell it.
            num_classes: The number of classes. It is needed only if the predictions are class indices.
            num_labels: The number of labels. Setting it makes the task multilabel.
            threshold: The probability from which a binary or multilabel score is positive, also for logits. One
                number, or one per label. The default is 0.5.
            average: "macro", "micro" or "weighted"; "binary" for the second of two classes; "samples" for the
                mean over samples; None or "none" for one value per class. By default it is "binary" for a binary
                task without `labels`, and otherwise "macro".
            labels: The classes that an average covers, by index or name, as in scikit-learn. All rows still count.
                With `average=None`, `compute` returns the values of these classes, in this order.
            ignore_index: Targets with this value do not count. It is a whole number, or float("nan").
            zero_division: The value of 0/0: 0, 1 or float("nan"). With "warn" it is 0, with a warning.
            scores: "logits" or "probabilities". With "auto" they are logits if any of them is outside 0 to 1.
            class_names: A name for each class, for messages: a list, or a dict between names and indices.
            class_dim: 1 or -1: the dimension of the classes, where the shapes fit both.
            max_score_bytes: The memory for stored scores on each rank. Past it, ranking metrics such as AUROC
                come from histograms, with a warning.
        """
        super().__init__()
        self.options = Options.from_arguments(locals())  # Takes the arguments above by their names.
        self.name = self.name or type(self).__name__.lower()
        self.tuned_thresholds: Thresholds | None = None
        self._standalone_use: _Standalone | None = None
        register_with_torchmetrics()

    # The contract

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        """The states that `from_states` takes. Raises ValueError where the metric has no meaning for the task."""
        raise NotImplementedError

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        """The value, from the merged data of each of `required_states`, which can have leading axes."""
        raise NotImplementedError

    # Use as a module

    def update(self, preds: Any, target: Any, weights: Any = None, *, mask: Any = None) -> None:
        """Add a batch. It does not wait for the device, so `compute` is what reports invalid values.

        Args:
            preds: Logits, probabilities or labels: `(N,)` for a binary task, `(N, C)` for a multiclass or
                multilabel one. More dimensions hold tokens or pixels.
            target: The true classes `(N,)`, or for a multilabel task zeros and ones `(N, C)`. With `class_names`,
                true and predicted classes can be given by name.
            weights: One weight per sample, or one per token or pixel.
            mask: True or 1 where something counts: one value per sample, one per token or pixel, or one per label
                of a multilabel target. What stands in the other places is not checked and changes nothing.

        Example:
            >>> from lightning_evalkit import Recall
            >>> recall = Recall()
            >>> recall.update([0.9, 0.2], [1, 1])
            >>> recall.update([0.8, 0.7], [1, 1])
            >>> recall.compute().item()
            0.75
        """
        pipeline = self._own_pipeline()
        if self._forward_cache is not None:
            self._set_step_value(None)  # It is of an earlier batch.
        try:
            pipeline.update(preds, target, weights, mask=mask)
        except ValueError as error:
            pipeline.raise_or_defer(error, Ranks())

    def compute(self) -> Tensor:
        """The value of all batches since the last `reset`, on all ranks. Under DDP every rank must call it.

        Returns:
            A float64 tensor on the data's device: one number, or one per class with `average=None`.

        Example:
            >>> from lightning_evalkit import Recall
            >>> recall = Recall(average=None)
            >>> recall.update([0.9, 0.2, 0.1], [1, 1, 0])
            >>> recall.compute().tolist()
            [1.0, 0.5]
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.compute)()
        pipeline = self._own_pipeline()
        with np.errstate(all="ignore"):
            synced = pipeline.sync(Ranks(device=pipeline.device))
            if synced is None:
                raise ValueError(NO_SAMPLES)
            synced.whole.check_not_empty()
            metric = self._standalone().metric
            check_whole_samples({self.name: metric}, synced)
            values = {self.name: metric.from_merged(synced.whole)}
        notes = synced.notes | undefined_notes(values, synced.whole.input_format)
        for text in notes.values():
            warn(text)
        if synced.uses_histograms:
            warn(histogram_note(values, self.options.max_score_bytes))
        return _to_tensor(metric._returned(values[self.name], synced.whole.input_format), pipeline.device)

    def forward(self, preds: Any, target: Any, weights: Any = None, *, mask: Any = None) -> Tensor:
        """Add a batch, and return its own value on this rank. Unlike `update`, this waits for the device.

        Args:
            preds: As for `update`.
            target: As for `update`.
            weights: As for `update`.
            mask: As for `update`.

        Returns:
            The value of this batch alone, shaped as by `compute`.

        Example:
            >>> from lightning_evalkit import Recall
            >>> Recall()([0.9, 0.2], [1, 1]).item()
            0.5
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(preds, target, weights, mask=mask)
        batch_pipeline = self._own_pipeline().for_one_batch()
        value = np.array(math.nan)
        try:
            batch_pipeline.update(preds, target, weights, mask=mask)
            with np.errstate(all="ignore"):
                synced = batch_pipeline.sync(Ranks.alone())
                if synced is not None:
                    value = self._standalone().metric._value_of_batch(synced)
        except ValueError as error:
            self._own_pipeline().raise_or_defer(error, Ranks())
            warn(f"{error} This batch's value is NaN, and compute() will raise on all ranks.")
        else:
            self.update(preds, target, weights, mask=mask)
            if synced is not None and codes.LOOKS_ONE_HOT in synced.notes:
                warn(synced.notes[codes.LOOKS_ONE_HOT])
        step_value = _to_tensor(value, batch_pipeline.device)
        self._set_step_value(step_value.clone())
        return step_value

    def reset(self) -> None:
        """Forget all batches. Call it between epochs.

        Example:
            >>> from lightning_evalkit import Recall
            >>> recall = Recall()
            >>> recall.update([0.1], [1])
            >>> recall.reset()
            >>> recall.update([0.9], [1])
            >>> recall.compute().item()
            1.0
        """
        self._own_pipeline().reset()
        self._set_step_value(None)

    def clone(self) -> Self:
        """Make an independent copy, for example for another stage.

        Returns:
            A metric with the same options, and with the batches so far.

        Example:
            >>> from lightning_evalkit import Recall
            >>> train_recall = Recall(threshold=0.3)
            >>> val_recall = train_recall.clone()
            >>> val_recall([0.4, 0.2], [1, 1]).item()
            0.5
        """
        return copy.deepcopy(self)

    @property
    def device(self) -> torch.device:
        """Where the states are. They follow the data, and `to`.

        Example:
            >>> from lightning_evalkit import Recall
            >>> Recall().device
            device(type='cpu')
        """
        return self._state_device()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.constructor_arguments().items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_from_first_release(state) if "_analyses" in state else state)
        register_with_torchmetrics()

    def _state_device(self) -> torch.device:
        return self._own_pipeline().device or arrays.CPU

    def _move_states(self, device: torch.device) -> None:
        register_with_torchmetrics()  # A Trainer moves its module before it runs a step.
        pipeline = self._own_pipeline()
        # Lightning moves a logged metric in every step, to where it already is. That must not empty its buffer.
        if device != pipeline.device:
            pipeline.move(device)

    def _own_pipeline(self) -> Pipeline:
        return self._standalone().pipeline

    def _standalone(self) -> _Standalone:
        # Made on first use, when a subclass has set its arguments.
        if self._standalone_use is None:
            metric = self.with_defaults(Options())
            settings = metric_settings({self.name: metric}) | {"max_score_bytes": repr(self.options.max_score_bytes)}
            config = PipelineConfig(
                self.options, metric._plan_states, settings, self.only_ranks_scores, self.differs_for_one_hot
            )
            self._standalone_use = _Standalone(metric, Pipeline(config))
        return self._standalone_use

    def _plan_states(self, input_format: InputFormat) -> StatePlan:
        if self.options.labels and not self.averages_classes(input_format.task):
            raise ValueError(
                f"{self.name} is no average over the classes of a {input_format.task.name} task, so labels has no "
                "effect on it. Remove labels. To leave out rows, give a mask."
            )
        return StatePlan(shared_states({self.name: self}, input_format))

    def _returned(self, result: MetricValue, input_format: InputFormat) -> np.ndarray:
        """What `compute` returns of the result."""
        if result.value is not None:
            return result.value
        per_class = np.asarray(result.per_class)
        listed_classes = self.listed_classes(input_format)
        return per_class if listed_classes is None else per_class[..., list(listed_classes)]

    def _value_of_batch(self, synced: SyncResult) -> np.ndarray:
        input_format = synced.whole.input_format
        value = self._returned(self.from_merged(synced.whole), input_format)
        try:
            check_whole_samples({self.name: self}, synced)
        except ValueError as error:
            # No error, as one batch of a valid dataset can have sentences of a single word.
            warn(f"{error} This batch's value is NaN.")
            return np.full_like(value, math.nan)
        return value

    # For the rest of the package

    def from_merged(self, merged: MergedState) -> MetricValue:
        """`from_states` on the states of a sync."""
        states = [merged.states[state] for state in self.required_states(merged.input_format)]
        return self.from_states(merged.input_format, *states)

    def with_defaults(self, defaults: Options, tuned_thresholds: Thresholds | None = None) -> Metric:
        """A copy without data, which takes the options that were left out here from `defaults`."""
        metric = copy.copy(self)
        metric._standalone_use = None
        metric.options = replace(self.options, **(defaults.given() | self.options.given()))
        has_fixed_threshold = self.options.threshold is not None and self.tuned_thresholds is None
        if tuned_thresholds is not None and not has_fixed_threshold:
            metric.tuned_thresholds = tuned_thresholds
        return metric

    def own_arguments(self) -> dict[str, Any]:
        """The arguments that this metric has beyond the options of all metrics, such as `beta`."""
        return {name: getattr(self, name) for name in self._arguments}

    def constructor_arguments(self) -> dict[str, Any]:
        """The arguments that would make this metric again."""
        return self.own_arguments() | self.options.given()

    def thresholds_for(self, input_format: InputFormat) -> Thresholds | None:
        """None where the predictions need none."""
        if not input_format.needs_threshold:
            return None
        return self.tuned_thresholds or Thresholds.at(self.options.threshold)

    def average_for(self, task: Task) -> str | None:
        """The `average` option, with its default filled in."""
        if self.options.average == "binary":
            return POSITIVE_CLASS
        return self.default_average(task) if self.options.average == DEFAULT else self.options.average

    def default_average(self, task: Task) -> str:
        return "macro" if self.options.labels else task.default_average

    def averages_classes(self, task: Task) -> bool:
        """Whether it has a value for each class, so that `average` and `labels` apply."""
        return False

    def per_class_names(self, input_format: InputFormat) -> list[str]:
        """What the entries of `MetricValue.per_class` are called."""
        return input_format.class_names()

    def listed_classes(self, input_format: InputFormat) -> tuple[int, ...] | None:
        """The `labels` option, as indices into `MetricValue.per_class`. Raises if it does not fit the data."""
        if self.options.labels is None:
            return None
        return label_indices(self.options.labels, tuple(input_format.class_names()), input_format.ignored_class)

    def covered_classes(self, input_format: InputFormat) -> np.ndarray:
        """A mask of the entries of `MetricValue.per_class` that the average covers, whether or not they occur."""
        task = input_format.task
        average = self.average_for(task)
        listed_classes = self.listed_classes(input_format)
        scores_positives = average == SAMPLES and isinstance(task, Binary) and listed_classes is None
        if average == POSITIVE_CLASS or scores_positives:
            if listed_classes is not None and 1 not in listed_classes:
                raise ValueError(
                    f"{self.name} is of the positive class {input_format.class_names()[1]!r} here, but labels leaves "
                    "that class out. Add it, or set labels only on the metrics that average over classes."
                )
            return np.array([False, True])
        if listed_classes is None:
            return input_format.counted_classes()
        covered = np.zeros(task.num_classes, bool)
        covered[list(listed_classes)] = True
        return covered

    def with_options(self, **changes: Any) -> Metric:
        """A copy without data and with these options changed, such as `labels=None`. They are not checked."""
        metric = self.with_defaults(Options())
        metric.options = replace(self.options, **changes)
        return metric

    @property
    def is_mean_over_samples(self) -> bool:
        """Whether each sample has a score of its own. `sample_means` then gives the variance of their mean."""
        return False

    def needs_whole_samples(self, task: Task) -> bool:
        """Whether it has a meaning only if each sample comes with its tokens or pixels."""
        return False


def check_whole_samples(metrics: Mapping[str, Metric], synced: SyncResult) -> None:
    """Raise if a metric of images or sequences got single pixels or tokens. Only a whole pass can show that."""
    if synced.multi_row and not synced.flattened:
        return
    input_format = synced.whole.input_format
    names = [name for name, metric in metrics.items() if metric.needs_whole_samples(input_format.task)]
    if not names:
        return
    cause = "each sample has a single row"
    if synced.flattened:
        cause = "the loader's samples were flattened, cut into pieces or moved off the first axis"
    advice = "Pass (N, C, H, W) and (N, H, W) for images, or (B, T, C) and (B, T) for tokens, without flattening them."
    if input_format.task.uses_threshold:
        advice = "Pass both as (N, H, W) or (N, pixels), with task='binary', or as (N, labels, H, W)."
    raise ValueError(
        f"Cannot compute {' or '.join(names)}, which must see each image or sequence whole: {cause}. {advice}"
    )


def supported_metrics(
    metrics: Mapping[str, Metric], input_format: InputFormat
) -> tuple[dict[str, Metric], dict[str, str]]:
    """The metrics that this data can give, and warnings about the others. Raises if it can give none."""
    supported = {}
    names_by_reason: dict[str, list[str]] = {}
    for name, metric in metrics.items():
        reasons = [state.unsupported_reason(input_format) for state in metric.required_states(input_format)]
        reason = next(filter(None, reasons), None)
        if _lacks_samples_average(metric, input_format.task):
            reason = NO_SAMPLES_AVERAGE
        if reason is None:
            supported[name] = metric
        else:
            names_by_reason.setdefault(reason, []).append(name)
    notes = {
        codes.missing_metric(names[0]): f"Cannot compute {' or '.join(names)}: {reason}."
        for reason, names in names_by_reason.items()
    }
    if not supported:
        raise ValueError(" ".join(notes.values()))
    return supported, notes


def _lacks_samples_average(metric: Metric, task: Task) -> bool:
    return metric.average_for(task) == SAMPLES and metric.averages_classes(task) and not metric.is_mean_over_samples


def shared_states(metrics: Mapping[str, Metric], input_format: InputFormat) -> tuple[State, ...]:
    """The states that the supported metrics need, each once."""
    task = input_format.task
    states: list[State] = [SampleCounts()]
    for metric in supported_metrics(metrics, input_format)[0].values():
        metric.options.check_against(task.name, task.num_classes)
        if metric.averages_classes(task):
            metric.covered_classes(input_format)  # Raises now if `labels` does not fit.
        states += metric.required_states(input_format)
    return tuple(dict.fromkeys(states))


def metric_settings(metrics: Mapping[str, Metric]) -> dict[str, str]:
    """What must be equal on all ranks, also on one without data. The input format holds the other options."""
    settings = {"the metrics": repr(list(metrics))}
    for name, metric in metrics.items():
        scoring = {option: value for option, value in metric.options.given().items() if option in SCORING_OPTIONS}
        settings[f"the options of {name}"] = f"{type(metric).__name__}({metric.own_arguments() | scoring})"
    return settings


def _from_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a metric that it pickled, in today's form."""
    state = dict(state)
    state["options"] = replace(state["options"], max_score_bytes=state.pop("_analyses").max_score_bytes)
    tuned = state.pop("_tuned")
    state["tuned_thresholds"] = None if tuned is None else Thresholds(*tuned.pickled_arguments)
    state["_standalone_use"] = None
    if getattr(state.pop("_accumulator"), "layout", None) is not None:
        warn(
            f"The metric {state['name']} was pickled by an older release of lightning-evalkit, and is loaded without "
            "the batches that it held. Update it again before you call compute()."
        )
    return state


def _to_tensor(value: np.ndarray, device: torch.device | None) -> Tensor:
    device = device or arrays.CPU
    tensor = torch.from_numpy(np.array(value))
    if tensor.is_floating_point() and not arrays.has_float64(device):
        tensor = tensor.float()
    return arrays.with_fallback(lambda: tensor.to(device), lambda: tensor)
