"""Takes the predictions and the target from what a step passes to a torchmetrics classification object.

torchmetrics is never imported. Its objects are recognized by the modules that their classes come from.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_evalkit.batches.contents import is_readable
from lightning_evalkit.internals.class_by_name import is_a
from lightning_evalkit.internals.lazy_copy import copy_on_write
from lightning_evalkit.internals.tensors import plain
from lightning_evalkit.internals.watched_methods import watch_method
from lightning_evalkit.lightning.predictions.same_tensors import nearly_same_values, same_values
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, NoPredictionsError, StepPredictions

_PACKAGE = "torchmetrics.classification"
_TASKS = ("Binary", "Multiclass", "Multilabel")
_MAX_DEPTH_OF_CONTAINERS = 2


class _Update(NamedTuple):
    preds: Tensor
    target: Tensor
    # The step's own tensors, of which the others are copies.
    originals: tuple[Tensor, Tensor]


def find_metrics(module: nn.Module) -> dict[str, nn.Module]:
    """The classification metrics inside a module, by name. Also those that it keeps in a plain dict or list."""
    found = {name: child for name, child in module.named_modules() if _task_of(child)}
    for name, value in vars(module).items():
        if not name.startswith("_"):
            found |= {path: metric for path, metric in _in_containers(name, value) if _task_of(metric)}
    # A BootStrapper gives its copies of a metric random draws of the rows.
    resampled = {id(inner) for part in module.modules() if is_a(part, "BootStrapper") for inner in part.modules()}
    return {name: metric for name, metric in found.items() if id(metric) not in resampled}


class MetricCalls:
    """The updates that one step gives to `metrics`. The watching ends with `stack`."""

    def __init__(self, metrics: Mapping[str, nn.Module], stack: ExitStack) -> None:
        self._metrics = metrics
        self._updates: dict[str, list[_Update]] = {}
        for name, metric in metrics.items():
            # Calling a metric ends in its `update` too.
            if "update" in vars(metric):
                stack.enter_context(watch_method(metric, "update", partial(self._record, name)))

    def move_to_host(self) -> None:
        self._updates = {
            name: [update._replace(preds=update.preds.cpu(), target=update.target.cpu()) for update in updates]
            for name, updates in self._updates.items()
        }

    def candidates(self) -> dict[str, StepPredictions]:
        """What each metric got in this step."""
        return {name: self._read(name, updates) for name, updates in self._updates.items()}

    def as_losses(self) -> list[LossInputs]:
        """The calls in the form of a loss's, with which other predictions can be compared."""
        calls = []
        for name, step in self.candidates().items():
            class_axis = 1 if step.preds.ndim > step.target.ndim else None
            call = _describe(name, self._metrics[name], step)
            calls.append(LossInputs(call, step, class_axis))
        return calls

    def take(self, check_values: bool) -> StepPredictions | None:
        """Raises if the metrics got the predictions of several heads.

        Where one got labels and another scores, this gives the labels. The scores count only if they predict them.
        """
        candidates = self.candidates()
        if not candidates:
            return None
        chosen = max(candidates.values(), key=lambda step: (not step.preds.is_floating_point(), step.preds.numel()))
        if all(_is_same_head(*pair, check_values) for pair in combinations(candidates.values(), 2)):
            return chosen
        calls = [f"  {_describe(name, self._metrics[name], step)}" for name, step in candidates.items()]
        raise NoPredictionsError("\n".join(["It gave different predictions or targets to its metrics:", *calls]))

    def _record(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(("preds", "target"), args, strict=False)) | kwargs
        preds = arguments["preds"]
        target = arguments["target"]
        if not (is_readable(preds) and is_readable(target)):
            return
        updates = self._updates.setdefault(name, [])
        # Some metrics update themselves twice when they are called.
        if updates and updates[-1].originals[0] is preds and updates[-1].originals[1] is target:
            return
        updates.append(_Update(copy_on_write(plain(preds)), plain(target).clone(), (preds, target)))

    def _read(self, name: str, updates: list[_Update]) -> StepPredictions:
        metric = self._metrics[name]
        preds = [torch.atleast_1d(update.preds) for update in updates]
        targets = [torch.atleast_1d(update.target) for update in updates]
        if len({tensor.shape[1:] for tensor in preds}) > 1:
            raise NoPredictionsError(f"It updated {name} several times, with predictions of different shapes.")
        if len({id(update.originals[1]) for update in updates}) < len(updates):
            raise NoPredictionsError(f"It updated {name} several times, with other predictions for the same target.")
        # A step that updates a metric for each part of its batch evaluates all the parts.
        step = StepPredictions(_joined(preds), _joined(targets), _options_of(metric, preds[0], targets[0]))
        step = step._replace(original_target=updates[0].originals[1])
        call = _describe(name, metric, step)
        return step._replace(description=f"The step returned no predictions, so they are taken from its metric {call}.")


def _task_of(module: Any) -> str | None:
    """ "binary", "multiclass" or "multilabel". None for anything but a classification metric of torchmetrics."""
    names = [cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith(_PACKAGE)]
    return next((task.lower() for name in names for task in _TASKS if name.startswith(task)), None)


def _in_containers(path: str, value: Any, depth: int = _MAX_DEPTH_OF_CONTAINERS) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield from value.named_modules(prefix=path)
    elif depth and type(value) in (dict, list, tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, part in items:
            if not isinstance(part, nn.Module | dict | list | tuple):
                return  # A container of data, which may be long.
            yield from _in_containers(f"{path}.{key}", part, depth - 1)


def _options_of(metric: Any, preds: Tensor, target: Tensor) -> dict[str, Any]:
    """What the metric says about the data. Its threshold and average are its own affair."""
    task = _task_of(metric)
    options: dict[str, Any] = {}
    if getattr(metric, "ignore_index", None) is not None:
        options["ignore_index"] = metric.ignore_index
    if task != "multiclass":
        options["task"] = task
    elif preds.ndim == target.ndim and getattr(metric, "num_classes", None):
        options["num_classes"] = metric.num_classes
    has_class_axis = task == "multilabel" or preds.ndim > target.ndim
    if has_class_axis and preds.ndim > 2:
        options["class_dim"] = 1
    return options


def _is_same_head(chosen: StepPredictions, other: StepPredictions, check_values: bool) -> bool:
    """One metric may get the logits, another their softmax, and a third their argmax."""
    if chosen.target.numel() != other.target.numel():
        return False
    if not check_values:
        return True
    if not same_values(chosen.target, other.target):
        return False
    if chosen.preds.shape != other.preds.shape or chosen.preds.is_floating_point() != other.preds.is_floating_point():
        return True
    if same_values(chosen.preds, other.preds):
        return True
    if not chosen.preds.is_floating_point():
        return False
    return _are_logits_of(chosen.preds, other.preds) or _are_logits_of(other.preds, chosen.preds)


def _are_logits_of(logits: Tensor, other: Tensor) -> bool:
    logits = logits.float()
    forms = [logits.sigmoid(), (logits > 0).float(), (logits > 0.5).float()]
    if logits.ndim > 1:
        forms += [logits.softmax(1), logits.log_softmax(1)]
    return any(nearly_same_values(other, form) for form in forms)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _describe(name: str, metric: nn.Module, step: StepPredictions) -> str:
    return f"{name}: {type(metric).__name__}(preds {tuple(step.preds.shape)}, target {tuple(step.target.shape)})"
