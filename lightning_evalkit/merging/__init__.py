"""From each rank's accumulator to the states of the whole dataset."""

from lightning_evalkit.merging.headers import Census, CoverageResult
from lightning_evalkit.merging.rounds import Dataset, merge
from lightning_evalkit.merging.share import Merged

__all__ = ["Census", "CoverageResult", "Dataset", "Merged", "merge"]
