"""Puts a report together from merged states."""

from __future__ import annotations

from dataclasses import replace
from itertools import repeat

import numpy as np

from lightning_evalkit.analysis.curves import curves
from lightning_evalkit.analysis.findings import findings
from lightning_evalkit.analysis.intervals import intervals
from lightning_evalkit.analysis.mistakes import most_confident
from lightning_evalkit.analysis.thresholds import Goal
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.merging import Dataset, Merged
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics import ConfusionMatrix
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.outcome import FOLDED, Outcome, doubts, folding_note
from lightning_evalkit.metrics.plan import Plan, check_something_counts
from lightning_evalkit.metrics.registry import recipe
from lightning_evalkit.progress import progress
from lightning_evalkit.report import Confusion, Predictions, Reliability, Report, Result
from lightning_evalkit.states.scores import Ranking
from lightning_evalkit.states.slices import SliceKey, split
from lightning_evalkit.states.sums import CalibrationBins
from lightning_evalkit.states.tallies import ConfusionCounts


def assemble(dataset: Dataset, plan: Plan, goal: Goal | None) -> tuple[Report, Thresholds | None]:
    """The report, and the tuned thresholds if there is a goal."""
    whole, layout = dataset.whole, dataset.whole.layout
    check_something_counts(whole)
    possible, obstacles = plan.possible(layout)
    metrics = {name: metric for name, metric in possible.items() if not isinstance(metric, ConfusionMatrix)}
    report, outcomes = _scored(whole, metrics, plan)
    report.notes = {**dataset.notes, **obstacles, **report.notes}
    if dataset.folded:
        report.notes[FOLDED] = " ".join(
            [folding_note(outcomes, plan.analyses.max_score_bytes), report.notes.get(FOLDED, "")]
        ).strip()
    if Ranking() in whole.states:
        report.curves = curves(whole.states[Ranking()], layout, whole.kind)
    _add_slices(report, dataset, metrics, plan)
    report.flattened = dataset.verdict.flattened
    report.findings = findings(report, dataset, plan.counts(layout))
    report.mistakes = most_confident(dataset.excerpts)
    if plan.analyses.intervals:
        _add_intervals(report, dataset, plan)
    if plan.analyses.save_predictions and dataset.rows is not None:
        report.predictions = Predictions(**vars(dataset.rows.copy()))
    return report, None if goal is None else _tune(report, whole, plan, goal)


def _scored(merged: Merged, metrics: dict[str, Metric], plan: Plan) -> tuple[Report, dict[str, Outcome]]:
    layout = merged.layout
    outcomes = {name: metric._outcome(merged) for name, metric in metrics.items()}
    counts, dtype = merged.states[plan.counts(layout)], plan.counts(layout).dtype(layout)
    report = Report(
        layout.task,
        merged.kind,
        merged.num_samples,
        merged.num_rows,
        layout.names(),
        counts.support.astype(dtype),
        {name: _result(outcomes[name], metric) for name, metric in metrics.items()},
        reliability=_reliability(merged),
        ignore_index=layout.ignore_index,
        notes=doubts(outcomes, layout),
    )
    if cuts := plan.counts(layout).cuts:
        report.threshold = cuts.shown(per_label=False)
    if layout.task == "multilabel":
        report.label_confusion = counts.matrices().astype(dtype)
    elif layout.task == "binary":
        report.confusion = _filled_cells(counts.matrices()[-1].astype(dtype))
    elif ConfusionCounts() in merged.states:
        report.confusion = _filled_cells(merged.states[ConfusionCounts()])
    return report, outcomes


def _add_slices(report: Report, dataset: Dataset, metrics: dict[str, Metric], plan: Plan) -> None:
    silent: dict[str, list[str]] = {}
    for (group, value), merged in dataset.slices.items():
        part = report.slices.setdefault(group, {})[value] = _scored(merged, metrics, plan)[0]
        for name, result in part.results.items():
            if result.value is not None and (np.isnan(result.value) or metrics[name]._is_moot(merged)):
                part.results[name] = replace(result, informative=False)
                silent.setdefault(f"{group} = {value}", []).append(name)
    if silent:
        names = dict.fromkeys(name for own in silent.values() for name in own)
        report.notes["slices"] = (
            f"The slices {listed(silent)} lack a class, so {listed(names)} can say nothing there and leave them out of "
            "the worst slice. Merge small slices."
        )


def _add_intervals(report: Report, dataset: Dataset, plan: Plan) -> None:
    keys: list[SliceKey] = [None, *dataset.slices]
    samples = zip(keys, repeat(None)) if dataset.rows is None else split(dataset.rows)
    for key, rows in progress(samples, len(keys), "Intervals"):
        part, merged = (report, dataset.whole) if key is None else (report.slice(*key), dataset.slices[key])
        part.confidence = plan.analyses.intervals
        for name, (bounds, method) in intervals(part.results, merged, rows, dataset, plan).items():
            part.results[name] = replace(part.results[name], interval=bounds, interval_method=method)


def _result(outcome: Outcome, metric: Metric) -> Result:
    return Result(
        None if outcome.value is None else float(outcome.value),
        outcome.per_class,
        metric.higher_is_better,
        outcome.average,
        error_bound=None if outcome.error_bound is None else float(np.nanmax(outcome.error_bound, initial=0)),
        recipe=recipe(metric),
    )


def _filled_cells(matrix: np.ndarray) -> Confusion:
    true, predicted = np.divmod(np.flatnonzero(matrix != 0), len(matrix))
    return Confusion(true, predicted, matrix[true, predicted])


def _reliability(merged: Merged) -> Reliability | None:
    for spec, state in merged.states.items():
        if isinstance(spec, CalibrationBins):
            weight, stated, hits = state.sum(1)
            used = weight > 0
            return Reliability(stated[used] / weight[used], hits[used] / weight[used], weight[used])
    return None


def _tune(report: Report, whole: Merged, plan: Plan, goal: Goal) -> Thresholds:
    layout = whole.layout
    assert plan.cuts is not None
    tuning = goal.tune(whole.states[Ranking()], layout, whole.kind, plan.cuts, whole.states[plan.counts(layout)])
    report.tuned_threshold = tuning.cuts.shown(per_label=layout.task == "multilabel")
    report.notes |= tuning.notes
    reason = "its threshold was tuned on these samples, so it is optimistic" if plan.analyses.intervals else None
    for name, metric in goal.metrics.items():
        report.results[f"{name}_tuned"] = replace(
            _result(tuning.outcomes[name], metric), interval_method=reason, recipe=None
        )
    return tuning.cuts
