"""Evaluates the saved predictions of reports again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_evalkit.analysis.reporting import build_report
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.result import SyncResult
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import TASKS
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.registry import Metrics, from_recipe
from lightning_evalkit.options import RUN_OPTIONS, Options
from lightning_evalkit.progress import progress_bars
from lightning_evalkit.report import Report, Result
from lightning_evalkit.report.records import array_fields

# Saved units are pooled already, and saved scores have the temperature that their report applied.
_DONE_BEFORE_SAVING = ("aggregate", "calibrate", "temperature")


def saved_samples(report: Report, title: str = "The report") -> Batch:
    """`title` is what an error calls the report."""
    if not isinstance(report, Report):
        raise ValueError(
            f"{title} is a {type(report).__name__}, not a Report. Pass one report, such as Report.load(path)."
        )
    if report.predictions is None:
        raise ValueError(f"{title} holds no predictions. Evaluate with save_predictions=True.")
    return Batch(**array_fields(report.predictions))


def saved_format(report: Report, samples: Batch, score_type: str) -> InputFormat:
    return InputFormat(
        task=TASKS[report.task](len(report.class_names)),
        score_columns=0 if samples.scores is None else samples.scores.shape[1],
        ignore_index=Options.create(ignore_index=report.ignore_index).ignore_index,
        declared_score_type=None if samples.scores is None else score_type,
        declared_class_names=tuple(report.class_names),
        has_weights=samples.weights is not None,
        has_ids=samples.ids is not None,
        groups=tuple(samples.groups),
        has_units=samples.units is not None,
    )


def saved_metrics(report: Report) -> dict[str, Metric]:
    """The report's built-in metrics. A user's own cannot be stored."""
    return {name: from_recipe(result.recipe) for name, result in report.results.items() if result.recipe}


def states_from_predictions(
    reports: Sequence[Report], samples: Sequence[Batch], metrics: Metrics, run_options: Options
) -> tuple[MetricCollection, SyncResult]:
    """Of `samples`, which come from `reports`, as one dataset. The reports say what the data is."""
    first = reports[0]
    options = Options.create(
        task=first.task,
        ignore_index=first.ignore_index,
        threshold=first.threshold,
        **{name: getattr(run_options, name) for name in RUN_OPTIONS if name not in _DONE_BEFORE_SAVING},
    )
    collection = MetricCollection(metrics, options)
    # One part of a dataset can look like probabilities where another shows that they are logits.
    score_type = "logits" if any(report.scores == "logits" for report in reports) else first.scores
    for report, batch in zip(reports, samples, strict=True):
        collection.pipeline.add_saved(batch, saved_format(report, batch, score_type))
    synced = collection.pipeline.sync(Ranks.alone())
    assert synced is not None
    flattened = any(report.flattened for report in reports)
    ids_are_indices = all(report.ids_are_indices for report in reports)
    return collection, replace(synced, flattened=flattened, ids_are_indices=ids_are_indices, aggregate=first.aggregate)


def result_from_predictions(report: Report, metric_class: str) -> Result:
    """A built-in metric that the report lacks, with an interval at the report's level."""
    metric = from_recipe({"class": metric_class, "options": {}, "tuned": None})
    assert report.predictions is not None
    without_slices = replace(report, predictions=replace(report.predictions, ids=None, groups={}))
    again = report_from_predictions([without_slices], [metric], Options(intervals=report.confidence))
    return again.results[metric.name]


def report_from_predictions(reports: Sequence[Report], metrics: Metrics, run_options: Options) -> Report:
    """One report of all the reports' predictions."""
    with progress_bars(), np.errstate(all="ignore"):
        samples = [saved_samples(report) for report in reports]
        if any(batch.ids is None for batch in samples):  # Folds of an earlier version have no recorded indices.
            samples = [replace(batch, ids=None) for batch in samples]
        return build_report(*states_from_predictions(reports, samples, metrics, run_options))
