"""`summarize`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_evalkit.analysis.comparison import Comparison, check_correction, with_holm
from lightning_evalkit.messages import listed, warn
from lightning_evalkit.metrics.registry import Metrics
from lightning_evalkit.options import Options
from lightning_evalkit.progress import progress_bars
from lightning_evalkit.report import Result
from lightning_evalkit.report.estimates import Estimate
from lightning_evalkit.report.records import merit
from lightning_evalkit.summary.differences import BaselineTests
from lightning_evalkit.summary.metric_choice import choose_metrics, result_of, shared_definition, with_new_metrics
from lightning_evalkit.summary.models import Entry, ModelRuns, read_models
from lightning_evalkit.summary.notes import coverage_notes, unranked_note, value_notes
from lightning_evalkit.summary.result import Summary
from lightning_evalkit.summary.same_data import check_data
from lightning_evalkit.summary.tables import SummaryContent

_MAX_DIGITS = 15


def summarize(
    models: Mapping[Any, Entry],
    metrics: Metrics | None = None,
    *,
    baseline: Any = None,
    intervals: float = 0.95,
    seed: int = 0,
    correction: str | None = None,
    digits: int | None = None,
) -> Summary:
    """Make the results table of several models, with a row for each model and a column for each metric.

    A cell has the mean and standard deviation over the seeds or folds, or a single report's value and interval.
    The best model is marked by each metric's direction, if all were evaluated on the same samples.

    Args:
        models: A dict from each model's name to a `Report`, the path of a saved one, a list of these with one
            for each seed, or the result of `cross_validate`.
        metrics: The columns, in their order. By default, each metric that any report has. A module, or a name
            that no report has, is computed from the saved predictions.
        baseline: The name of a model. This adds each other model's differences from it, with intervals and
            p-values that cover both the seeds and the samples. Those need reports with `save_predictions=True`.
        intervals: The confidence level of the differences.
        seed: For the bootstrap.
        correction: "holm" corrects the p-values for the number of all differences. The intervals stay as they are.
        digits: The number of decimals. By default 3, or up to 6 where the spread or the best value needs them.

    Returns:
        A `Summary`. It prints as a table, and has `to_pandas()`, `to_markdown()`, `to_latex()` and `plot()`.

    Raises:
        ValueError: If a metric's name has two meanings, or with `baseline` if the models saw different samples.

    Example:
        >>> from lightning_evalkit import Evaluator, summarize
        >>> def report_with(mistakes):
        ...     evaluator = Evaluator(["accuracy"])
        ...     evaluator.update([0] * mistakes + [1] * (100 - mistakes), [1] * 100)
        ...     return evaluator.compute()
        >>> summarize({"small": map(report_with, [20, 22, 24]), "large": map(report_with, [9, 10, 11])})
        model  seeds  accuracy
        small      3  0.780 ± 0.020
        large      3  0.900 ± 0.010 *
        * marks the best.
        Mean ± standard deviation over seeds.
    """
    check_correction(correction)
    _check_digits(digits)
    options = Options.create(intervals=intervals, seed=seed)
    level = options.intervals or 0.95
    rows = read_models(models)
    baseline = _baseline_name(baseline, rows)

    with progress_bars(), np.errstate(all="ignore"):
        names, modules = choose_metrics(rows, metrics)
        data = check_data(rows)
        if not data.can_rank and baseline is not None:
            raise ValueError(f"The models cannot be compared with {baseline!r}, as {data.mismatch}")
        rows = [with_new_metrics(model, modules, options) for model in rows]
        definitions = {name: shared_definition(rows, name) for name in names}
        if not data.can_rank:
            warn(unranked_note(data))
        estimates = {model.name: _estimates(model, names) for model in rows}
        if data.can_rank:
            for name, definition in definitions.items():
                _mark_best(estimates, name, definition)

        differences: dict[str, Comparison] = {}
        difference_notes = []
        if baseline is not None:
            tests = BaselineTests(rows, names, modules, level, options.seed)
            first = next(model for model in rows if model.name == baseline)
            others = [model for model in rows if model is not first]
            comparisons = [tests.compare(first, model, same_samples=data.mismatch is None) for model in others]
            if correction is not None:
                comparisons = with_holm(comparisons)
            differences = {model.name: comparison for model, comparison in zip(others, comparisons, strict=True)}
            methods = {change.method for comparison in comparisons for change in comparison.values()}
            difference_notes = coverage_notes(rows, methods) + tests.notes()
            if unrelated := [name for name, comparison in differences.items() if not comparison]:
                difference_notes.append(f"No metric in common with the baseline: {listed(unrelated)}.")

    content = SummaryContent(
        models=rows,
        definitions=definitions,
        estimates=estimates,
        notes=value_notes(rows, names, data),
        digits=digits,
        baseline=baseline,
        level=level,
        correction=correction,
        differences=differences,
        difference_notes=difference_notes,
    )
    return Summary(content)


def _check_digits(digits: Any) -> None:
    is_whole = isinstance(digits, int | np.integer) and not isinstance(digits, bool)
    if digits is not None and not (is_whole and 0 <= digits <= _MAX_DIGITS):
        raise ValueError(f"digits={digits!r} must be a whole number from 0 to {_MAX_DIGITS}, or None.")


def _baseline_name(baseline: Any, models: list[ModelRuns]) -> str | None:
    if baseline is None:
        return None
    names = [model.name for model in models]
    if str(baseline) not in names:
        raise ValueError(f"baseline={baseline!r:.60} is not the name of a model. The names are {listed(names, 20)}.")
    if len(names) == 1:
        raise ValueError(f"{names[0]!r} is the only model, so none can be compared with it. Leave out baseline.")
    return str(baseline)


def _estimates(model: ModelRuns, names: list[str]) -> dict[str, Estimate]:
    """Of the metrics that all of the model's reports have."""
    estimates = {}
    for name in names:
        results = [result for report in model.reports if (result := result_of(report, name))]
        values = np.array([result.value for result in results], float)
        if len(results) < len(model.reports):
            continue
        if len(results) == 1:
            estimates[name] = Estimate(float(values[0]), interval=results[0].interval)
        else:
            estimates[name] = Estimate(float(values.mean()), std=float(values.std(ddof=1)))
    return estimates


def _mark_best(estimates: dict[str, dict[str, Estimate]], name: str, definition: Result) -> None:
    """All that tie for it. A model without a rival is not marked."""
    rivals = [row for row in estimates.values() if name in row and not math.isnan(row[name].value)]
    if len(rivals) < 2:
        return
    merits = [merit(definition, row[name].value) for row in rivals]
    for row, value in zip(rivals, merits, strict=True):
        # Equal means can differ in their last bits.
        if math.isclose(value, max(merits), rel_tol=1e-12, abs_tol=1e-12):
            row[name] = replace(row[name], best=True)
