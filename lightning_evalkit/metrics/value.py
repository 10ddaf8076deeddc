"""What a metric makes of its states, and the warnings where that is undefined or approximate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.messages import listed
from lightning_evalkit.report import codes

_EXPLANATIONS = {
    codes.ZERO_DIVISION: "{} is 0/0 and counts as 0. That happens when a class is in none or in all of the "
    "predictions or targets. "
    "Set zero_division to 0, 1 or float('nan') to choose the value.",
    codes.ONE_SIDED_CLASS: "{} is NaN and left out of averages, because the class is in none or in all of "
    "the targets. Evaluate on data that has both positives and negatives.",
    codes.HISTOGRAMS: "{} is undefined, as it cannot be computed from histograms. Raise max_score_bytes.",
    codes.SATURATED: "{} may be inexact: some logits are so large that the function got a probability of exactly 0 "
    "or 1 for a wrong answer, which makes ties. The built-in metrics work on the logits, so use one if you can.",
    codes.NO_FINITE_FIT: "{} is NaN and left out of averages, because its logistic regression has no finite solution. "
    "That happens without positives or without negatives, and for the slope also if all scores are equal, if a "
    "threshold separates the classes, or if a wrong answer has a logit beyond 11,000. Evaluate more samples.",
    codes.APPROXIMATE_FIT: "{} is approximate, because the logits lie closer together than the bins of their "
    "histogram. Such scores are far too cautious: train for longer, or check that they are the model's logits.",
    codes.FUNCTION_FAILED: "There is no value for {}, so it is NaN. A FunctionMetric needs a function that takes "
    "(target, probabilities) and returns one number. If it needs labels, let it apply a threshold or argmax first.",
}


class Undefined(NamedTuple):
    """A reason to warn, if `where` has a True."""

    code: str
    # A mask of the classes, or a single flag for the whole value.
    where: np.ndarray
    detail: str | None = None


class EntityTypes(NamedTuple):
    """What the values of an entity metric are of."""

    names: list[str]
    # `[..., types]`: the true entities of each type.
    support: np.ndarray


@dataclass(frozen=True, eq=False)
class MetricValue:
    """Arrays keep the leading axes of the states. `value` is None with `average=None`."""

    value: np.ndarray | None
    per_class: np.ndarray | None = None
    average: str | None = None
    undefined: Undefined | None = None
    # With histograms, how far the value can be from the exact one.
    error_bound: np.ndarray | None = None
    # Set if `per_class` has a value for each of these, and not for each class.
    entity_types: EntityTypes | None = None

    @property
    def largest_error_bound(self) -> float | None:
        return None if self.error_bound is None else float(np.nanmax(self.error_bound, initial=0))


def undefined_notes(values: Mapping[str, MetricValue], input_format: InputFormat) -> dict[str, str]:
    """One warning for each code, naming its metrics and classes."""
    subjects: dict[str, list[str]] = {}
    for name, value in values.items():
        if value.undefined is None or not value.undefined.where.any():
            continue
        code, where, detail = value.undefined
        subject = name if detail is None else f"{name} ({detail})"
        if where.ndim:
            noun = "entity type" if value.entity_types else input_format.task.class_noun
            class_names = value.entity_types.names if value.entity_types else input_format.class_names()
            affected = [class_names[index] for index in np.flatnonzero(where).tolist()]
            subject += f" of {noun} {listed(affected)}"
        subjects.setdefault(code, []).append(subject)
    return {code: _EXPLANATIONS[code].format(" and ".join(names)) for code, names in subjects.items()}


def histogram_note(values: Mapping[str, MetricValue], max_score_bytes: int) -> str:
    bounds = [
        f"{name} is within {value.largest_error_bound:.1e} of its exact value"
        for name, value in values.items()
        if value.error_bound is not None
    ]
    how_close = f": {', '.join(bounds)}" if bounds else ""
    return (
        f"The scores take more than max_score_bytes={max_score_bytes:,}, which a callback's loaders share. So only "
        "their histograms were kept, and "
        f"ranking metrics and curves are approximate{how_close}. Count metrics are exact. Raise max_score_bytes "
        "for exact values."
    )
