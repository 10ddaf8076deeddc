"""Drops the samples that a sampler repeats as padding (`padding.py`), and checks that the ranks covered the dataset."""

from lightning_evalkit.distributed.sampling.combined_loader import CombinedLoaderTracker
from lightning_evalkit.distributed.sampling.padding import LoaderTracker
from lightning_evalkit.distributed.sampling.recording import start_recording, stop_recording
from lightning_evalkit.distributed.sampling.sampler_lengths import LengthWatcher

__all__ = ["CombinedLoaderTracker", "LengthWatcher", "LoaderTracker", "start_recording", "stop_recording"]
