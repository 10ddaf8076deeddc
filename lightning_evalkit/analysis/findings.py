"""What a careful reader would notice in a report, in plain words and only where it holds."""

from collections.abc import Iterator

import numpy as np

from lightning_evalkit.formulas.counts import Counts
from lightning_evalkit.formulas.uncertainty import wilson
from lightning_evalkit.merging import Dataset, Merged
from lightning_evalkit.messages import listed
from lightning_evalkit.report import Reliability, Report
from lightning_evalkit.states.tallies import ClassCounts

# Smaller gaps are not worth a sentence, however sure we are of them.
_CALIBRATION_GAP = 0.05
_SLICE_GAP = 0.02
_FALSE_ALARMS = 0.05


def findings(report: Report, dataset: Dataset, spec: ClassCounts) -> list[str]:
    counts = dataset.whole.states[spec]
    found = [*_majority(report, counts), *_never_predicted(report, counts)]
    # Telling a gap from noise takes the number of independent samples, which these hide.
    if not dataset.whole.layout.weighted and not dataset.verdict.flattened:
        found += [*_calibration(report), *_weak_slices(dataset, spec)]
    return found


def _majority(report: Report, counts: Counts) -> Iterator[str]:
    if report.task == "multilabel":
        right, total = (counts.tp + counts.tn).sum(), counts.total.sum()
        baseline, habit = (np.maximum(counts.support, counts.rest).sum(), "giving each label its commoner value")
    else:
        right, total, baseline = counts.tp.sum(), counts.support.sum(), counts.support.max()
        habit = f"always predicting {report.class_names[counts.support.argmax()]!r}"
    if right <= baseline < total:
        shown = f"{habit} gives {baseline / total:.1%}"
        yield f"Accuracy {right / total:.1%} is no better than the majority class: {shown}."


def _never_predicted(report: Report, counts: Counts) -> Iterator[str]:
    missed = [report.class_names[index] for index in np.flatnonzero((counts.support > 0) & (counts.predicted == 0))]
    if missed:
        unit = ("Label", "Labels") if report.task == "multilabel" else ("Class", "Classes")
        one = len(missed) == 1
        yield f"{unit[not one]} {listed(missed)} {'occurs but is' if one else 'occur but are'} never predicted."


def _calibration(report: Report) -> Iterator[str]:
    bins = report.reliability or _bins_from_curves(report)
    if bins is None or not bins.count.sum():
        return
    shares, gaps = bins.count / bins.count.sum(), np.abs(bins.predicted - bins.observed)
    independent = bins.count * min(1, report.num_samples / bins.count.sum())
    noise = np.sqrt(bins.predicted * (1 - bins.predicted) / independent)
    # A calibrated model's gap averages 0.8 of the noise, with a spread of 0.6 in each bin.
    by_chance = shares @ noise * 0.8 + 3 * 0.6 * np.sqrt((shares * noise) @ (shares * noise))
    if shares @ gaps > max(_CALIBRATION_GAP, by_chance + _CALIBRATION_GAP / 2):
        worst = np.argmax(shares * gaps)
        yield (
            f"The probabilities are poorly calibrated: predictions of about {bins.predicted[worst]:.0%} "
            f"come true {bins.observed[worst]:.0%} of the time."
        )


def _bins_from_curves(report: Report) -> Reliability | None:
    curves = [curve for curve in report.curves.values() if curve.grid is not None]
    if not curves:
        return None
    tp, fp = np.sum([curve.on_grid() for curve in curves], axis=0)
    bins = Reliability.from_grid(tp, fp)
    # The countless near-zero probabilities of the other classes would drown any gap.
    telling = bins.predicted > (0.2 if report.task == "multiclass" else -1)
    return Reliability(bins.predicted[telling], bins.observed[telling], bins.count[telling])


def _rates(merged: Merged, spec: ClassCounts) -> dict[str, np.ndarray]:
    """Hits, trials and samples. Accuracy alone would hide a slice whose rare positives are missed."""
    counts, task = merged.states[spec], merged.layout.task
    if task == "multilabel":
        pairs = {"accuracy": (counts.tp + counts.tn, counts.total), "pooled recall": (counts.tp, counts.support)}
    else:
        pairs = {"accuracy": (counts.tp, counts.support)}
        if task == "binary":
            pairs["recall"] = (counts.tp[1], counts.support[1])
    return {name: np.array([hits.sum(), trials.sum(), merged.num_samples]) for name, (hits, trials) in pairs.items()}


def _weak_slices(dataset: Dataset, spec: ClassCounts) -> Iterator[str]:
    if not dataset.slices:
        return
    whole, level = _rates(dataset.whole, spec), 1 - _FALSE_ALARMS / len(dataset.slices)
    worst: dict[str, tuple[float, str]] = {}
    for (group, value), part in dataset.slices.items():
        for name, own in _rates(part, spec).items():
            rest = whole[name] - own
            if not (own[1] and rest[1]):
                continue
            here, elsewhere = own[0] / own[1], rest[0] / rest[1]
            clear = wilson(here, own[1:].min(), level)[1] < wilson(elsewhere, rest[1:].min(), level)[0]
            if clear and elsewhere - here > worst.get(group, (_SLICE_GAP,))[0]:
                rates = f"{name} {here:.1%}, against {elsewhere:.1%} elsewhere"
                worst[group] = elsewhere - here, f"The slice {group} = {value!r} is clearly worse: {rates}."
    yield from (text for _, text in worst.values())
