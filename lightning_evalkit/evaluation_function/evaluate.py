"""The report of predictions that are all at hand, in one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_evalkit.analysis.reporting import compute_report
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.evaluation_function import extras, frames
from lightning_evalkit.evaluation_function.encoding import encode_classes
from lightning_evalkit.evaluation_function.multilabel import encode_multilabel, is_multilabel
from lightning_evalkit.evaluation_function.settings import EvaluationSettings
from lightning_evalkit.evaluation_function.values import read_values
from lightning_evalkit.inputs.sample_inputs import check_decode
from lightning_evalkit.messages import warn
from lightning_evalkit.metrics.registry import Metrics
from lightning_evalkit.report import Report


def evaluate(
    preds: Any,
    target: Any,
    metrics: Metrics | None = None,
    *,
    pos_label: Any = None,
    weights: Any = None,
    ids: Any = None,
    groups: Any = None,
    mask: Any = None,
    unit: Any = None,
    inputs: Any = None,
    decode: Callable[[list[int]], str] | None = None,
    **options: Any,
) -> Report:
    """Evaluate predictions that you already have. The report has 95% intervals, and keeps the predictions.

    The data can be tensors, NumPy arrays, lists, lists of sequences of different lengths, or pandas or polars Series
    and DataFrames. Rows are paired by position, so all pandas objects must have the same index. The classes are
    found in the data. Only this process's data counts, also under DDP.

    Args:
        preds: Predicted labels; one score per sample, for the positive one of two classes; or a score for each
            class or label. Scores are logits or probabilities. A DataFrame's columns are matched to the labels by
            name. Columns without names are the classes 0, 1, 2 and so on, or else the labels in sorted order.
        target: The true labels: text, booleans or whole numbers, such as 1 to 5, or -1 and +1. For a multilabel
            task, a column of 0 and 1 for each label.
        metrics: Names such as "f1", or metric modules, as for `Evaluator`. The default is accuracy, precision,
            recall, F1 and, if `preds` holds scores, AUROC.
        pos_label: The positive one of two classes. A single score is that of this class. It is 1 or True by
            default, if the other label is 0, -1 or False. Without a positive class, both classes are averaged.
        weights: One weight per sample, or one per token or pixel.
        ids: An integer or string that names each sample. Each id counts once. By default it is the position.
        groups: For slices: a dict from a name to one value per sample, a DataFrame, or a Series with a name.
        mask: True or 1 where something counts: one value per sample, one per token or pixel, or one per label of a
            multilabel target.
        unit: An integer or string per sample that names its patient, slide or video.
        inputs: An image, a string, token ids or a vector of features per sample. The listed mistakes then have a
            thumbnail or their text.
        decode: For token ids: a function from one sample's list of ids to its text, such as `tokenizer.decode`.
        **options: Those of `Evaluator`, such as `threshold`, `average`, `aggregate` and `calibrate`. `labels` and
            `ignore_index` name labels as `target` has them. `intervals=None` and `save_predictions=False` save
            time and memory.

    Returns:
        The `Report`. Print it to read it.

    Raises:
        ValueError: If values are missing, or if the data leaves the classes or the positive class open. The message
            says what to add.

    Example:
        >>> from lightning_evalkit import evaluate
        >>> evaluate(["cat", "dog", "dog"], ["cat", "cat", "dog"]).per_class("recall")
        {'cat': 0.5, 'dog': 1.0}
        >>> report = evaluate([0.1, 0.4, 0.35, 0.8], ["ham", "ham", "spam", "spam"], pos_label="spam")
        >>> report["auroc"], report.mistakes[0].id
        (0.75, 2)
    """
    settings = EvaluationSettings(metrics, pos_label, options)
    check_decode(decode)
    groups = extras.groups_by_name(groups)
    arguments = {"preds": preds, "target": target, "weights": weights, "ids": ids, "mask": mask, "unit": unit}
    arguments["inputs"] = inputs
    frames.check_same_index(arguments | {f"groups[{name!r}]": values for name, values in groups.items()})

    preds = read_values("preds", preds)
    target = read_values("target", target)
    if not (preds.array.size and target.array.size):
        raise ValueError(f"There is nothing to compute: {'target' if preds.array.size else 'preds'} is empty.")
    extras.check_same_lengths(preds, target)
    mask = extras.read_numbers("mask", mask, target)
    encode = encode_multilabel if is_multilabel(preds, target, settings.request) else encode_classes
    encoded = encode(preds, target, mask, settings.request)
    notes = encoded.notes | settings.notes(encoded.classes) | extras.batches_note(target)
    # Before the metrics are computed, as a warning may explain their error.
    for text in notes.values():
        warn(text)

    collection = settings.collection(encoded)
    collection.pipeline.mistakes.decode = decode
    collection.pipeline.update(
        encoded.preds,
        encoded.target,
        weights=extras.read_numbers("weights", weights, target, may_be_missing=encoded.mask is not None),
        ids=np.arange(len(encoded.target)) if ids is None else extras.read_names("ids", ids),
        groups={name: extras.read_names(f"groups[{name!r}]", values) for name, values in groups.items()},
        mask=encoded.mask,
        unit=extras.read_names("unit", unit),
        inputs=inputs,
    )
    report, _ = compute_report(collection, Ranks.alone())
    assert report is not None
    for text in report.notes.values():
        warn(text)
    report.notes = notes | report.notes
    report.ids_are_indices = ids is None and report.predictions is not None and report.aggregate is None
    return report
