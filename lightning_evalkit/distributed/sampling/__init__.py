"""Drops the samples that a sampler repeats as padding (`padding.py`), and checks that the ranks covered the dataset."""

from lightning_evalkit.distributed.sampling.combined_loader import CombinedLoaderTracker
from lightning_evalkit.distributed.sampling.padding import LoaderTracker

__all__ = ["CombinedLoaderTracker", "LoaderTracker"]
