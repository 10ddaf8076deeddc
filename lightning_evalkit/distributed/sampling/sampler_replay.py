"""Finds out what a custom sampler yields, without disturbing it or any random stream."""

import copy
import operator
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_evalkit.internals.samplers import is_wrapped_sampler

MAX_INDICES = 20_000_000
# Two shuffles of a few batches can agree by chance, so these are replayed more often.
FEW_BATCHES = 12


def replays(sampler: Iterable[Any], dataset: Any) -> list[list[list[int]]] | None:
    """Several passes over a copy, each a list of batches of indices; None if that fails."""
    try:
        max_indices = min(16 * len(dataset) + 1024, MAX_INDICES)
        with _random_streams_restored():
            sampler_copy = copy.deepcopy(sampler, {id(part): part for part in (dataset, *_bulky_parts(sampler))})
            passes = [_one_pass(sampler_copy, max_indices)]
            passes += [_one_pass(sampler_copy, max_indices) for _ in range(1 if len(passes[0]) > FEW_BATCHES else 24)]
    except Exception:  # A user's sampler may fail in any way, and the pass itself does not depend on this.
        return None
    return passes


def _one_pass(sampler: Iterable[Any], max_indices: int) -> list[list[int]]:
    batches = []
    for batch in sampler:
        indices = [operator.index(index) for index in (batch if is_batch(batch) else [batch])]
        max_indices -= len(indices) or 1
        if max_indices < 0:
            raise OverflowError("The sampler may never end.")
        batches.append(indices)
    return batches


def is_batch(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _bulky_parts(sampler: Any, depth: int = 3) -> Iterator[Any]:
    """The datasets, models and data modules that a sampler refers to, which a copy should share."""
    for part in getattr(sampler, "__dict__", {}).values():
        # Lightning wraps a sampler as a dataset, and that one has to be copied.
        is_data = isinstance(part, Dataset) and not is_wrapped_sampler(part)
        if is_data or isinstance(part, torch.nn.Module) or hasattr(part, "prepare_data"):
            yield part
        elif depth:
            yield from _bulky_parts(part, depth - 1)


@contextmanager
def _random_streams_restored() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
