"""Which samples of a batch are padding, and whether the ranks covered the dataset."""

from lightning_evalkit.sampling.combined import CombinedCoverage
from lightning_evalkit.sampling.coverage import Coverage

__all__ = ["CombinedCoverage", "Coverage"]
