"""Chooses where a loader's predictions come from. The first of these that has them is used:

1. `extract`, or what the `preds` and `target` options name;
2. what the step returns;
3. what it passes to a cross-entropy, NLL or BCE loss of torch;
4. what it returns under less usual keys, such as `y_hat`;
5. what it passes to a torchmetrics classification object;
6. what it passes to a loss module.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.lightning.predictions import named_values, returned
from lightning_evalkit.lightning.predictions.lookups import (
    FROM_LOSS,
    Lookups,
    Places,
    as_option,
    describe_paths,
    look_up,
)
from lightning_evalkit.lightning.predictions.losses.loss_module_reader import LossModuleReader
from lightning_evalkit.lightning.predictions.losses.torch_losses import LossCapture, NoLossError
from lightning_evalkit.lightning.predictions.same_tensors import is_reading_step, same_values
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, NoPredictionsError, StepPredictions
from lightning_evalkit.lightning.predictions.step_watcher import StepWatcher, Watch
from lightning_evalkit.lightning.predictions.suggestions import suggest
from lightning_evalkit.messages import listed

# How many steps may skip their batch before any has given predictions.
MAX_EMPTY_STEPS = 32
_NOTHING_CALLED = (
    "It called no cross-entropy, NLL or BCE loss of torch, no torchmetrics classification object and no loss module. "
    "(EvalCallback cannot see a loss in TorchScript, in another thread, or in some graphs that were compiled before it "
    "ran. For those, call torch.compiler.reset(). In a compiled step it sees torch's losses only.)"
)


class Origin(Enum):
    RETURNED = auto()
    TORCH_LOSS = auto()
    OTHER_KEYS = auto()
    METRIC = auto()
    LOSS_MODULE = auto()
    # `preds` names the predictions, and the target is that of a loss or a metric.
    NAMED_PREDS = auto()


# What each step has to be watched for, once the origin is known.
_WATCHED = {
    Origin.RETURNED: Watch.NOTHING,
    Origin.TORCH_LOSS: Watch.TORCH_LOSSES,
    Origin.OTHER_KEYS: Watch.NOTHING,
    Origin.METRIC: Watch.METRICS,
    Origin.LOSS_MODULE: Watch.LOSSES,
    Origin.NAMED_PREDS: Watch.LOSSES | Watch.METRICS,
}
FROM_A_LOSS = (Origin.TORCH_LOSS, Origin.LOSS_MODULE)


class _Step(NamedTuple):
    """What Lightning and `extract` say about one step."""

    outputs: Any
    # That of `extract`, or else `outputs`.
    result: Any
    batch: Any
    num_samples: int | None
    # What the `preds` and `target` options name.
    named_preds: Tensor | None
    named_target: Tensor | None


class SourceChooser:
    """Finds the predictions of one loader's steps. It tries all sources until one has them, and then stays with it."""

    def __init__(self, options: CallbackOptions, lookups: Lookups) -> None:
        self._extract = options.extract
        self._lookups = lookups
        self._given = options.given()
        self._picks_a_loss = options.loss is not None
        self._uses_loss_only = lookups.preds == FROM_LOSS
        self.preds_path = None if self._uses_loss_only else lookups.preds
        torch_losses = LossCapture(options.loss, lookups.target is None, lookups.looks_for_mask)
        self.watcher = StepWatcher(torch_losses, self.preds_path)
        self._loss_modules = LossModuleReader(self._given.get("task"), lookups.looks_for_mask)
        self._later_sources = {
            Origin.NAMED_PREDS: self._target_of_calls,
            Origin.TORCH_LOSS: self._from_torch_loss,
            Origin.OTHER_KEYS: self._from_other_keys,
            Origin.METRIC: self._from_metric,
            Origin.LOSS_MODULE: self._from_loss_module,
        }
        # None until a step has given predictions.
        self.origin: Origin | None = None
        # The caller counts them, because it reads the plainest steps itself.
        self.num_steps = 0
        # Whether the losses get the named predictions in their order or transposed.
        self._order_of_named_preds: str | None = None
        # Set while all steps so far have given nothing.
        self.no_predictions_error: str | None = None
        # About a likely mistake that shows in the choice of the source.
        self.warning: str | None = None

    def what_to_watch(self, compares_with_losses: bool) -> Watch:
        """`compares_with_losses`: whether the losses are needed also where the predictions come from elsewhere."""
        if self._extract is not None:
            return Watch.NOTHING
        if self.origin is None:
            return Watch.EVERYTHING
        if self.origin not in FROM_A_LOSS and compares_with_losses:
            metrics = Watch.NOTHING if self.preds_path is None else Watch.METRICS
            return _WATCHED[self.origin] | Watch.LOSSES | metrics
        return _WATCHED[self.origin]

    def stay_with(self, origin: Origin) -> None:
        """Call this once for the first step that had predictions."""
        self.origin = origin
        self.no_predictions_error = None
        if origin not in (Origin.LOSS_MODULE, Origin.NAMED_PREDS):
            self.watcher.watch_only_called_losses()

    def find(
        self, outputs: Any, result: Any, places: Places, num_samples: int | None
    ) -> tuple[StepPredictions | None, Origin]:
        """Try the sources in their order. Returns None for a step that skipped its batch."""
        preds = self._named_preds(places)
        if self.preds_path is not None and preds is None:
            self._skip_or_raise(outputs, places.batch, self._missing_preds_error(result), may_have_skipped=True)
            return None, Origin.RETURNED
        target = None
        if self._lookups.target is not None:
            target = returned.as_tensor("target", places.find("target", self._lookups.target))
        step = _Step(outputs, result, places.batch, num_samples, preds, target)

        problems: list[NoPredictionsError] = []
        for origin, find in self._sources():
            try:
                found = find(step)
            except NoPredictionsError as problem:
                problems.append(problem)
                continue
            if found is not None:
                return named_values.with_named_target(found, target, places.batch), origin

        if self._extract is not None or self.origin in (Origin.RETURNED, Origin.OTHER_KEYS):
            if returned.is_empty(result):
                return None, Origin.RETURNED
            raise ValueError(returned.wrong_result_error(result, "The step" if self._extract is None else "extract"))
        reasons = [str(problem) for problem in problems if not isinstance(problem, NoLossError)]
        lacking = "no predictions" if preds is None else "no target"
        text = "\n".join([f"The step returned {lacking}: it returned {returned.describe(outputs)}.", *reasons])
        if not reasons:
            text = f"{text} {_NOTHING_CALLED}"
        self._skip_or_raise(outputs, places.batch, text, may_have_skipped=not reasons)
        return None, Origin.RETURNED

    def _sources(self) -> list[tuple[Origin, Callable[[_Step], StepPredictions | None]]]:
        sources: list[tuple[Origin, Callable[[_Step], StepPredictions | None]]] = []
        if not self._uses_loss_only:
            sources.append((Origin.RETURNED, self._from_result))
        if self.origin is Origin.RETURNED and self._extract is None:
            return sources
        if self._extract is not None:
            origins = [Origin.OTHER_KEYS]
        elif self.origin is not None:
            origins = [self.origin]
        elif self.preds_path is not None:
            origins = [Origin.OTHER_KEYS, Origin.NAMED_PREDS]
        elif self._picks_a_loss:
            origins = [Origin.TORCH_LOSS]
        elif self._uses_loss_only:
            origins = list(FROM_A_LOSS)
        else:
            origins = [Origin.TORCH_LOSS, Origin.OTHER_KEYS, Origin.METRIC, Origin.LOSS_MODULE]
        return sources + [(origin, self._later_sources[origin]) for origin in origins]

    # The sources. Each returns None, or raises NoPredictionsError, if the next one should be tried.

    def _from_result(self, step: _Step) -> StepPredictions | None:
        if step.named_preds is not None or step.named_target is not None:
            found = returned.complete(step.result, step.named_preds, step.named_target, self.preds_path)
        else:
            expected = self._extract is not None or self.origin is Origin.RETURNED
            found = returned.find_predictions(step.result, step.batch, step.num_samples, expected)
        if found is not None and self.origin is None and self._extract is None and step.named_target is None:
            returned.check_single_target(step.result)
        return found

    def _from_other_keys(self, step: _Step) -> StepPredictions | None:
        found = returned.complete(step.result, step.named_preds, step.named_target, self.preds_path, any_key=True)
        if found is not None and self.origin is None and step.named_target is None:
            returned.check_single_target(step.result, any_key=True)
        return found

    def _from_torch_loss(self, step: _Step) -> StepPredictions | None:
        found = self.watcher.torch_losses.take(step.batch)
        if self.origin is not None or step.named_target is not None:
            return found
        # A BCE is never multiclass. A loss module that calls it may have got the classes.
        if self._given.get("task") == "multiclass" and found.target.numel() == found.preds.numel():
            return None if self._from_loss_module(step) else found
        self.warning = self._loss_modules.one_hot_warning(self.watcher.loss_module_calls, found)
        return found

    def _from_metric(self, step: _Step) -> StepPredictions | None:
        calls = self.watcher.metric_calls
        return None if calls is None else calls.take(self._reads_values)

    def _from_loss_module(self, step: _Step) -> StepPredictions | None:
        watcher = self.watcher
        num_torch_losses = watcher.torch_losses.count()
        return self._loss_modules.take(watcher.loss_module_calls, step.batch, self._reads_values, num_torch_losses)

    def _target_of_calls(self, step: _Step) -> StepPredictions | None:
        """The named predictions, with the one target of the step's losses and metrics that fits them."""
        preds = step.named_preds
        assert preds is not None
        calls = self.calls_beside(Origin.NAMED_PREDS, step.batch)
        calls = [call for call in calls if call.step.preds.numel() == preds.numel()] or calls
        if self._reads_values:
            orders = [named_values.order_of_scores(preds, call) for call in calls]
            self._order_of_named_preds = next(filter(None, orders), self._order_of_named_preds)
        fitted = [named_values.target_for(preds, call.step.target, self._order_of_named_preds) for call in calls]
        targets = [target for target in fitted if target is not None]
        if not targets:
            return None
        if self._reads_values and not all(same_values(targets[0], other) for other in targets[1:]):
            raise NoPredictionsError("Its losses and metrics have several targets that would fit.")
        return returned.complete(None, preds, targets[0], self.preds_path)

    # Shared by the sources

    @property
    def _reads_values(self) -> bool:
        return self.origin is None or is_reading_step(self.num_steps)

    def calls_beside(self, origin: Origin, batch: Any) -> list[LossInputs]:
        """The step's losses. Its metrics too, if the user named the predictions or a metric got their labels."""
        watcher = self.watcher
        calls = watcher.torch_losses.take_all(batch)
        calls += self._loss_modules.take_all(watcher.loss_module_calls, batch, self._reads_values)
        if watcher.metric_calls is None or (self.preds_path is None and origin is not Origin.METRIC):
            return calls
        with suppress(NoPredictionsError):
            of_metrics = watcher.metric_calls.as_losses()
            calls += [call for call in of_metrics if origin is not Origin.METRIC or call.step.preds.is_floating_point()]
        return calls

    def _named_preds(self, places: Places) -> Tensor | None:
        if self.preds_path is None:
            return None
        for result in places.results:
            value = look_up(result, self.preds_path)
            if value is not None:
                return returned.as_tensor("preds", value)
        output = self.watcher.submodule_output
        return None if output is None else output.take()

    def _missing_preds_error(self, result: Any) -> str:
        assert self.preds_path is not None
        option = as_option("preds", self.preds_path)
        output = self.watcher.submodule_output
        if output is not None and output.submodule is not None:
            return (
                f"The step did not call the submodule of {option}, or that could not be seen: as when it calls "
                "`forward` directly, or the submodule is TorchScript. If it is in a graph that was compiled before, "
                "call torch.compiler.reset() first."
            )
        return (
            f"{option} is neither in the step's result nor a submodule. The result has {describe_paths(result)}, and "
            f"the submodules are {listed(self.watcher.submodule_names, 12) or 'none'}."
        )

    def _skip_or_raise(self, outputs: Any, batch: Any, text: str, may_have_skipped: bool) -> None:
        """A step skips its batch by returning None before it has done anything."""
        if self.origin is None:
            advice = suggest(outputs, batch, self.watcher.output_shapes, self.watcher.submodule_names)
            text = self.no_predictions_error = f"{text}\n{advice}"
        has_patience = self.origin is not None or self.num_steps <= MAX_EMPTY_STEPS
        if not (may_have_skipped and has_patience and returned.is_empty(outputs)):
            raise ValueError(text)
