"""A stage (train, val or test) and its passes over the loaders: begin, add each step, compute, log, write."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_evalkit.analysis.reporting import Tuned
from lightning_evalkit.distributed.ranks import Ranks, raise_on_all_ranks
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.internals import trainer as trainer_internals
from lightning_evalkit.lightning import loaders
from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.lightning.failed_pass import expected_nans, failure_warning
from lightning_evalkit.lightning.key_logging import KeyLogger
from lightning_evalkit.lightning.loader_state import LoaderState, LoaderStatus, describe_failure
from lightning_evalkit.lightning.loaders import UNNAMED_LOADER
from lightning_evalkit.lightning.predictions.axes.task_choice import choose_task
from lightning_evalkit.lightning.predictions.source import PredictionSource
from lightning_evalkit.lightning.report_output import describe_origin, publish_reports
from lightning_evalkit.lightning.results import LatestResults
from lightning_evalkit.lightning.setup_checks import check_same_loaders
from lightning_evalkit.lightning.stage_messages import StageMessages
from lightning_evalkit.lightning.weight_sample import WeightSample, sample_weights
from lightning_evalkit.messages import listed
from lightning_evalkit.progress import progress_bars
from lightning_evalkit.report import Conditions, Report, codes
from lightning_evalkit.states.memory_budget import MemoryBudget
from lightning_evalkit.writers.publisher import Publisher
from lightning_evalkit.writers.scalars import scalars

_NO_SAMPLES = "No sample was evaluated, so nothing is logged. Check that the loader is not empty."


class Stage:
    """Lives for one call of `fit`, `validate` or `test`. A pass is one epoch over the stage's loaders."""

    def __init__(
        self,
        name: str,
        options: CallbackOptions,
        results: LatestResults,
        is_first_rank: bool,
        memory_budget: MemoryBudget | None = None,
    ) -> None:
        self.name = name
        self.messages = StageMessages(options.key_root(name), is_first_rank)
        self.key_logger = KeyLogger(options, name, self.messages)
        # Those of the last pass in this run.
        self.reports: Report | Conditions | None = None
        self.has_begun = False
        self._has_published = False
        # From then on, nothing ends a fit.
        self._first_step_is_checked = False
        # By loader: what this rank's predictions looked like in the sanity check.
        self.sanity_formats: dict[str, InputFormat | None] = {}
        self._options = options
        self._results = results
        self._memory_budget = memory_budget or MemoryBudget()
        # What the module and other callbacks logged in the sanity check, also after our hook for the epoch's end.
        self._keys_in_sanity_check: set[str] = set()
        self._described_loaders: set[str] = set()
        # By loader name. A source remembers from pass to pass where the predictions are.
        self._sources: dict[str, PredictionSource] = {}
        # By loader name: the last values that were logged. A pass that fails logs NaN under the same keys.
        self._last_values: dict[str, dict[str, float]] = {}
        # The rest belongs to the current pass.
        self._loaders: list[LoaderState] = []
        self._ranks = Ranks.alone()
        self._step_takes_iterator = False
        self._last_global_step = 0
        self._stale_threshold_warning: str | None = None
        self._weights: WeightSample | None = None
        self._shows_progress = False

    @property
    def is_running(self) -> bool:
        return bool(self._loaders)

    def begin_pass(self, trainer: Trainer) -> None:
        """Give each loader an empty state."""
        self.has_begun = True
        tuned = self._results.thresholds
        applies_tuned = self.name == "test" and self._options.tuning_options
        if applies_tuned:
            self._stale_threshold_warning = tuned.check_for_test(trainer)
        self._ranks = loaders.data_parallel_ranks(trainer)
        self._step_takes_iterator = trainer_internals.step_takes_iterator(trainer)
        self._weights = None
        self._last_global_step = trainer.global_step
        bar = trainer.progress_bar_callback
        self._shows_progress = bar is not None and getattr(bar, "is_enabled", True) and trainer.is_global_zero
        self._loaders = []
        for name, tracker in loaders.make_trackers(trainer, self._ranks).items():
            if name not in self._sources:
                self._sources[name] = PredictionSource(self._options, self.name)
            self._sources[name].begin_pass(tracker.stream_batch_size)
            thresholds, temperature = tuned.for_loader(name) if applies_tuned else (None, None)
            state = LoaderState(
                name=name,
                stage=self.name,
                options=self._options,
                source=self._sources[name],
                tracker=tracker,
                thresholds=thresholds,
                temperature=temperature,
                defers_errors=trainer.world_size > 1,
                fitting=trainer.state.fn == "fit",
                sanity_checking=trainer.sanity_checking,
                memory_budget=self._memory_budget,
            )
            self._loaders.append(state)

    def before_step(self, module: LightningModule, batch: Any, loader_index: int) -> None:
        """Start to watch the step, unless it is known to return its predictions."""
        if self._step_takes_iterator:  # Which loader such a step reads is known only afterwards.
            for loader in self._loaders:
                loader.source.before_step(module, None)
        else:
            loader = self._loaders[loader_index]
            loader.tracker.before_step()
            loader.source.before_step(module, batch)

    def after_step(self, trainer: Trainer, outputs: Any, batch: Any, batch_idx: int, loader_index: int) -> None:
        """Add the step's predictions to its loader's state."""
        self.stop_watching()
        loader = self._loaders[loader_index]
        if loader_index and batch_idx == 0:
            self._loaders[loader_index - 1].free_buffers()
        if batch is None and trainer.training:  # Lightning ran no step for it.
            loader.tracker.skip()
            return
        if self._step_takes_iterator and batch_idx != loader.tracker.position:
            loader.tracker.lose_track("a step takes several batches from dataloader_iter")
        if self._weights is None:
            self._look_at_weights(trainer)
        source = loader.source
        try:
            with progress_bars(self._shows_progress):
                loader.update(outputs, batch, not self._first_step_is_checked, self._none_skips_batch(trainer))
        finally:  # The warning may explain an error.
            if source.warnings and trainer.world_size == 1:
                self._warn_once_each(loader.name, source.warnings)
                self.messages.emit_warnings()
        if loader.name not in self._described_loaders and loader.input_format is not None:
            self._described_loaders.add(loader.name)
            self.messages.inform(loader.name, loader.describe())
            if advice := loader.cost_advice():
                self.messages.inform(loader.name, advice)

    def stop_watching(self) -> None:
        for source in self._sources.values():
            source.stop_watching()

    def discard_pass(self) -> None:
        """End the pass without a result."""
        self.stop_watching()
        self.key_logger.close()
        self._loaders = []

    def end_sanity_check(self, trainer: Trainer) -> str | None:
        """Discard the pass. Returns the first error that a real pass would raise on this rank."""
        states = self._loaders
        self._keys_in_sanity_check = set(self.key_logger.keys_of_others(trainer))
        self._first_step_is_checked = True
        self.discard_pass()
        self.sanity_formats = {loader.name: loader.input_format for loader in states}
        for loader in states:
            error = loader.end_sanity_check()
            if error is not None:
                return error
        return self._find_key_conflict(trainer, states)

    def check_first_step(self, trainer: Trainer) -> None:
        """In a fit, raise a wrong set-up on all ranks now, and not after a whole pass.

        Only the first call is a collective. A rank without batches makes it at the end of its pass.
        """
        if self._first_step_is_checked or trainer.sanity_checking or trainer.state.fn != "fit":
            return
        self._first_step_is_checked = True
        # A step that has only skipped its batch proves nothing yet.
        own_error = next((loader.error for loader in self._loaders if loader.setup_is_wrong), None)
        own_error = own_error or self._find_key_conflict(trainer, self._loaders)
        gathered = self._ranks.gather((own_error, [loader.name for loader in self._loaders]))
        errors_by_rank, names_by_rank = zip(*gathered, strict=True)
        try:
            check_same_loaders(self.name, names_by_rank)
            raise_on_all_ranks(errors_by_rank)
        except ValueError as error:
            raise ValueError(self.messages.with_place(UNNAMED_LOADER, str(error))) from None

    def finish_pass(self, trainer: Trainer, can_log: bool = True) -> None:
        """Compute the reports and log their values. Every rank makes the same collectives and raises the same errors.

        `can_log` is False outside the hooks in which Lightning allows `self.log`.
        """
        self.check_first_step(trainer)
        states = self._loaders
        self._loaders = []
        self.reports = None
        self._results.reports.pop(self.name, None)
        keys_of_others, names_by_rank, statuses = self._gather_from_ranks(trainer, states)
        try:
            check_same_loaders(self.name, names_by_rank)
        except ValueError as error:
            if trainer.state.fn != "fit":
                raise
            self.messages.warn_once(UNNAMED_LOADER, *failure_warning(str(error)))
            nans = {loader.name: self._nans(loader.name, loader.input_format) for loader in states}
            self.key_logger.log(trainer, nans, keys_of_others, can_log)
            return
        allows_scores = self._allows_scores(keys_of_others)
        batch_limits = trainer_internals.batch_limits(trainer)
        reports: dict[str, Report] = {}
        values: dict[str, dict[str, float]] = {}
        tuned: dict[str, Tuned] = {}
        for loader, status, batch_limit in zip(states, statuses, batch_limits, strict=False):
            loader.source.group_names = tuple(status.group_names)
            uses_scores = allows_scores and bool(status.has_scores)
            task = choose_task(status.task_evidence, uses_scores)
            if task.warning is not None:
                status.warnings["task"] = task.warning
            self._warn_once_each(loader.name, status.warnings)
            if loader.tracker.position >= batch_limit and loaders.has_batch_limit(trainer, self.name):
                loader.tracker.stop_short()
            try:
                with progress_bars(self._shows_progress):
                    report, found = loader.compute(self._ranks, uses_scores, task)
            except Exception as error:
                values[loader.name] = self._handle_failure(loader, status, error)
                continue
            if report is None:
                self.messages.warn_once(loader.name, "empty", _NO_SAMPLES)
                continue
            self._warn_of_notes(loader.name, report)
            reports[loader.name] = report
            values[loader.name] = self._scalars(report)
            self._last_values[loader.name] = values[loader.name]
            if found is not None:
                tuned[loader.name] = found
        # After a failure the earlier thresholds stay, and a test warns that they belong to other weights.
        all_evaluated = values.keys() == reports.keys()
        if self.name == "val" and self._options.tuning_options and all_evaluated:
            self._results.thresholds.set_from_validation(trainer, tuned, self._weights or {})
        self.key_logger.log(trainer, values, keys_of_others, can_log)
        if reports:
            self._warn_of_unknown_bar_names()
            self.reports = reports[UNNAMED_LOADER] if UNNAMED_LOADER in reports else Conditions(reports)
            self._results.reports[self.name] = self.reports

    def publish(self, trainer: Trainer, publisher: Publisher, suffix: str, checkpoint_step: int | None) -> None:
        """Write curves, tables and files, at the same step as the logged values. `suffix` ends their stage's name."""
        if not trainer.is_global_zero:
            return
        step = trainer.current_epoch if self._options.x_axis == "epoch" else trainer_internals.logger_step(trainer)
        self.key_logger.write_remaining(trainer, step)
        if self.reports is not None:
            origin = describe_origin(trainer, checkpoint_step, with_hyperparameters=not self._has_published)
            publish_reports(trainer, publisher, self.reports, self.key_logger.root + suffix, step, origin)
            self._has_published = True

    def _find_key_conflict(self, trainer: Trainer, states: list[LoaderState]) -> str | None:
        """The error if the module or another callback has logged one of our keys so far."""
        keys_of_others = set(self.key_logger.keys_of_others(trainer))
        if not self.key_logger.may_conflict(keys_of_others):
            return None
        previews = {loader.name: loader.preview(self._allows_scores(keys_of_others)) for loader in states}
        values = {name: self._scalars(report) for name, report in previews.items() if report is not None}
        return self.key_logger.find_conflict(trainer, values, keys_of_others)

    def _none_skips_batch(self, trainer: Trainer) -> bool:
        """Call it once after each step. Under manual optimization, only a step that ran no optimizer can have."""
        if self.name != "train":
            return False
        ran_optimizer = trainer.global_step != self._last_global_step
        self._last_global_step = trainer.global_step
        return trainer.lightning_module.automatic_optimization or not ran_optimizer

    def _allows_scores(self, keys_of_others: set[str]) -> bool:
        """The scores behind returned labels add keys such as `val/auroc`, which the module may log itself."""
        return not self.key_logger.has_metric_key(keys_of_others | self._keys_in_sanity_check)

    def _warn_once_each(self, loader_name: str, warnings: Mapping[str, str]) -> None:
        for topic, text in warnings.items():
            self.messages.warn_once(loader_name, topic, text)

    def _scalars(self, report: Report) -> dict[str, float]:
        return scalars(report, per_class=self._options.per_class)

    def _look_at_weights(self, trainer: Trainer) -> None:
        """During a step, because a callback may swap in averaged weights for the length of the pass."""
        self._weights = {}
        if not self._options.tuning_options:
            return
        if self.name == "val":
            self._weights = sample_weights(trainer.lightning_module)
        elif self.name == "test" and self._stale_threshold_warning is None:
            self._stale_threshold_warning = self._results.thresholds.check_weights(trainer)

    def _handle_failure(self, loader: LoaderState, status: LoaderStatus, error: Exception) -> dict[str, float]:
        """In a fit, warn and return the NaNs to log. Otherwise raise."""
        cause = " ".join([describe_failure(error), *status.warnings.values()])
        if not loader.fitting:
            if not isinstance(error, ValueError):
                raise error
            raise ValueError(self.messages.with_place(loader.name, cause)) from None
        self.messages.warn_once(loader.name, *failure_warning(cause))
        return self._nans(loader.name, status.input_format)

    def _nans(self, loader_name: str, input_format: InputFormat | None) -> dict[str, float]:
        if loader_name in self._last_values:
            return dict.fromkeys(self._last_values[loader_name], math.nan)
        return expected_nans(self._options, self.name, input_format)

    def _gather_from_ranks(
        self, trainer: Trainer, states: list[LoaderState]
    ) -> tuple[set[str], Sequence[list[str]], list[LoaderStatus]]:
        """A collective. The keys that others logged on any rank, each rank's loaders, and each loader's status."""
        names = [loader.name for loader in states]
        keys = self.key_logger.keys_of_others(trainer)
        statuses = [loader.status() for loader in states]
        gathered = self._ranks.gather((names, keys, self.key_logger.given_up_keys, statuses))
        names_by_rank, keys_by_rank, given_up_by_rank, statuses_by_rank = zip(*gathered, strict=True)
        self.key_logger.give_up(set().union(*given_up_by_rank))
        by_loader = zip(*statuses_by_rank, strict=False)
        return set().union(*keys_by_rank), names_by_rank, [LoaderStatus.combine(of_ranks) for of_ranks in by_loader]

    def _warn_of_notes(self, loader_name: str, report: Report) -> None:
        """Add the note about an outdated threshold, then warn about each note."""
        if self._stale_threshold_warning:
            report.notes[codes.STALE_THRESHOLD] = self._stale_threshold_warning
        for code, text in report.notes.items():
            self.messages.warn_once(loader_name, code, text)

    def _warn_of_unknown_bar_names(self) -> None:
        if not self.key_logger.unknown_bar_names:
            return
        unknown = listed(self.key_logger.unknown_bar_names)
        keys = listed(self.key_logger.values, 12)
        text = (
            f"prog_bar names {unknown}, which is not logged and so cannot be shown. Add it to `metrics`, or use "
            f"the metric name of one of these keys: {keys}."
        )
        self.messages.warn_once(UNNAMED_LOADER, "prog_bar", text)
