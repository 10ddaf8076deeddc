"""Several metrics at once, in plain PyTorch or Fabric."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

import torch

from lightning_evalkit.analysis.reporting import compute_report
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.result import NO_SAMPLES
from lightning_evalkit.distributed.sampling import LoaderTracker, start_recording
from lightning_evalkit.inputs.sample_inputs import check_decode
from lightning_evalkit.messages import warn
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.registry import Metrics
from lightning_evalkit.options import DEFAULT, MAX_SCORE_BYTES, Options
from lightning_evalkit.report import Report


class Evaluator:
    """Evaluates a classifier with several metrics, in plain PyTorch or Fabric, and gives a `Report`.

    Call `update` for each batch, then `compute`, and `reset` before the next pass. Under DDP, pass the `loader`
    that the batches come from, or `ids` with each batch. Otherwise the samples that `DistributedSampler` repeats
    count twice.

    Args:
        metrics: Names such as "f1", or metric modules, in a list or in a dict by name. The default is accuracy,
            precision, recall, F1 and AUROC. A module only gives its settings, and its own state stays as it is.
            The names are accuracy, balanced_accuracy, top_5_accuracy, exact_match, precision, recall, specificity,
            f1, f2, jaccard, mcc, kappa, kappa_linear, kappa_quadratic, confusion_matrix, auroc, auroc_ovo,
            auroc_at_fpr_0.1, average_precision, recall_at_precision_0.9, recall_at_fpr_0.01, log_loss, brier and
            calibration_error. You can change the number in a name. These work too, and are reported as typed: acc,
            ppv, sensitivity, tpr, tnr, iou, miou, auc, roc_auc, ap, auprc, pr_auc, nll and ece.
            For diagnostic tests there are npv, youden, net_benefit, eer, precision_at_recall_0.9,
            specificity_at_recall_0.9, calibration_slope and calibration_intercept. For images and tokens there are
            dice, entity_f1, entity_precision and entity_recall.
        task: "binary", "multiclass" or "multilabel". By default the shapes of the first batch tell it.
        num_classes: The number of classes. It is needed only if the predictions are class indices.
        num_labels: The number of labels. Setting it makes the task multilabel.
        threshold: The probability from which a binary or multilabel score is positive, also for logits. One
            number, or one per label. The default is 0.5.
        average: "macro", "micro" or "weighted"; "binary" for the second of two classes; "samples" for the mean
            over samples; None or "none" for one value per class. By default it is "binary" for a binary task, and
            otherwise "macro". It does not apply to accuracy.
        labels: The classes that an average covers, by index or name, as in scikit-learn. All rows still count.
        ignore_index: Targets with this value do not count. It is a whole number, or float("nan").
        zero_division: The value of 0/0: 0, 1 or float("nan"). With "warn" it is 0, with a warning.
        scores: "logits" or "probabilities". With "auto" they are logits if any of them is outside 0 to 1.
        class_names: A name for each class, for tables, curves and messages: a list, or a dict such as
            `{0: "cat", 1: "dog"}` or `{"cat": 0, "dog": 1}`.
        class_dim: 1 or -1: the dimension of the classes, where the shapes fit both.
        intervals: A confidence level such as 0.95, to get `report.interval(name)`.
        tune_threshold: Find the best threshold for a count metric such as "f1", or under a constraint:
            "precision>=0.9", "recall>=0.9", "specificity>=0.9" or "fpr<=0.01". It is `report.tuned_threshold`.
        calibrate: "temperature" finds the temperature that gives the lowest log loss. It is `report.temperature`.
        temperature: Divide the logits by this number, as on test data after `calibrate` on validation data.
        aggregate: "mean" or "max" pools the probabilities of each `unit`, and evaluates the units.
        save_predictions: Keep all predictions in the report, as `compare` needs them.
        max_score_bytes: The memory for stored scores on each rank. Past it, ranking metrics such as AUROC come
            from histograms, with a warning.
        seed: For the bootstrap or jackknife behind the intervals.
        decode: For `inputs` that are token ids: a function from one sample's list of ids to its text, such as
            `tokenizer.decode`. `compute` calls it for the listed mistakes only.
        loader: The `DataLoader` that the batches come from, so that its sampler's padding is left out. Create
            the evaluator before you iterate the loader.
        process_group: The ranks that share the data. By default, all.

    Example:
        >>> import torch
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["accuracy", "auroc"])
        >>> evaluator.update(torch.tensor([0.1, 0.4, 0.35, 0.8]), torch.tensor([0, 0, 1, 1]))
        >>> dict(evaluator.compute())
        {'accuracy': 0.75, 'auroc': 0.75}
    """

    def __init__(
        self,
        metrics: Metrics | None = None,
        *,
        task: str | None = None,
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
        intervals: float | None = None,
        tune_threshold: str | None = None,
        calibrate: str | None = None,
        temperature: float | None = None,
        aggregate: str | None = None,
        save_predictions: bool = False,
        max_score_bytes: int = MAX_SCORE_BYTES,
        seed: int = 0,
        decode: Callable[[list[int]], str] | None = None,
        loader: Any = None,
        process_group: Any = None,
    ) -> None:
        check_decode(decode)
        self._collection = MetricCollection(metrics, Options.from_arguments(locals()))
        self._pipeline = self._collection.pipeline
        self._pipeline.mistakes.decode = decode
        self._loader = loader
        self._process_group = process_group
        self._tracker: LoaderTracker | None = None
        self._has_had_a_batch = False
        self._prefix = ""
        self._postfix = ""
        self._record_loader()

    def update(
        self,
        preds: Any,
        target: Any,
        weights: Any = None,
        ids: Any = None,
        groups: Mapping[str, Any] | None = None,
        *,
        mask: Any = None,
        unit: Any = None,
        inputs: Any = None,
    ) -> None:
        """Add a batch. It does not wait for the device, so `compute` is what reports invalid values.

        Args:
            preds: Logits, probabilities or labels, as a tensor, array or list: `(N,)` for a binary task, `(N, C)`
                for a multiclass or multilabel one. More dimensions hold tokens or pixels.
            target: The true classes `(N,)`, or for a multilabel task zeros and ones `(N, C)`. With `class_names`,
                true and predicted classes can be given by name.
            weights: One weight per sample, or one per token or pixel.
            ids: An integer or string that names each sample. Each id counts once, and the report lists the most
                confident mistakes.
            groups: For slices: a dict from a name to one integer or string per sample.
            mask: True or 1 where something counts: one value per sample, one per token or pixel, or one per label
                of a multilabel target. What stands in the other places is not checked and changes nothing.
            unit: An integer or string per sample that names its patient, slide or video. Intervals, tests and findings
                then treat the units as the independent things. The values change only with `aggregate`.
            inputs: An image, a string, token ids or a vector of features per sample, in every batch or in none. The
                report lists the most confident mistakes, each with a thumbnail or its text, and so does its file.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.9, 0.2, 0.8, 0.1], [1, 0, 0, 0], groups={"site": ["A", "A", "B", "B"]})
            >>> evaluator.compute().slice("site", "B")["accuracy"]
            0.5
        """
        try:
            # The positions of the samples that are not the sampler's padding.
            keep = None if self._loader is None else self._without_padding(preds, target, ids)
            self._pipeline.update(preds, target, weights, ids, groups, mask=mask, unit=unit, inputs=inputs, keep=keep)
        except ValueError as error:
            if self._tracker is not None:
                self._tracker.undo()
            self._pipeline.raise_or_defer(error, self._ranks())
        if not self._has_had_a_batch:
            self._advise_on_cost()

    def compute(self) -> Report:
        """Evaluate all batches since the last `reset`, on all ranks. Under DDP every rank must call it.

        Returns:
            The report, the same on every rank. It maps each metric's name to its value, and prints as a table.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["recall"], class_names=["healthy", "ill"])
            >>> evaluator.update([0.9, 0.2, 0.1], [1, 1, 0])
            >>> evaluator.compute().per_class("recall")
            {'healthy': 1.0, 'ill': 0.5}
        """
        tracker = None if self._loader is None else self._loader_tracker()
        report, _ = compute_report(self._collection, self._ranks(), tracker)
        if report is None:
            raise ValueError(NO_SAMPLES)
        for text in report.notes.values():
            warn(text)
        self._rename_results(report)
        return report

    def reset(self) -> None:
        """Forget all batches. Call it before each new pass.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.1, 0.9], [1, 0])
            >>> evaluator.reset()
            >>> evaluator.update([0.1, 0.9], [0, 1])
            >>> evaluator.compute()["accuracy"]
            1.0
        """
        self._pipeline.reset()
        self._tracker = None

    def clone(self, prefix: str | None = None, postfix: str | None = None) -> Evaluator:
        """Make an independent copy, for example for another stage.

        Args:
            prefix: Text to put before each metric's name in the copy's reports. It replaces an earlier prefix.
            postfix: The same, after the name.

        Returns:
            An evaluator with the same metrics and options, and with the batches so far. It shares the `loader`.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> val_metrics = Evaluator(["accuracy"]).clone(prefix="val/")
            >>> val_metrics.update([0.9, 0.2], [1, 1])
            >>> dict(val_metrics.compute())
            {'val/accuracy': 0.5}
        """
        for name, text in (("prefix", prefix), ("postfix", postfix)):
            if not isinstance(text, str | None):
                raise ValueError(f'{name}={text!r} must be a string, such as "val/".')
        if self._tracker is not None:
            raise ValueError(
                "This Evaluator is following a pass of its loader, which a copy could not take over. Call clone() "
                "before the first update(), or after reset()."
            )
        shared = {id(part): part for part in (self._loader, self._process_group)}
        clone = copy.deepcopy(self, shared)
        clone._prefix = self._prefix if prefix is None else prefix
        clone._postfix = self._postfix if postfix is None else postfix
        return clone

    def to(self, device: torch.device | str | int) -> Evaluator:
        """Move the states. This is rarely needed, as they follow the data by themselves.

        Args:
            device: As for `Tensor.to`.

        Returns:
            This evaluator.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator().to("cpu")
        """
        self._pipeline.move(torch.device(device))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_collection" in state:  # The pickles of earlier versions have other attributes.
            self._record_loader()

    def _advise_on_cost(self) -> None:
        self._has_had_a_batch = self._pipeline.input_format is not None
        advice = self._collection.cost_advice()
        # No warning, which a filter could turn into an error: nothing is wrong with the results.
        if advice and self._ranks().rank == 0:
            logging.getLogger("lightning_evalkit").warning(advice)

    def _rename_results(self, report: Report) -> None:
        report.results = {f"{self._prefix}{name}{self._postfix}": result for name, result in report.results.items()}
        for slices in report.slices.values():
            for slice_report in slices.values():
                self._rename_results(slice_report)

    def _record_loader(self) -> None:
        needs_indices = self._collection.options.save_predictions
        start_recording(self._loader, self, needs_indices=needs_indices, needs_batches=True)

    def _without_padding(self, preds: Any, target: Any, ids: Any) -> list[int] | None:
        has_batch_dim = isinstance(target, Sized) and getattr(target, "shape", None) != ()
        num_rows = len(target) if has_batch_dim else 1
        can_drop = self._pipeline.holds_all_batches
        return self._loader_tracker().keep(num_rows, target=target, preds=preds, ids=ids, can_drop=can_drop)

    def _loader_tracker(self) -> LoaderTracker:
        if self._tracker is None:
            self._tracker = LoaderTracker(self._loader, self._ranks())
            self._pipeline.holds_batches = self._tracker.may_repeat_samples
        return self._tracker

    def _ranks(self) -> Ranks:
        return Ranks(self._process_group, self._pipeline.device)
