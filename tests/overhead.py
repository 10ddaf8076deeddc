"""Removes two costs that every test pays, and that have nothing to do with what it checks."""

import functools
import gc
import sys


def remove_overhead():
    """Call it once the libraries are imported."""
    # Each Trainer reads the metadata of all installed packages, which takes as long as a small validation.
    for package in ("lightning.fabric", "lightning_fabric"):
        registry = sys.modules.get(f"{package}.utilities.registry")
        if registry is not None:
            registry.entry_points = functools.cache(registry.entry_points)
    # Otherwise each full collection visits the libraries' million objects, and in a fork copies their pages.
    gc.freeze()
