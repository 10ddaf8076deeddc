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

from torch import Tensor, nn

from lightning_evalkit.arrays import with_fallback
from lightning_evalkit.internals.tensors import on_host
from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.lightning.predictions import extras, named_values, returned
from lightning_evalkit.lightning.predictions.axes.restore_batch_dim import BatchDimRestorer
from lightning_evalkit.lightning.predictions.axes.task_choice import TaskEvidence
from lightning_evalkit.lightning.predictions.beside_loss.returned_and_loss import LossComparison
from lightning_evalkit.lightning.predictions.beside_loss.scores_behind_labels import ScoresBehindLabels
from lightning_evalkit.lightning.predictions.lookups import FROM_LOSS, Places, as_option, describe_paths, look_up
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
_FROM_A_LOSS = (Origin.TORCH_LOSS, Origin.LOSS_MODULE)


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


class PredictionSource:
    """Gets the predictions of one loader's steps, and remembers from pass to pass where they are."""

    def __init__(self, options: CallbackOptions, stage: str) -> None:
        self._extract = options.extract
        self._lookups = options.lookups.for_stage(stage)
        self._picks_a_loss = options.loss is not None
        self._uses_loss_only = options.lookups.preds == FROM_LOSS
        self._preds_path = None if self._uses_loss_only else options.lookups.preds
        self._names_nothing = self._extract is None and self._lookups.preds is None and not self._lookups.paths
        self._given = options.given()
        torch_losses = LossCapture(options.loss, self._lookups.target is None, self._lookups.looks_for_mask)
        self._watcher = StepWatcher(torch_losses, self._preds_path)
        self._loss_modules = LossModuleReader(self._given.get("task"), self._lookups.looks_for_mask)
        self._comparison = LossComparison(self._given, self._lookups.looks_for_mask)
        self._batch_dim = BatchDimRestorer(self._given)
        self._batch_dim_of_scores = BatchDimRestorer(self._given)
        self._values_before_step: dict[str, Any] = {}
        self._later_sources = {
            Origin.NAMED_PREDS: self._target_of_calls,
            Origin.TORCH_LOSS: self._from_torch_loss,
            Origin.OTHER_KEYS: self._from_other_keys,
            Origin.METRIC: self._from_metric,
            Origin.LOSS_MODULE: self._from_loss_module,
        }
        self._origin: Origin | None = None
        self._num_steps = 0
        self._has_checked_returned_mask = False
        # Whether the losses get the named predictions in their order or transposed.
        self._order_of_named_preds: str | None = None
        # Whether a fit has checked this loader's set-up, in its sanity check or at the first step.
        self.setup_is_checked = False
        # Set while all steps so far have given nothing.
        self.no_predictions_error: str | None = None
        # For the user: how the predictions were found, and likely mistakes in the step, each by its first words.
        self.description: str | None = None
        self.warnings: dict[str, str] = {}

    @property
    def shows_logits(self) -> bool:
        """Whether the loss has shown that the returned scores are logits."""
        return self._comparison.shows_logits

    @property
    def shape_warning(self) -> str | None:
        """For the end of a pass, because a later batch may show what an earlier one left open."""
        return self._batch_dim.warning

    @property
    def task_evidence(self) -> TaskEvidence:
        """Whether a vector of scores holds tokens or labels."""
        return self._batch_dim.task_evidence

    def declare_multilabel(self) -> None:
        """From now on, the cells of a matrix are labels, as if the user had set the task."""
        self._batch_dim.task_evidence.is_declared = self._batch_dim_of_scores.task_evidence.is_declared = True

    def begin_pass(self, stream_batch_size: int | None = None) -> None:
        """`stream_batch_size` is that of a loader over an `IterableDataset`."""
        self._batch_dim.begin_pass(stream_batch_size)
        self._batch_dim_of_scores.begin_pass(stream_batch_size)
        self._comparison.begin_pass()
        self._watcher.begin_pass()

    def before_step(self, module: nn.Module, batch: Any) -> None:
        """Start to watch the step for what may hold its predictions."""
        self._values_before_step = self._lookups.in_batch(batch)
        self._watcher.start(module, self._what_to_watch())

    def stop_watching(self) -> None:
        self._watcher.stop()

    def read(
        self, outputs: Any, batch: Any, num_samples: int | None
    ) -> tuple[StepPredictions | None, ScoresBehindLabels | None]:
        """The step's predictions, or None if it skipped its batch. If they are labels, also the scores behind them."""
        self._num_steps += 1
        if type(outputs) is tuple and self._needs_only_the_pair:
            # The common case, which must cost microseconds: nothing was watched, and a plain tuple has no extras.
            step = returned.find_predictions(outputs, batch, num_samples, expected=True)
            if step is not None:
                step, _ = self._comparison.read(step, [], batch, is_chosen=False)
                self._add_warning(step.warning)
                return self._batch_dim.restore(step, batch, num_samples), None
        try:
            return with_fallback(
                lambda: self._read(outputs, batch, num_samples), lambda: self._read_on_host(outputs, batch, num_samples)
            )
        finally:
            self._watcher.forget()
            self._values_before_step = {}

    @property
    def _needs_only_the_pair(self) -> bool:
        return self._origin is Origin.RETURNED and self._names_nothing and not self._comparison.needs_losses

    def _read(
        self, outputs: Any, batch: Any, num_samples: int | None
    ) -> tuple[StepPredictions | None, ScoresBehindLabels | None]:
        result = outputs if self._extract is None else self._extract(outputs, batch)
        places = Places([result, outputs], self._values_before_step, batch)
        is_first_step = self._origin is None
        step, origin = self._find(outputs, result, places, num_samples)
        if step is None:
            return None, None

        scores = None
        if origin not in _FROM_A_LOSS and self._extract is None and self._origin not in _FROM_A_LOSS:
            losses = self._calls_beside(origin, batch) if self._comparison.needs_losses else []
            is_chosen = origin is Origin.METRIC or self._preds_path is not None
            step, scores = self._comparison.read(step, losses, batch, is_chosen)
        # A step whose loss has been used before may return predictions for a few batches only.
        if is_first_step or origin in _FROM_A_LOSS:
            self._origin = origin
        if is_first_step and origin not in (Origin.LOSS_MODULE, Origin.NAMED_PREDS):
            self._watcher.watch_only_called_losses()

        has_extras = not self._names_nothing or not (outputs is None or isinstance(outputs, Tensor))
        user_extras = extras.find(self._lookups, places) if has_extras else {}
        if not self._has_checked_returned_mask:
            self._check_returned_mask(step, places)
        self._add_warning(step.warning)
        step = extras.restore_with(self._batch_dim, step, user_extras, batch, num_samples)
        if scores is not None:
            restored = extras.restore_with(self._batch_dim_of_scores, scores.step, user_extras, batch, num_samples)
            scores = scores._replace(step=restored)
        if self._values_before_step and is_reading_step(self._num_steps):
            self._check_order(step, result, batch)
        if is_first_step:
            self.no_predictions_error = None
            self.description = _describe_source(step, scores, extras.returned_names(self._lookups, places))
        return step, scores

    def _read_on_host(
        self, outputs: Any, batch: Any, num_samples: int | None
    ) -> tuple[StepPredictions | None, ScoresBehindLabels | None]:
        self._watcher.move_to_host()
        self._values_before_step = on_host(self._values_before_step)
        return self._read(on_host(outputs), on_host(batch), num_samples)

    def _check_returned_mask(self, step: StepPredictions, places: Places) -> None:
        mask = extras.returned_mask(self._lookups, places)
        # Whether the loss uses it shows only in a batch in which it masks something.
        if isinstance(mask, Tensor) and self._watcher.torch_losses.may_be_masked() and mask.all():
            return
        self._has_checked_returned_mask = True
        if mask is not None:
            self._add_warning(extras.unused_mask_warning(mask, step))

    def _check_order(self, step: StepPredictions, result: Any, batch: Any) -> None:
        paths = self._values_before_step.keys() - {self._lookups.target}
        takes_from_batch = any(look_up(result, path) is None for path in paths)
        if takes_from_batch and named_values.is_reordered(step.target, batch):
            self._add_warning(named_values.REORDERED)

    def _what_to_watch(self) -> Watch:
        if self._extract is not None:
            return Watch.NOTHING
        if self._origin is None:
            return Watch.EVERYTHING
        if self._origin not in _FROM_A_LOSS and self._comparison.needs_losses:
            metrics = Watch.NOTHING if self._preds_path is None else Watch.METRICS
            return _WATCHED[self._origin] | Watch.LOSSES | metrics
        return _WATCHED[self._origin]

    def _find(
        self, outputs: Any, result: Any, places: Places, num_samples: int | None
    ) -> tuple[StepPredictions | None, Origin]:
        """Try the sources in their order. Returns None for a step that skipped its batch."""
        preds = self._named_preds(places)
        if self._preds_path is not None and preds is None:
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

        if self._extract is not None or self._origin in (Origin.RETURNED, Origin.OTHER_KEYS):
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
        if self._origin is Origin.RETURNED and self._extract is None:
            return sources
        if self._extract is not None:
            origins = [Origin.OTHER_KEYS]
        elif self._origin is not None:
            origins = [self._origin]
        elif self._preds_path is not None:
            origins = [Origin.OTHER_KEYS, Origin.NAMED_PREDS]
        elif self._picks_a_loss:
            origins = [Origin.TORCH_LOSS]
        elif self._uses_loss_only:
            origins = list(_FROM_A_LOSS)
        else:
            origins = [Origin.TORCH_LOSS, Origin.OTHER_KEYS, Origin.METRIC, Origin.LOSS_MODULE]
        return sources + [(origin, self._later_sources[origin]) for origin in origins]

    # The sources. Each returns None, or raises NoPredictionsError, if the next one should be tried.

    def _from_result(self, step: _Step) -> StepPredictions | None:
        if step.named_preds is not None or step.named_target is not None:
            found = returned.complete(step.result, step.named_preds, step.named_target, self._preds_path)
        else:
            expected = self._extract is not None or self._origin is Origin.RETURNED
            found = returned.find_predictions(step.result, step.batch, step.num_samples, expected)
        if found is not None and self._origin is None and self._extract is None and step.named_target is None:
            returned.check_single_target(step.result)
        return found

    def _from_other_keys(self, step: _Step) -> StepPredictions | None:
        found = returned.complete(step.result, step.named_preds, step.named_target, self._preds_path, any_key=True)
        if found is not None and self._origin is None and step.named_target is None:
            returned.check_single_target(step.result, any_key=True)
        return found

    def _from_torch_loss(self, step: _Step) -> StepPredictions | None:
        found = self._watcher.torch_losses.take(step.batch)
        if self._origin is not None or step.named_target is not None:
            return found
        # A BCE is never multiclass. A loss module that calls it may have got the classes.
        if self._given.get("task") == "multiclass" and found.target.numel() == found.preds.numel():
            return None if self._from_loss_module(step) else found
        self._add_warning(self._loss_modules.one_hot_warning(self._watcher.loss_module_calls, found))
        return found

    def _from_metric(self, step: _Step) -> StepPredictions | None:
        calls = self._watcher.metric_calls
        return None if calls is None else calls.take(self._reads_values)

    def _from_loss_module(self, step: _Step) -> StepPredictions | None:
        watcher = self._watcher
        num_torch_losses = watcher.torch_losses.count()
        return self._loss_modules.take(watcher.loss_module_calls, step.batch, self._reads_values, num_torch_losses)

    def _target_of_calls(self, step: _Step) -> StepPredictions | None:
        """The named predictions, with the one target of the step's losses and metrics that fits them."""
        preds = step.named_preds
        assert preds is not None
        calls = self._calls_beside(Origin.NAMED_PREDS, step.batch)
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
        return returned.complete(None, preds, targets[0], self._preds_path)

    # Shared by the sources

    @property
    def _reads_values(self) -> bool:
        return self._origin is None or is_reading_step(self._num_steps)

    def _calls_beside(self, origin: Origin, batch: Any) -> list[LossInputs]:
        """The step's losses. Its metrics too, if the user named the predictions or a metric got their labels."""
        watcher = self._watcher
        calls = watcher.torch_losses.take_all(batch)
        calls += self._loss_modules.take_all(watcher.loss_module_calls, batch, self._reads_values)
        if watcher.metric_calls is None or (self._preds_path is None and origin is not Origin.METRIC):
            return calls
        with suppress(NoPredictionsError):
            of_metrics = watcher.metric_calls.as_losses()
            calls += [call for call in of_metrics if origin is not Origin.METRIC or call.step.preds.is_floating_point()]
        return calls

    def _named_preds(self, places: Places) -> Tensor | None:
        if self._preds_path is None:
            return None
        for result in places.results:
            value = look_up(result, self._preds_path)
            if value is not None:
                return returned.as_tensor("preds", value)
        output = self._watcher.submodule_output
        return None if output is None else output.take()

    def _missing_preds_error(self, result: Any) -> str:
        assert self._preds_path is not None
        option = as_option("preds", self._preds_path)
        output = self._watcher.submodule_output
        if output is not None and output.submodule is not None:
            return (
                f"The step did not call the submodule of {option}, or that could not be seen: as when it calls "
                "`forward` directly, or the submodule is TorchScript. If it is in a graph that was compiled before, "
                "call torch.compiler.reset() first."
            )
        return (
            f"{option} is neither in the step's result nor a submodule. The result has {describe_paths(result)}, and "
            f"the submodules are {listed(self._watcher.submodule_names, 12) or 'none'}."
        )

    def _skip_or_raise(self, outputs: Any, batch: Any, text: str, may_have_skipped: bool) -> None:
        """A step skips its batch by returning None before it has done anything."""
        if self._origin is None:
            advice = suggest(outputs, batch, self._watcher.output_shapes, self._watcher.submodule_names)
            text = self.no_predictions_error = f"{text}\n{advice}"
        has_patience = self._origin is not None or self._num_steps <= MAX_EMPTY_STEPS
        if not (may_have_skipped and has_patience and returned.is_empty(outputs)):
            raise ValueError(text)

    def _add_warning(self, text: str | None) -> None:
        if text:
            self.warnings.setdefault(text[:40], text)


def _describe_source(
    step: StepPredictions, scores: ScoresBehindLabels | None, returned_extras: list[str]
) -> str | None:
    sentences = [step.description] if step.description else []
    if scores is not None:
        sentences.append(
            "The predictions are labels, so the scores behind them are taken from the step's loss or metrics."
        )
    if returned_extras:
        names = listed(returned_extras)
        sentences.append(f"The metrics use the returned {names}. If a key means something else, rename it.")
    return " ".join(sentences) if sentences else None
