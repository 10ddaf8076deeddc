"""Which samples of a batch are padding, and whether the ranks covered the dataset."""

from lightning_evalkit.distributed.sampling.combined import CombinedLoaderTracker
from lightning_evalkit.distributed.sampling.coverage import LoaderTracker

__all__ = ["CombinedLoaderTracker", "LoaderTracker"]
