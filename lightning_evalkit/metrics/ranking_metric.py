"""The base of metrics that depend only on the order of the scores, whatever the threshold."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS, Binary, Task
from lightning_evalkit.metrics.averaging import average_classes
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import Ranking, State
from lightning_evalkit.states.rank_tables import RankTable


class ClassValues(NamedTuple):
    """Each is `[..., classes]`."""

    values: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray
    # None unless the scores went into histograms.
    error_bounds: np.ndarray | None


class RankingMetric(Metric):
    """A subclass writes `formula` for one class against the rest. A binary task ranks its positive class only."""

    only_ranks_scores = True

    def formula(self, table: RankTable) -> np.ndarray:
        """The value of one class. NaN if it has no positive or no negative."""
        raise NotImplementedError

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        if self.average_for(input_format.task) != "micro":
            return (Ranking(),)
        if input_format.ignored_class is not None:
            raise ValueError(
                f"{self.name} with average='micro' pools all classes, so it cannot leave out ignore_index="
                f"{input_format.ignored_class}. Use average='macro' or 'weighted'."
            )
        if not self.covered_classes(input_format).all():
            raise ValueError(
                f"{self.name} with average='micro' pools all classes, so labels cannot leave any out. Use "
                "average='macro' or 'weighted'."
            )
        return (Ranking(), Ranking("pooled"))

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        average = self.average_for(input_format.task)
        classes = self._class_values(states[0])
        values, (code, warn_about, _) = self._handle_undefined(input_format.task, classes)
        per_class = values
        included = ~np.isnan(values)
        if isinstance(input_format.task, Binary):
            per_class = np.concatenate([np.full_like(values, np.nan), values], -1)
            warn_about = np.concatenate([np.zeros_like(warn_about), warn_about], -1)
        elif average == "micro":
            classes = self._class_values(states[1])
            values, (code, warn_about, _) = self._handle_undefined(input_format.task, classes)
            warn_about = warn_about[..., 0]
            included = ~np.isnan(values)
        else:
            covered = self.covered_classes(input_format)
            warn_about = warn_about & covered
            included = included & covered

        undefined = Undefined(code, warn_about)
        if average is None:
            return MetricValue(None, per_class, None, undefined, classes.error_bounds)
        value = average_classes(values, average, classes.positives, included)
        error_bound = None
        if classes.error_bounds is not None:
            error_bound = average_classes(classes.error_bounds, average, classes.positives, included)
        return MetricValue(value, per_class, average, undefined, error_bound)

    def average_for(self, task: Task) -> str | None:
        return POSITIVE_CLASS if isinstance(task, Binary) else super().average_for(task)

    def averages_classes(self, task: Task) -> bool:
        return True

    def _error_bound(self, table: RankTable) -> np.ndarray | None:
        """With histograms, how far `formula` can be from the exact value, if that is known."""
        return None

    def _handle_undefined(self, task: Task, classes: ClassValues) -> tuple[np.ndarray, Undefined]:
        """The values to report, and what to warn about."""
        return classes.values, Undefined(codes.ONE_SIDED_CLASS, np.isnan(classes.values))

    def _class_values(self, tables: Iterable[RankTable]) -> ClassValues:
        # In one pass, as a bootstrap makes its tables one at a time.
        rows = []
        for table in tables:
            error_bound = None if table.dropped_bits is None else self._error_bound(table)
            rows.append((self.formula(table), table.positives, table.negatives, error_bound))
        values, positives, negatives, bounds = zip(*rows, strict=True)
        error_bounds = None if bounds[0] is None else np.array(bounds)
        return ClassValues(np.array(values).T, np.array(positives).T, np.array(negatives).T, error_bounds)


def sum_over_positives(table: RankTable, values: np.ndarray) -> np.ndarray:
    """Given a value for each threshold, the sum over all positives of the value at their score."""
    return np.einsum("...i,...i->...", table.positives_at, values, dtype=float)
