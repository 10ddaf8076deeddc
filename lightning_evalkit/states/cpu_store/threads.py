"""Spreads NumPy work over as many threads as torch may use."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from lightning_evalkit.progress import progress

T = TypeVar("T")
R = TypeVar("R")

# Each thread holds scratch memory, and past this many they wait for memory or the GIL.
MAX_THREADS = 8
MIN_VALUES_FOR_THREADS = 200_000


def map_in_threads(function: Callable[[T], R], jobs: Sequence[T], num_values: int, title: str) -> list[R]:
    """`function` of each job, which should be mostly NumPy that frees the GIL. `num_values` is of all jobs."""
    num_threads = min(torch.get_num_threads(), MAX_THREADS, len(jobs))
    if num_threads < 2 or num_values < MIN_VALUES_FOR_THREADS:
        return list(progress(map(function, jobs), len(jobs), title))
    # A pool that outlived the call would not survive a fork.
    with ThreadPoolExecutor(num_threads) as pool:
        return list(progress(pool.map(function, jobs), len(jobs), title))
