"""One loader during one pass: each step's predictions go, without the sampler's padding, into the metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_evalkit.analysis.reporting import Tuned, check_setup, compute_report
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import LoaderTracker
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.lightning.fold_units import UNKNOWN_UNITS, FoldUnits
from lightning_evalkit.lightning.loaders import AnyLoaderTracker
from lightning_evalkit.lightning.multilabel_collection import MultilabelCollection, WithoutIndices
from lightning_evalkit.lightning.predictions.axes.label_matrix import as_multilabel
from lightning_evalkit.lightning.predictions.axes.task_choice import TaskChoice, TaskEvidence, choose_task
from lightning_evalkit.lightning.predictions.beside_loss.scores_behind_labels import ScoresBehindLabels
from lightning_evalkit.lightning.predictions.extras import with_these_groups
from lightning_evalkit.lightning.predictions.input_matching import InputMatcher
from lightning_evalkit.lightning.predictions.returned import is_empty
from lightning_evalkit.lightning.predictions.source import PredictionSource
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from lightning_evalkit.lightning.score_collection import DIFFERENT_LABELS, ScoreCollection
from lightning_evalkit.messages import describe_error
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.two_classes import describe_two_class_average
from lightning_evalkit.report import Report, codes
from lightning_evalkit.states.memory_budget import MemoryBudget
from lightning_evalkit.states.slices import missing_group_message, without_slices_note


class LoaderStatus(NamedTuple):
    """What the ranks tell each other about a loader before they compute its report."""

    # About likely mistakes in the step, by topic.
    warnings: dict[str, str]
    input_format: InputFormat | None
    # Whether the scores behind returned labels can be evaluated in their place. None without a batch.
    has_scores: bool | None
    # Of each rank: whether a vector of scores holds tokens or labels.
    task_evidence: list[TaskEvidence]
    # The groups for the next pass of a fit.
    group_names: set[str]

    @classmethod
    def combine(cls, ranks: Sequence["LoaderStatus"]) -> "LoaderStatus":
        return cls(
            warnings={topic: text for rank in reversed(ranks) for topic, text in rank.warnings.items()},
            input_format=next((rank.input_format for rank in ranks if rank.input_format), None),
            has_scores={rank.has_scores for rank in ranks} - {None} == {True},
            task_evidence=[evidence for rank in ranks for evidence in rank.task_evidence],
            group_names={name for rank in ranks for name in rank.group_names},
        )


@dataclass(eq=False)
class LoaderState:
    """Call `update` after each step, and `compute` on every rank at the end."""

    name: str
    stage: str
    options: CallbackOptions
    source: PredictionSource
    tracker: AnyLoaderTracker
    # What a test applies of the validation's results.
    thresholds: Thresholds | None
    temperature: float | None
    # With several ranks, an error waits for `compute`. Raising it at once would leave the others waiting.
    defers_errors: bool
    fitting: bool
    sanity_checking: bool
    # Shared by the rank's loaders.
    memory_budget: MemoryBudget
    # Made at the first batch, which may show options that the user left out.
    _collection: MetricCollection | None = field(default=None, init=False)
    _deferred_error: str | None = field(default=None, init=False)
    setup_is_wrong: bool = field(default=False, init=False)
    _has_unknown_units: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        # Groups that first appear after the set-up was checked. They have no slices in this pass.
        self._late_groups: set[str] = set()
        self._scores = ScoreCollection()
        self._multilabel = MultilabelCollection()
        self._inputs = InputMatcher(has_decode=self.options.decode is not None)

    def update(self, outputs: Any, batch: Any, may_end_fit: bool, none_skips_batch: bool) -> None:
        """Read one step's predictions and add those that count.

        `may_end_fit`: whether it is early enough for a wrong set-up to raise. Later it costs only this pass.
        `none_skips_batch`: whether a step that returned None has skipped its batch, as a training step can.
        """
        if self._deferred_error is not None:
            return
        try:
            step, scores = self.source.read(outputs, batch, self.tracker.next_size)
            if step is None or (none_skips_batch and _was_skipped_for_overflow(step, outputs)):
                self.tracker.skip()
                return
            if self.options.fold_units is not None and "unit" not in step.extras:
                unit = self._units_of_fold(self.options.fold_units, len(step.preds))
                step, scores = _with_extras(step, scores, unit)
            if self.source.setup_is_checked and (self.source.group_names or "groups" in step.extras):
                groups = step.extras.get("groups", {})
                self._late_groups |= groups.keys() - self.source.group_names
                groups = with_these_groups(groups, self.source.group_names, len(step.preds))
                step, scores = _with_extras(step, scores, {"groups": groups})
            if step.inputs is not None:
                inputs = self._inputs.match(step, batch, self.tracker.next_size, may_end_fit or not self.fitting)
                step, scores = _with_extras(step, scores, {"inputs": inputs})
            if self._collection is None:
                if step.is_label_matrix and self._fits_only_multilabel(scores.step if scores else step):
                    self.source.declare_multilabel()
                    step = as_multilabel(step)
                    scores = scores and scores._replace(step=as_multilabel(scores.step))
                self._collection = self._new_collection(step.inferred_options)
                self._collection.pipeline.holds_batches = self.tracker.may_repeat_samples
            # The rows that are not the sampler's padding.
            keep = self.tracker.keep(
                len(step.preds),
                target=step.target,
                preds=step.preds,
                ids=step.extras.get("ids"),
                batch=batch,
                can_drop=self._collection.pipeline.holds_all_batches,
            )
            has_scores = self._scores.update(scores, keep, self.tracker.may_repeat_samples, self._new_collection)
            if step.is_label_matrix:
                self._update_multilabel(step, scores.step if scores and has_scores else None, keep)
            if self._checks_setup and not self.sanity_checking:
                if has_scores and scores is not None and self._scores.collection is not None:
                    self._check_first_step(self._scores.collection, scores.step, keep)
                else:
                    self._check_first_step(self._collection, step, keep)
            try:
                self._collection.pipeline.update(step.preds, step.target, keep=keep, **step.extras)
            except ValueError as error:
                if not has_scores:
                    raise
                # The metrics may all need scores. This matters only if the labels have to be evaluated after all.
                self._collection.pipeline.defer_error(str(error))
        except Exception as error:
            self.setup_is_wrong = self._checks_setup and may_end_fit
            costs_only_this_pass = self.fitting and not self.setup_is_wrong
            if not (self.defers_errors or costs_only_this_pass):
                raise
            self._deferred_error = describe_failure(error)

    @property
    def error(self) -> str | None:
        """Why this rank cannot evaluate the pass."""
        return self._deferred_error or self.source.no_predictions_error

    @property
    def input_format(self) -> InputFormat | None:
        """Of what the step gave, which has to be the same on all ranks."""
        return None if self._collection is None else self._collection.pipeline.input_format

    def describe(self) -> str:
        """For the first message: how the predictions were found, and which average two classes get."""
        sentences = [self.source.description]
        if self._collection is not None and self.input_format is not None:
            sentences.append(describe_two_class_average(self.input_format, self._collection.metrics))
        return " ".join(filter(None, sentences))

    def cost_advice(self) -> str | None:
        collection = self._scores.collection or self._collection
        return None if collection is None else collection.cost_advice()

    def free_buffers(self) -> None:
        for collection in filter(None, (self._collection, self._scores.collection, self._multilabel.collection)):
            collection.pipeline.flush()

    def status(self) -> LoaderStatus:
        """At the end of the pass."""
        warnings = dict(self.source.warnings)
        if self.source.warning_at_end is not None:
            warnings["shapes"] = self.source.warning_at_end
        if self._has_unknown_units and self.stage == "test":
            warnings["units"] = f"{UNKNOWN_UNITS} Until then such rows count as one unit in intervals and tests."
        if self._scores.labels_differ():
            warnings["labels"] = DIFFERENT_LABELS
        if self._late_groups:
            messages = map(missing_group_message, sorted(self._late_groups, key=str))
            warnings[codes.TOO_MANY_SLICES] = without_slices_note(messages)
        collection = self._best_collection(allows_scores=True)
        return LoaderStatus(
            warnings=warnings,
            input_format=None if collection is None else collection.pipeline.input_format,
            has_scores=self._scores.is_usable(),
            task_evidence=[self._multilabel.complete(self.source.task_evidence)],
            group_names=self._late_groups.union(self.source.group_names),
        )

    def end_sanity_check(self) -> str | None:
        """What the sanity check's batches prove to be wrong on this rank."""
        collection = self._best_collection(allows_scores=True)
        if self.error is not None or collection is None:
            return self.error
        try:
            check_setup(collection, collection.pipeline)
        except Exception as error:
            return describe_failure(error)
        self._note_checked_setup(collection.pipeline.input_format)
        return None

    def preview(self, allows_scores: bool) -> Report | None:
        """This rank's report so far, if one can be made. It makes no collective."""
        collection = self._best_collection(allows_scores)
        if collection is None:
            return None
        try:
            report, _ = compute_report(collection, Ranks.alone())
        except ValueError:
            return None
        return report

    def compute(self, ranks: Ranks, uses_scores: bool, task: TaskChoice) -> tuple[Report | None, Tuned | None]:
        """A collective. The report of all ranks, and the thresholds and temperature that it found.

        `uses_scores`: whether all ranks evaluate the scores behind the returned labels.
        """
        collection = self._best_collection(uses_scores, task) or self._new_collection({})
        if self.source.shows_logits:
            collection.pipeline.note_logits()
        if (problem := self._inputs.problem()) is not None:
            collection.pipeline.mistakes.withhold_inputs(problem)
        # Their memory is free before the next loader computes.
        self._collection = None
        self._scores.collection = None
        self._multilabel.collection = None
        if self.error is not None:
            collection.pipeline.defer_error(self.error)
        return compute_report(
            collection, ranks, WithoutIndices(self.tracker) if task.leaves_out_batches else self.tracker
        )

    def _units_of_fold(self, fold_units: FoldUnits, num_rows: int) -> dict[str, Any]:
        """The argument of `update`."""
        pools = self.options.evaluation.aggregate is not None
        if self.stage == "train" and not pools:  # It has no intervals.
            return {}
        indices = self.tracker.next_indices if isinstance(self.tracker, LoaderTracker) else None
        units = fold_units.of_rows(indices, num_rows)
        if units is not None:
            return {"unit": units}
        if pools:
            raise ValueError(UNKNOWN_UNITS)
        self._has_unknown_units = True
        return {"unit": fold_units.one_for_all(num_rows)}

    def _fits_only_multilabel(self, step: StepPredictions) -> bool:
        """Whether the options rule out a binary task, as a name or a threshold for each label does."""

        def fits(reading: StepPredictions) -> bool:
            try:
                self._new_collection(reading.inferred_options).pipeline.update(
                    reading.preds, reading.target, unit=reading.extras.get("unit")
                )
            except ValueError:
                return False
            return True

        return step.is_label_matrix and not fits(step) and fits(as_multilabel(step))

    def _update_multilabel(self, step: StepPredictions, scores: StepPredictions | None, keep: list[int] | None) -> None:
        added = self._multilabel.update(step, scores, keep, self.tracker.may_repeat_samples, self._new_collection)
        collection = self._multilabel.collection
        if added is not None and collection is not None and self._checks_setup and not self.sanity_checking:
            try:
                self._check_first_step(collection, added, keep)
            except ValueError:  # The binary task may still fit, and is checked next.
                self._multilabel.give_up()

    def _best_collection(self, allows_scores: bool, task: TaskChoice | None = None) -> MetricCollection | None:
        """`task` is the choice of all ranks. Without it, this rank's batches decide."""
        if task is None:
            evidence = self._multilabel.complete(self.source.task_evidence)
            task = choose_task([evidence], allows_scores and bool(self._scores.is_usable()))
        if task.is_multilabel:
            return self._multilabel.collection
        return self._scores.collection if allows_scores and self._scores.is_usable() else self._collection

    @property
    def _checks_setup(self) -> bool:
        """Whether a fit has yet to see a step of this loader succeed."""
        return self.fitting and not self.source.setup_is_checked

    def _check_first_step(self, collection: MetricCollection, step: StepPredictions, keep: list[int] | None) -> None:
        trial = collection.pipeline.for_one_batch()
        trial.update(step.preds, step.target, keep=keep, **step.extras)
        check_setup(collection, trial)
        self._note_checked_setup(trial.input_format)

    def _note_checked_setup(self, input_format: InputFormat | None) -> None:
        self.source.setup_is_checked = True
        self.source.group_names = () if input_format is None else input_format.groups

    def _new_collection(self, inferred: Mapping[str, Any]) -> MetricCollection:
        stage_options = self.options.for_stage(self.stage, inferred).updated(temperature=self.temperature)
        collection = MetricCollection(self.options.metrics, stage_options, self.thresholds)
        collection.pipeline.allows_unsliced_groups = self.fitting and not self.sanity_checking
        collection.pipeline.memory_budget = self.memory_budget
        collection.pipeline.frees_memory_first = self.stage == "train"
        collection.pipeline.mistakes.lists_without_ids = self.stage == "test"
        collection.pipeline.mistakes.decode = self.options.decode
        return collection


def _with_extras(
    step: StepPredictions, scores: ScoresBehindLabels | None, extras: Mapping[str, Any]
) -> tuple[StepPredictions, ScoresBehindLabels | None]:
    if scores is not None:
        scores = scores._replace(step=scores.step._replace(extras={**scores.step.extras, **extras}))
    return step._replace(extras={**step.extras, **extras}), scores


def _was_skipped_for_overflow(step: StepPredictions, outputs: Any) -> bool:
    """The step called its loss, saw NaN or infinity, and returned None. Only then are the values read."""
    if not is_empty(outputs):
        return False
    preds = step.preds
    # -inf also masks a class, so it shows an overflow only where it fills a row.
    minus_inf = preds == -math.inf
    if preds.ndim > 1:
        minus_inf = minus_inf.all(step.inferred_options.get("class_dim", -1))
    return bool((preds.isnan() | (preds == math.inf)).any() | minus_inf.any())


def describe_failure(error: Exception) -> str:
    """Our own errors explain themselves. Any other needs its type."""
    return str(error) if isinstance(error, ValueError) else describe_error(error)
