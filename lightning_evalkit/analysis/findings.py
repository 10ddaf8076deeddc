"""What a careful reader would notice in a report, in plain words and only where it holds."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis.statistics import wilson_interval
from lightning_evalkit.counts import Counts
from lightning_evalkit.distributed.result import MergedState, SyncResult
from lightning_evalkit.inputs.tasks import Binary, Multiclass, Multilabel, Task
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.precision_recall_f1 import f_beta
from lightning_evalkit.metrics.two_classes import is_two_class_multiclass, with_default_average
from lightning_evalkit.report import Reliability, Report, codes
from lightning_evalkit.states.counts import ClassCounts

# Smaller gaps are not worth a sentence, however sure we are of them.
_MIN_CALIBRATION_GAP = 0.05
_MIN_SLICE_GAP = 0.02
_MIN_F1_GAP = 0.15
_FALSE_ALARM_RATE = 0.05


def find_findings(
    report: Report, synced: SyncResult, metrics: Mapping[str, Metric], counts_state: ClassCounts
) -> list[tuple[str, str]]:
    """The code and the sentence of each finding."""
    input_format = synced.whole.input_format
    task = input_format.task
    counts = synced.whole.states[counts_state]
    sentences = {
        codes.MAJORITY_CLASS: _no_better_than_majority(task, counts, report.class_names),
        codes.NEVER_PREDICTED: _never_predicted(task, counts, report.class_names),
    }
    if is_two_class_multiclass(input_format) and with_default_average(metrics):
        sentences[codes.MACRO_OF_TWO_CLASSES] = _macro_of_two_classes(counts, report.class_names)
    # Telling a gap from noise takes the number of independent samples, which weights and flattened tokens hide.
    units_are_unknown = input_format.has_units and synced.unit_counts is None
    if not (input_format.has_weights or synced.hides_dependence or units_are_unknown):
        sentences[codes.POOR_CALIBRATION] = _poor_calibration(task, report, _calibration_remedy(synced))
        sentences[codes.WEAK_SLICE] = _weak_slices(synced, counts_state)
    return [(code, text) for code, texts in sentences.items() for text in texts]


def _no_better_than_majority(task: Task, counts: Counts, class_names: list[str]) -> Iterator[str]:
    right, total = (terms.sum() for terms in task.accuracy_terms(counts))
    if isinstance(task, Multilabel):
        baseline = np.maximum(counts.support, counts.negatives).sum()
        strategy = "giving each label its more common value"
    else:
        baseline = counts.support.max()
        strategy = f"always predicting {class_names[counts.support.argmax()]!r}"
    if right <= baseline < total:
        yield (
            f"Accuracy {right / total:.1%} is no better than the majority class: "
            f"{strategy} gives {baseline / total:.1%}."
        )


def _never_predicted(task: Task, counts: Counts, class_names: list[str]) -> Iterator[str]:
    is_missed = (counts.support > 0) & (counts.predicted == 0)
    missed = [class_names[index] for index in np.flatnonzero(is_missed)]
    if len(missed) == 1:
        yield f"{task.class_noun.capitalize()} {listed(missed)} occurs but is never predicted."
    elif missed:
        yield f"{task.class_noun_plural.capitalize()} {listed(missed)} occur but are never predicted."


def _macro_of_two_classes(counts: Counts, class_names: list[str]) -> Iterator[str]:
    by_class = f_beta(counts, beta=1)
    macro = by_class.mean()
    if abs(macro - by_class[1]) >= _MIN_F1_GAP:
        yield (
            f"F1 is {macro:.2f} as the macro average over the two classes, which is the default here, but "
            f"{by_class[1]:.2f} for the class {class_names[1]!r} alone. If that class is what matters, set "
            'task="binary".'
        )


def _calibration_remedy(synced: SyncResult) -> str:
    if synced.calibrator is None:
        return 'To repair that, set calibrate="temperature", which is fitted on validation and applied in the test.'
    if synced.calibrator.temperature is None:
        return "That is before the temperature that was fitted here."
    return "A temperature cannot shift them: check calibration_intercept, and any class weights or resampling."


def _poor_calibration(task: Task, report: Report, remedy: str) -> Iterator[str]:
    bins = report.reliability or _bins_from_curves(task, report)
    if bins is None or not bins.count.sum():
        return
    shares = bins.count / bins.count.sum()
    gaps = np.abs(bins.predicted - bins.observed)
    independent_counts = bins.count * min(1, (report.num_units or report.num_samples) / bins.count.sum())
    noise = np.sqrt(bins.predicted * (1 - bins.predicted) / independent_counts)
    # A calibrated model's gap averages 0.8 of the noise, with a spread of 0.6 in each bin.
    weighted_noise = shares * noise
    gap_by_chance = shares @ noise * 0.8 + 3 * 0.6 * np.sqrt(weighted_noise @ weighted_noise)
    if shares @ gaps > max(_MIN_CALIBRATION_GAP, gap_by_chance + _MIN_CALIBRATION_GAP / 2):
        worst = np.argmax(shares * gaps)
        yield (
            f"The probabilities are poorly calibrated: predictions of about {bins.predicted[worst]:.0%} "
            f"come true {bins.observed[worst]:.0%} of the time. {remedy}"
        )


def _bins_from_curves(task: Task, report: Report) -> Reliability | None:
    curves = [curve for curve in report.curves.values() if curve.grid is not None]
    if not curves:
        return None
    tp, fp = np.sum([curve.on_grid() for curve in curves], axis=0)
    bins = Reliability.from_grid(tp, fp)
    if not isinstance(task, Multiclass):
        return bins
    # The countless near-zero probabilities of the other classes would drown any gap.
    kept = bins.predicted > 0.2
    return Reliability(bins.predicted[kept], bins.observed[kept], bins.count[kept])


class _Rate(NamedTuple):
    right: float
    trials: float
    num_samples: float
    num_rows: float

    @property
    def value(self) -> float:
        return self.right / self.trials

    def interval(self, level: float, num_units: int | None) -> tuple[float, float]:
        # The rows of one sample are not independent, and neither are the samples of one unit.
        if num_units is None:
            return wilson_interval(self.value, min(self.trials, self.num_samples), level)
        return wilson_interval(self.value, num_units * min(self.trials / self.num_rows, 1), level)

    def without(self, part: "_Rate") -> "_Rate":
        return _Rate(*(whole - own for whole, own in zip(self, part, strict=True)))


def _rates(merged: MergedState, counts_state: ClassCounts) -> dict[str, _Rate]:
    """Accuracy alone would hide a slice whose rare positives are missed."""
    counts = merged.states[counts_state]
    task = merged.input_format.task
    terms = {"accuracy": task.accuracy_terms(counts)}
    if isinstance(task, Multilabel):
        terms["pooled recall"] = (counts.tp, counts.support)
    elif isinstance(task, Binary):
        terms["recall"] = (counts.tp[1], counts.support[1])
    sizes = merged.num_samples, merged.num_rows
    return {name: _Rate(right.sum(), trials.sum(), *sizes) for name, (right, trials) in terms.items()}


def _weak_slices(synced: SyncResult, counts_state: ClassCounts) -> Iterator[str]:
    """For each group, the slice that is furthest below the other samples, if the gap is clear."""
    if not synced.slices:
        return
    overall = _rates(synced.whole, counts_state)
    level = 1 - _FALSE_ALARM_RATE / len(synced.slices)
    largest_gaps: dict[str, float] = {}
    sentences: dict[str, str] = {}
    for (group, value), merged in synced.slices.items():
        units_here, units_elsewhere = synced.unit_counts[group, value] if synced.unit_counts else (None, None)
        for name, here in _rates(merged, counts_state).items():
            elsewhere = overall[name].without(here)
            if not (here.trials and elsewhere.trials):
                continue
            gap = elsewhere.value - here.value
            is_clear = here.interval(level, units_here)[1] < elsewhere.interval(level, units_elsewhere)[0]
            if is_clear and gap > largest_gaps.get(group, _MIN_SLICE_GAP):
                largest_gaps[group] = gap
                sentences[group] = (
                    f"The slice {group} = {value!r} is clearly worse: {name} {here.value:.1%}, against "
                    f"{elsewhere.value:.1%} elsewhere."
                )
    yield from sentences.values()
