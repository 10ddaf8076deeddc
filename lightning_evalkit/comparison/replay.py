"""Evaluates saved predictions again."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.merging import CoverageResult
from lightning_evalkit.metrics import registry
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.registry import Metrics
from lightning_evalkit.options import RUN_OPTIONS, Options
from lightning_evalkit.report import Report


def saved_rows(report: Report, title: str = "The report") -> Batch:
    if not isinstance(report, Report):
        raise ValueError(
            f"{title} is a {type(report).__name__}, not a Report. Pass one report, such as Report.load(path)."
        )
    if report.predictions is None:
        raise ValueError(f"{title} holds no predictions. Evaluate with save_predictions=True.")
    return Batch(**vars(report.predictions))


def stored_metrics(report: Report) -> dict[str, Metric]:
    """The report's built-in metrics. A user's own cannot be stored."""
    return {name: registry.from_recipe(result.recipe) for name, result in report.results.items() if result.recipe}


def replayed(reports: Sequence[Report], rows: Sequence[Batch], metrics: Metrics, analyses: Options) -> MetricCollection:
    """An evaluation that has been fed `rows`, which come from `reports`."""
    first = reports[0]
    # One part of a dataset can look like probabilities where another shows that they are logits.
    kind = "logits" if any(report.scores == "logits" for report in reports) else first.scores
    threshold = tuple(first.threshold) if isinstance(first.threshold, list) else first.threshold
    options = Options(
        first.task,
        ignore_index=first.ignore_index,
        threshold=threshold,
        **{n: getattr(analyses, n) for n in RUN_OPTIONS},
    )
    evaluation = MetricCollection(metrics, options)
    for report, batch in zip(reports, rows, strict=True):
        layout = Layout(
            report.task,
            len(report.class_names),
            0 if batch.scores is None else batch.scores.shape[1],
            report.ignore_index,
            None if batch.scores is None else kind,
            tuple(report.class_names),
            batch.weights is not None,
            batch.ids is not None,
            tuple(batch.groups),
        )
        evaluation.replay(batch, layout)
    return evaluation


def pool(reports: Sequence[Report], metrics: Metrics | None = None, analyses: Options | None = None) -> Report:
    """One report of all the reports' predictions, by default with the first one's metrics."""
    rows = [saved_rows(report) for report in reports]
    analyses = analyses or Options(save_predictions=True)
    evaluation = replayed(reports, rows, metrics or stored_metrics(reports[0]), analyses)
    report = evaluation.compute(
        Ranks.alone(), _Settled(CoverageResult(flattened=any(each.flattened for each in reports)))
    )
    assert report is not None
    return report


class _Settled:
    """A census whose verdict is known."""

    def __init__(self, verdict: CoverageResult) -> None:
        self._verdict = verdict

    def record(self) -> None:
        return None

    def check_coverage(self, shares: list[None], distinct_ids: int | None) -> CoverageResult:
        return self._verdict
