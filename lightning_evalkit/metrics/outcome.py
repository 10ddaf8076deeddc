"""What a metric makes of its states, and the warnings where that is undefined."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.messages import listed

ZERO_DIVISION = "zero division"
ONE_SIDED = "one-sided class"
FOLDED = "folded"

_EXPLANATIONS = {
    ZERO_DIVISION: "{} is 0/0 and counts as 0: the class is never predicted or never occurs. "
    "Set zero_division to 0, 1 or float('nan') to choose the value.",
    ONE_SIDED: "{} is undefined and left out of averages: ranking needs a positive and a negative target. "
    "Evaluate on data that has both.",
    FOLDED: "{} is undefined, as it cannot be computed from histograms. Raise max_score_bytes.",
}


@dataclass(frozen=True, eq=False)
class Outcome:
    """Arrays keep the leading axes of the states. `value` is None with `average=None`."""

    value: np.ndarray | None
    per_class: np.ndarray | None = None
    average: str | None = None
    # Why a warning may be due, and for which classes it is; a single flag speaks of the whole value.
    doubt: tuple[str, np.ndarray] | None = None
    error_bound: np.ndarray | None = None


def doubts(outcomes: Mapping[str, Outcome], layout: Layout) -> dict[str, str]:
    """One warning for each cause, naming its metrics and classes."""
    subjects: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        if outcome.doubt is None or not outcome.doubt[1].any():
            continue
        cause, where = outcome.doubt
        if where.ndim:
            names = layout.names()
            unit = "label" if layout.task == "multilabel" else "class"
            name = f"{name} of {unit} {listed(names[index] for index in np.flatnonzero(where).tolist())}"
        subjects.setdefault(cause, []).append(name)
    return {cause: _EXPLANATIONS[cause].format(" and ".join(names)) for cause, names in subjects.items()}


def folding_note(outcomes: Mapping[str, Outcome], limit: int) -> str:
    bounds = [
        f"{name} is within {float(np.nanmax(outcome.error_bound, initial=0)):.1e} of its exact value"
        for name, outcome in outcomes.items()
        if outcome.error_bound is not None
    ]
    return (
        f"The scores outgrew max_score_bytes={limit:,} and were folded into histograms, so ranking metrics and curves "
        f"are approximate{': ' * bool(bounds)}{', '.join(bounds)}. Count metrics are exact. Raise max_score_bytes "
        "for exact values."
    )
