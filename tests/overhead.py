"""Removes costs that every test pays, and that have nothing to do with what it checks."""

import functools
import gc
import os
import sys
from pathlib import Path

TESTS = Path(__file__).parent


def prepare_launches():
    """Processes that are launched from now on can import the tests, and run `startup/sitecustomize.py`."""
    folders = [str(TESTS / "startup"), str(TESTS.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def remove_overhead():
    """Call it once the libraries are imported."""
    # Each Trainer reads the metadata of all installed packages, which takes as long as a small validation.
    for package in ("lightning.fabric", "lightning_fabric"):
        registry = sys.modules.get(f"{package}.utilities.registry")
        if registry is not None:
            registry.entry_points = functools.cache(registry.entry_points)
    # Otherwise each full collection visits the libraries' million objects, and in a fork copies their pages.
    gc.freeze()
