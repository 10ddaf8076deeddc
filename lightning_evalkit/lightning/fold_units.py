"""Gives each sample of a k-fold run its group as its unit. The recorded indices say which samples a batch has."""

from dataclasses import dataclass

import numpy as np

UNKNOWN_UNITS = (
    "The step's rows are not its batch's samples one by one, so cross_validate cannot tell which of its groups each "
    'row belongs to. Put the unit into the batch, and say where it is: cross_validate(..., unit="patient").'
)


@dataclass(frozen=True, eq=False)
class FoldUnits:
    # For each sample of the whole dataset.
    names: np.ndarray

    def of_rows(self, indices: np.ndarray | None, num_rows: int) -> np.ndarray | None:
        """None unless each row is one of the samples at these indices."""
        return None if indices is None or len(indices) != num_rows else self.names[indices]

    def one_for_all(self, num_rows: int) -> np.ndarray:
        """Rows of unknown units count as a single one, which can only make an interval wider."""
        return np.repeat(self.names[:1], num_rows)
