"""The sentences below a summary's tables, which say what the numbers are and what they leave out."""

import math

from lightning_evalkit.messages import listed
from lightning_evalkit.report import Report
from lightning_evalkit.summary.metric_choice import result_of
from lightning_evalkit.summary.models import ModelRuns
from lightning_evalkit.summary.same_data import DataCheck


def value_notes(models: list[ModelRuns], names: list[str], data: DataCheck) -> list[str]:
    notes = [*_spread_notes(models, names), *_gap_notes(models, names)]
    reports = [report for model in models for report in model.reports]
    if len({str(report.threshold) for report in reports if report.threshold is not None}) > 1:
        notes.append("The thresholds differ, and each report keeps its own.")
    approximate = [name for name in names if any(_is_approximate(report, name) for report in reports)]
    if approximate:
        notes.append(f"Approximate, as the scores passed max_score_bytes: {listed(approximate)}.")
    if not data.can_rank:
        notes.append(unranked_note(data))
    elif data.mismatch is not None:
        notes.append("The seeds are not of the same samples, so the standard deviation has the samples' spread too.")
    return notes


def unranked_note(data: DataCheck) -> str:
    return f"No model is marked as the best, as {data.mismatch}"


def _spread_notes(models: list[ModelRuns], names: list[str]) -> list[str]:
    kinds = {"seeds" if model.pooled is None else "folds": None for model in models if len(model.reports) > 1}
    notes = [f"Mean ± standard deviation over {' or '.join(kinds)}."] if kinds else []
    models_by_level: dict[float, list[str]] = {}
    for model in models:
        report = model.reports[0]
        has_interval = any(result and result.interval for result in (result_of(report, name) for name in names))
        if len(model.reports) == 1 and report.confidence and has_interval:
            models_by_level.setdefault(report.confidence, []).append(model.name)
    for level, model_names in models_by_level.items():
        whose = f" of {listed(model_names)}" if len(models_by_level) > 1 else ""
        notes.append(f"In brackets: the {level * 100:g}% confidence interval{whose}, which covers the samples only.")
    return notes


def _gap_notes(models: list[ModelRuns], names: list[str]) -> list[str]:
    notes = []
    for model in models:
        has_metric = {name: {result_of(report, name) is not None for report in model.reports} for name in names}
        partial = [name for name in names if len(has_metric[name]) > 1]
        if partial:
            notes.append(f"Only some reports of {model.name!r} have {listed(partial)}, so there is no mean.")
        undefined = [name for name in names if any(_is_undefined(report, name) for report in model.reports)]
        if undefined:
            notes.append(f"Undefined in a report of {model.name!r}, whose notes say why: {listed(undefined)}.")
    return notes


def _is_undefined(report: Report, name: str) -> bool:
    result = result_of(report, name)
    return result is not None and result.value is not None and math.isnan(result.value)


def _is_approximate(report: Report, name: str) -> bool:
    result = result_of(report, name)
    return result is not None and bool(result.error_bound)


def coverage_notes(models: list[ModelRuns], methods: set[str]) -> list[str]:
    """What the intervals of the differences cover. `methods` are the tests that were used."""
    notes = []
    k_fold = [model.name for model in models if model.pooled is not None]
    if k_fold:
        notes.append(f"Compared through the pooled predictions, not the mean over folds: {listed(k_fold)}.")
    if not methods - {"undefined"}:
        return notes
    has_units = any("units" in method or "clustered" in method for method in methods)
    samples = "units" if has_units else "samples"
    single = [model.name for model in models if len(model.on_all_samples) == 1]
    if len(single) == len(models):
        notes.append(f"Intervals and p-values cover the {samples}, but not the randomness of training.")
    elif single:
        notes.append(
            f"Intervals and p-values cover the seeds and the {samples}, but not the randomness of training where "
            f"there is one run: {listed(single)}."
        )
    else:
        notes.append(f"Intervals and p-values cover both the seeds and the {samples}.")
    if any(len(model.on_all_samples) == 2 for model in models):
        notes.append("Two seeds say little about their spread, so those intervals are wide. A third helps much.")
    return notes
