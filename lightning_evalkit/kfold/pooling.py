"""The report of all out-of-fold predictions, evaluated as one dataset."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lightning_evalkit.analysis.from_predictions import report_from_predictions, saved_format, saved_samples
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.lightning.fold_units import FoldUnits
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.clinical import NetBenefit
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.registry import Metrics, resolve_metrics
from lightning_evalkit.options import Options
from lightning_evalkit.report import Mistake, Predictions, Report, codes
from lightning_evalkit.states.mistakes import most_confident


def pooled_report(folds: list[Report], metrics: Metrics | None, options: Options) -> Report:
    """`metrics` and `options` are those with which each fold was tested."""
    collection = MetricCollection(metrics, replace(options, tune_threshold=None))
    if options.tune_threshold is None:
        report = report_from_predictions(folds, collection.metrics, collection.options)
    else:
        report = _pool_at_tuned_thresholds(folds, metrics, collection)
    _add_inputs(report, folds)
    if options.calibrate:
        # The folds have saved their predictions with their temperatures.
        temperatures = ", ".join(f"{fold.temperature:.4g}" for fold in folds)
        report.notes[codes.TEMPERATURE_PER_FOLD] = (
            f"Each fold's probabilities are calibrated with the temperature fitted for that fold: {temperatures}."
        )
    return report


def with_units(fold: Report, units: np.ndarray) -> Report:
    """A fold of the first release has saved no units. Its samples are in the order of the dataset."""
    predictions = fold.predictions
    if predictions is None or predictions.units is not None or fold.aggregate:
        return fold
    if fold.flattened or fold.num_samples != len(units):
        units = FoldUnits(units).one_for_all(fold.num_samples)
    return replace(fold, predictions=replace(predictions, units=units))


def _mistakes_of(folds: list[Report]) -> list[Mistake]:
    """Those of all folds. Where a fold could name them only by their position, the name gets its number."""
    mistakes = []
    for number, fold in enumerate(folds):
        has_ids = fold.predictions is not None and fold.predictions.ids is not None
        mistakes += [m if has_ids else replace(m, id=f"fold {number}, {m.id}") for m in fold.mistakes]
    return mistakes


def _add_inputs(pooled: Report, folds: list[Report]) -> None:
    """Saved predictions have no inputs, but each of the most confident mistakes is among those of its own fold."""
    notes = [fold.notes[codes.MISSING_INPUTS] for fold in folds if codes.MISSING_INPUTS in fold.notes]
    if notes:
        pooled.notes[codes.MISSING_INPUTS] = f"In a fold: {notes[0]}"
    of_folds = _mistakes_of(folds)
    if not any(mistake.image or mistake.text for mistake in of_folds):
        return
    # If several folds have an id, the first one counts.
    by_id = {mistake.id: mistake for mistake in reversed(of_folds)}
    with_inputs = []
    for mistake in pooled.mistakes or most_confident(of_folds):
        own = by_id.get(mistake.id)
        if own is not None and (own.true, own.predicted) == (mistake.true, mistake.predicted):
            mistake = replace(mistake, image=own.image, text=own.text)
        with_inputs.append(mistake)
    pooled.mistakes = with_inputs


def _pool_at_tuned_thresholds(folds: list[Report], metrics: Metrics | None, collection: MetricCollection) -> Report:
    # No single threshold would do: each was tuned on samples that other folds hold out. So the metrics that
    # depend on it pool each fold's own predicted labels, and the others pool the scores.
    labelled_folds = [_with_predicted_labels(fold) for fold in folds]
    label_format = saved_format(labelled_folds[0], saved_samples(labelled_folds[0]), "labels")
    tuned_names = [name for name, m in resolve_metrics(metrics).items() if _uses_tuned_threshold(m, label_format)]
    # A net benefit also needs the threshold's value. It stays among the scores' metrics only for its decision curve.
    left_out = [name for name in tuned_names if isinstance(collection.metrics[name], NetBenefit)]
    tuned_names = [name for name in tuned_names if name not in left_out]
    of_labels = {name: metric for name, metric in collection.metrics.items() if name in tuned_names}
    of_scores = {name: metric for name, metric in collection.metrics.items() if name not in tuned_names}
    # Each part needs a metric to run, even if only its confusion matrix or its predictions are used.
    from_labels = report_from_predictions(labelled_folds, of_labels or ["accuracy"], collection.options)
    from_scores = report_from_predictions(folds, of_scores or ["accuracy"], collection.options)

    names = [name for name in collection.metrics if name not in left_out]
    report = _combine(from_labels, from_scores, names, tuned_names)
    for code, text in zip(from_scores.finding_codes, from_scores.findings, strict=True):
        if code == codes.POOR_CALIBRATION:
            report.findings.append(text)
            report.finding_codes.append(code)
    report.mistakes = most_confident(_mistakes_of(folds))
    report.notes[codes.THRESHOLD_PER_FOLD] = "Each fold's predictions count at the threshold tuned for that fold."
    if left_out:
        report.notes[codes.missing_metric(left_out[0])] = (
            f"There is no pooled {' or '.join(left_out)}: each fold's threshold gives a false positive another cost. "
            "Read the pooled decision curve, or fix the cost, as in NetBenefit(threshold=0.1)."
        )
    return report


def _uses_tuned_threshold(metric: Metric, label_format: InputFormat) -> bool:
    has_fixed_threshold = metric.options.threshold is not None
    return not has_fixed_threshold and not any(state.needs_scores for state in metric.required_states(label_format))


def _with_predicted_labels(fold: Report) -> Report:
    """The fold as if its model had returned the labels that its threshold gives."""
    samples = saved_samples(fold)
    task = saved_format(fold, samples, fold.scores).task
    predicted = task.predict(samples, _thresholds_of(fold), fold.scores)
    predictions = Predictions(**vars(replace(samples, scores=None, predicted=predicted)))
    return replace(fold, scores="labels", threshold=None, predictions=predictions)


def _thresholds_of(fold: Report) -> Thresholds:
    # A recipe has them exactly, while `Report.threshold` has only their probabilities.
    for result in fold.results.values():
        if result.recipe and result.recipe["tuned"]:
            return Thresholds.from_lists(*result.recipe["tuned"])
    return Thresholds.at(fold.threshold)


def _combine(from_labels: Report, from_scores: Report, names: list[str], tuned_names: Collection[str]) -> Report:
    results = {}
    for name in names:
        if name in tuned_names and name in from_labels.results:
            # Without a recipe, `compare` cannot evaluate it again at one threshold.
            results[name] = replace(from_labels.results[name], recipe=None)
        elif name in from_scores.results:
            results[name] = from_scores.results[name]
    slices = {
        group: {
            value: _combine(part, from_scores.slices[group][value], names, tuned_names) for value, part in parts.items()
        }
        for group, parts in from_labels.slices.items()
    }
    return replace(
        from_labels,
        scores=from_scores.scores,
        results=results,
        curves=from_scores.curves,
        decision_curves=from_scores.decision_curves,
        reliability=from_scores.reliability,
        predictions=from_scores.predictions,
        notes=from_scores.notes | from_labels.notes,
        slices=slices,
    )
