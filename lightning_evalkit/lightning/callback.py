"""`EvalCallback`: its options, and what it does in each of Lightning's hooks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_evalkit.internals import trainer as trainer_internals
from lightning_evalkit.lightning import loaders, setup_checks
from lightning_evalkit.lightning.callback_base import Callback
from lightning_evalkit.lightning.callback_options import TEST_CONFIDENCE, CallbackOptions
from lightning_evalkit.lightning.fold_units import FoldUnits
from lightning_evalkit.lightning.predictions.lookups import Lookups
from lightning_evalkit.lightning.report_output import print_reports
from lightning_evalkit.lightning.results import LatestResults, ReportsByStage
from lightning_evalkit.lightning.spawn_results import SpawnFolder
from lightning_evalkit.lightning.stage import Stage
from lightning_evalkit.lightning.tuned_thresholds import TunedThresholds
from lightning_evalkit.metrics.registry import resolve_metrics
from lightning_evalkit.options import Options, to_plain
from lightning_evalkit.states.memory_budget import MemoryBudget
from lightning_evalkit.writers.failures import Failures
from lightning_evalkit.writers.publisher import Publisher


class EvalCallback(Callback):
    """Logs exact metrics of each validation and test epoch, such as `val/f1`, on any number of processes.

    The predictions are what the step returns: `(preds, target)`, or a dict such as `{"logits": ..., "target": ...}`.
    If it returns none, they are what it passes to its loss or to a torchmetrics object. For other steps, `preds`
    and `target` say where they are.
    Curves, tables and report files go to the Trainer's loggers, and `reports` holds the latest reports.

    Args:
        metrics: Metric names such as "f1", or metric modules. In a dict, the keys are the names to log them under.
            By default: accuracy, precision, recall, F1 and AUROC.
        task: "binary", "multiclass" or "multilabel". By default it is inferred from the shapes and the loss.
        num_classes: The number of classes of a multiclass task. Needed only if the predictions are labels and
            the step calls no loss that shows the number.
        num_labels: The number of labels of a multilabel task. By default it is inferred from the shapes.
        threshold: A score is positive from this probability on, also if the scores are logits. One number, or
            one per label. By default 0.5.
        average: How the classes' values become one: "macro", "micro" or "weighted", "binary" for the second of
            two classes, or "samples" for the mean over samples. None or "none" logs a value per class. "default"
            lets each metric use its usual average.
        labels: The classes that an average covers, by index or name, as in scikit-learn. All rows still count.
        ignore_index: Targets with this value do not count: a whole number, or float("nan"). By default it is that
            of the step's loss.
        zero_division: The value of a metric such as precision when it is 0/0: 0, 1 or "nan". By default, and
            with "warn", it is 0 with a warning.
        scores: Whether the predictions are "logits" or "probabilities". By default the returned key or the loss
            decides, and otherwise the values do. With "auto", the values always decide.
        class_names: A name for each class, for tables, figures and per-class keys: a list, or a dict such as
            `{0: "cat", 1: "dog"}` or `{"cat": 0, "dog": 1}`.
        class_dim: The axis of the predictions that holds the classes, 1 or -1. Needed only if the shapes fit both.
        intervals: The level of the confidence intervals, such as 0.9, for validation and test. "test" means 0.95
            for the test only. None turns them off.
        tune_threshold: A goal such as "f1" or "precision>=0.9". Each validation finds the best threshold for
            it, checkpoints store that threshold, and the test applies it.
        calibrate: With "temperature", each validation fits a temperature for the logits, checkpoints store it, and
            the test applies it.
        aggregate: "mean" or "max" pools the probabilities of each `unit`, and evaluates the units.
        save_predictions: Keep every sample's prediction in the report, as `compare` needs.
        max_score_bytes: The memory for stored scores on each process. Beyond it the scores go into histograms,
            and AUROC and its relatives become close approximations.
        seed: The seed of the bootstrap or jackknife that gives the intervals.
        preds: Where the predictions are: a key of the step's result, or the name of a submodule, whose output is
            taken. "loss" takes what the step passes to its loss, whatever it returns.
        target: Where the true classes are, in the step's result or else in the batch: a key, a position, an
            attribute, or a dotted path such as "graph.y".
        mask: Where the mask is, like `target`. It is true where a sample, row or cell counts. By default it is the
            mask of the step's loss. False says that there is none. "~padding" negates one, and "{stage}_mask" stands
            for "train_mask", "val_mask" and "test_mask".
        weights: Where each sample's weight is, like `target`.
        ids: Where each sample's id is, like `target`. Each id counts once, and names the sample in the report.
        groups: Where the values for slices are, each like `target`, as in `["site"]`. In a dict, the keys name them.
        unit: Where each sample's patient, slide or video is named, like `target`. Intervals, tests and findings then
            treat these units as the independent things.
        inputs: Where each sample's image, text or token ids are, like `target`, but a position means the batch first.
            Validation and test then keep a thumbnail or the text of the most confident mistakes. These go into the
            report files and the logs, so leave it out if the inputs are private.
        decode: For token ids: a function from one sample's list of ids to its text, such as `tokenizer.decode`.
        extract: A function `(outputs, batch)` that returns `(preds, target)`, or a dict as a step would.
        loss: Which loss to take the predictions from, if the step calls several: a position (0 is the first, -1
            the last) or a name such as "cross_entropy".
        prefix: The keys become `<prefix>/val/f1`. Use it to give each head of a model its own callback.
        prog_bar: The names of the metrics to show in the progress bar, or True for all.
        per_class: Also log each class's values, as `val/f1_per_class/<class>`.
        train: Also evaluate the predictions of each training epoch, as `train/f1`.
        x_axis: Whether loggers show the values against the "step" or the "epoch".

    Example:
        >>> import lightning as L
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from lightning_evalkit import EvalCallback
        >>> class Model(L.LightningModule):
        ...     def validation_step(self, batch):
        ...         x, y = batch
        ...         return {"logits": x, "target": y}
        >>> data = TensorDataset(torch.tensor([2.0, -1.0, 0.5, -3.0]), torch.tensor([1, 0, 0, 0]))
        >>> callback = EvalCallback(["accuracy", "recall"])
        >>> trainer = L.Trainer(callbacks=[callback], accelerator="cpu", logger=False, enable_progress_bar=False)
        >>> trainer.validate(Model(), DataLoader(data, batch_size=2), verbose=False)
        [{'val/accuracy': 0.75, 'val/recall': 1.0}]
        >>> callback.reports["val"].num_samples
        4
    """

    def __init__(
        self,
        metrics: list[str | nn.Module] | dict[str, str | nn.Module] | None = None,
        *,
        task: Literal["binary", "multiclass", "multilabel"] | None = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        threshold: float | list[float] | None = None,
        average: Literal["default", "micro", "macro", "weighted", "binary", "samples", "none"] | None = "default",
        labels: list[int | str] | None = None,
        ignore_index: int | float | Literal["nan"] | None = None,
        zero_division: float | Literal["nan", "warn"] | None = None,
        scores: Literal["auto", "logits", "probabilities"] | None = None,
        class_names: list[str] | dict[Any, Any] | None = None,
        class_dim: int | None = None,
        intervals: Literal["test"] | float | None = "test",
        tune_threshold: str | None = None,
        calibrate: Literal["temperature"] | None = None,
        aggregate: Literal["mean", "max"] | None = None,
        save_predictions: bool = False,
        max_score_bytes: int = 2**30,
        seed: int = 0,
        preds: str | int | None = None,
        target: str | int | None = None,
        mask: str | int | Literal[False] | None = None,
        weights: str | int | None = None,
        ids: str | int | None = None,
        groups: list[str | int] | dict[str, str | int] | str | int | None = None,
        unit: str | int | None = None,
        inputs: str | int | None = None,
        decode: Callable[[list[int]], str] | None = None,
        extract: Callable[[Any, Any], Any] | None = None,
        loss: int | str | None = None,
        prefix: str = "",
        prog_bar: bool | list[str] = False,
        per_class: bool = False,
        train: bool = False,
        x_axis: Literal["step", "epoch"] = "step",
    ) -> None:
        intervals_in_test_only = intervals == "test"
        if intervals_in_test_only:
            intervals = TEST_CONFIDENCE
        evaluation = Options.from_arguments(locals())  # Those that `Evaluator` has too, by their names.
        self._options = CallbackOptions(
            metrics=resolve_metrics(metrics),  # type: ignore[arg-type]
            evaluation=evaluation,
            intervals_in_test_only=intervals_in_test_only,
            scores_from_values=scores == "auto",
            extract=extract,
            lookups=Lookups.create(
                preds=preds, target=target, mask=mask, weights=weights, ids=ids, unit=unit, inputs=inputs, groups=groups
            ),
            loss=loss,
            prefix=prefix,
            prog_bar=[prog_bar] if isinstance(prog_bar, str) else to_plain(prog_bar),
            per_class=per_class,
            train=train,
            x_axis=x_axis,
            decode=decode,
        )
        self._results = LatestResults(thresholds=TunedThresholds(self._options.tuning_options))
        self._spawn_folder = SpawnFolder()
        self._publisher = Publisher()
        # These belong to the current call of `fit`, `validate` or `test`.
        self._stages: dict[str, Stage] = {}
        self._sanity_error: str | None = None
        self._checkpoint_step: int | None = None
        # Lightning reads the key in every hook. Only a callback that tunes has a state to find by it.
        identity = self._options.key_root("val") if self._options.tuning_options else id(self)
        self._state_key = f"EvalCallback[{identity}]"

    @property
    def reports(self) -> ReportsByStage:
        """The latest report of each stage that has run, under "val", "test" and "train".

        With several loaders, a stage has a dict of reports by loader name.

        Example:
            >>> EvalCallback().reports
            {}
        """
        self._spawn_folder.receive_into(self._results)
        return self._results.reports

    def __getstate__(self) -> dict[str, Any]:
        self._spawn_folder.receive_into(self._results)
        return {**self.__dict__, "_stages": {}}

    # Checkpoints

    @property
    def state_key(self) -> str:
        """The name of this callback's state in a checkpoint."""
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        """The tuned thresholds and temperatures, which are all that a checkpoint stores of this callback."""
        self._spawn_folder.receive_into(self._results)
        return self._results.thresholds.state_dict()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Remember the checkpoint's step, to name it and to notice thresholds that were tuned at another."""
        self._checkpoint_step = checkpoint.get("global_step")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the tuned thresholds and temperatures from what `state_dict` returned."""
        self._results.thresholds.load_state_dict(state_dict, self._checkpoint_step)

    # The start and the end of `fit`, `validate` and `test`

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Create the stages that this run evaluates."""
        self._spawn_folder.receive_into(self._results)
        self._results.thresholds.begin_run(fitting=stage == "fit")
        self._sanity_error = None
        self._checkpoint_step = None
        budget = MemoryBudget()
        self._stages = {
            name: Stage(name, self._options, self._results, trainer.is_global_zero, budget)
            for name in self._options.stages_in(stage)
        }
        if self._stages:
            # The indices name the saved predictions, and the mistakes.
            lists_mistakes = stage == "test" or self._options.lookups.inputs is not None
            needs_indices = self._options.evaluation.save_predictions or lists_mistakes
            loaders.record_loaders(trainer, self._options.train, needs_indices)
        if stage == "fit" and not self._options.train and trainer.is_global_zero:
            setup_checks.warn_without_validation_step(pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Wait for the writers, print the test's report, and send the results of a spawned process to its parent."""
        if stage == "fit":
            self._results.thresholds.end_fit(trainer.global_step)
        loaders.stop_recording_loaders(trainer)
        stages = self._stages
        for eval_stage in stages.values():
            eval_stage.discard_pass()
            if not eval_stage.has_begun and trainer_internals.skipped_evaluation(trainer):
                self._evaluate_without_batches(trainer, pl_module, eval_stage)
        self._stages = {}
        self._publisher.close()
        if "test" in stages and trainer.is_global_zero and trainer.test_loop.verbose:
            print_reports(stages["test"].reports, self._options.key_root("test"))
        if trainer_internals.is_spawned(trainer):
            self._return_to_parent(trainer, list(stages.values()))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Drop the unfinished pass, so that the callback can be used again."""
        loaders.stop_recording_loaders(trainer)
        stages = self._stages
        self._stages = {}
        if trainer.state.fn == "fit":
            self._results.thresholds.end_fit(trainer.global_step)
        for stage in stages.values():
            stage.discard_pass()
            stage.key_logger.add_advice_to(exception)
        self._publisher.close()

    # Validation

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Begin a pass over the validation loaders."""
        self._evaluation_stage().begin_pass(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Watch the step for what may hold its predictions."""
        self._evaluation_stage().before_step(pl_module, batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Add the step's predictions."""
        stage = self._evaluation_stage()
        stage.after_step(trainer, outputs, batch, batch_idx, dataloader_idx)
        stage.check_first_step(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Compute the reports and log their values."""
        stage = self._evaluation_stage()
        stage.stop_watching()
        if not trainer.sanity_checking:
            stage.finish_pass(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write curves, tables and files, or raise what the sanity check found."""
        stage = self._evaluation_stage()
        if not trainer.sanity_checking:
            self._publish(trainer, stage)
            return
        # Only now has the module logged all its keys. Several ranks raise together, in `on_train_start`.
        self._sanity_error = stage.end_sanity_check(trainer)
        if self._sanity_error is not None and trainer.world_size == 1:
            raise ValueError(self._sanity_error)

    # The test differs from validation only in its start.

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Begin a pass over the test loaders, with the tuned thresholds and temperatures."""
        if self._options.tuning_options:
            self._results.thresholds.restore_for_test(trainer, self.state_key)
        self._evaluation_stage().begin_pass(trainer)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Raise on all ranks what any has found. This is the first hook that a rank without validation reaches."""
        if trainer.world_size > 1:
            formats = self._stages["val"].sanity_formats if "val" in self._stages else {}
            setup_checks.check_all_ranks_can_validate(trainer, self._sanity_error, formats)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """With `train=True`, begin the epoch's pass and watch the step's loss."""
        stage = self._stages.get("train")
        if stage is None:
            return
        if not stage.is_running:  # An epoch that is resumed in the middle has no hook for its start.
            stage.begin_pass(trainer)
        stage.before_step(pl_module, batch, 0)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """With `train=True`, add the step's predictions."""
        stage = self._stages.get("train")
        if stage is not None and stage.is_running:
            stage.after_step(trainer, outputs, batch, batch_idx, 0)
            stage.check_first_step(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """With `train=True`, compute, log and write the epoch's report."""
        stage = self._stages.get("train")
        if stage is None:
            return
        stage.stop_watching()
        if not stage.is_running:
            stage.begin_pass(trainer)
        stage.finish_pass(trainer)
        self._publish(trainer, stage)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write the figures that were held back, while the loggers are still open."""
        self._publisher.write_held_pictures()

    # Shared by the hooks

    def _evaluation_stage(self) -> Stage:
        """A run has a validation stage or a test stage, never both."""
        return self._stages.get("val") or self._stages["test"]

    def _publish(self, trainer: Trainer, stage: Stage) -> None:
        # Callbacks with one prefix can log different keys, but their curves and files would get the same names.
        key_root = self._options.key_root(stage.name)
        same_prefix = [
            other
            for other in trainer.callbacks  # type: ignore[attr-defined]
            if isinstance(other, EvalCallback) and other._options.key_root(stage.name) == key_root
        ]
        position = same_prefix.index(self) if self in same_prefix else 0
        suffix = f"-{position + 1}" if position else ""
        stage.publish(trainer, self._publisher, suffix, self._checkpoint_step)
        stage.messages.emit_warnings()

    def _evaluate_without_batches(self, trainer: Trainer, pl_module: LightningModule, stage: Stage) -> None:
        """Lightning called no hook on this rank, and the other ranks wait for it at the end of their pass."""
        if trainer.testing:
            self.on_test_epoch_start(trainer, pl_module)
        else:
            self.on_validation_epoch_start(trainer, pl_module)
        stage.finish_pass(trainer, can_log=False)
        self._publish(trainer, stage)

    def _return_to_parent(self, trainer: Trainer, stages: list[Stage]) -> None:
        if trainer.local_rank == 0:
            Failures().attempt("the reports for the parent process", lambda: self._spawn_folder.send(self._results))
        for stage in stages:
            stage.key_logger.trim_for_parent(trainer)


def use_fold_units(callback: EvalCallback, fold_units: FoldUnits) -> None:
    """For `cross_validate`. It is no option of the callback, because only a k-fold run knows the dataset's groups."""
    callback._options = replace(callback._options, fold_units=fold_units)
