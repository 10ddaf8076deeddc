"""What `cross_validate` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_evalkit.messages import counted
from lightning_evalkit.report import Report
from lightning_evalkit.report.text import number, table


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    folds: list[Report]
    # All out-of-fold predictions, evaluated as one dataset.
    pooled: Report
    # The dataset indices that each fold held out.
    indices: list[np.ndarray]
    log_dir: str

    @property
    def mean(self) -> dict[str, Any]:
        return {name: _plain(values.mean(0)) for name, values in self._values().items()}

    @property
    def std(self) -> dict[str, Any]:
        """The sample standard deviation. Folds share training data, so it gives no confidence interval."""
        return {name: _plain(values.std(0, ddof=1)) for name, values in self._values().items()}

    def _values(self) -> dict[str, np.ndarray]:
        names = [name for name in self.folds[0] if all(name in fold for fold in self.folds)]
        return {name: np.array([fold[name] for fold in self.folds]) for name in names}

    def __repr__(self) -> str:
        mean, std = self.mean, self.std
        names = [name for name, value in mean.items() if isinstance(value, float)]
        lines = [(f"fold {i}", f"{fold.num_samples:,}", fold) for i, fold in enumerate(self.folds)]
        totals = [("mean", "", mean), ("std", "", std), ("pooled", f"{self.pooled.num_samples:,}", self.pooled)]
        rows = [
            [title, size, *(number(values.get(name)) for name in names)] for title, size, values in [*lines, *totals]
        ]
        return table([[counted(len(self.folds), "fold"), "samples", *names], *rows])


def _plain(value: np.ndarray) -> Any:
    return value if value.ndim else float(value)
