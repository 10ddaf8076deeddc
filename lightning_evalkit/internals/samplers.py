"""Looks into samplers. Lightning shards a custom one with a wrapper, which shows it to torch as a dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any


def wrapped_sampler(dataset: Any) -> Any:
    """The custom sampler, if this dataset is really one in Lightning's wrapper. Otherwise None."""
    return dataset._sampler if hasattr(dataset, "_sampler") and hasattr(dataset, "_sampler_list") else None


def wrapped_sampler_indices(dataset: Any) -> list[Any]:
    """What the wrapped sampler yielded for this pass. Empty for any other dataset."""
    return getattr(dataset, "_sampler_list", None) or []


def instances_among(objects: list[Any], *classes: type) -> list[Any]:
    """Quick enough for all objects of the process. Unlike `isinstance`, it runs no code of a lazy proxy."""
    types = list(map(type, objects))
    wanted = {cls for cls in set(types) if issubclass(cls, classes)}
    return list(compress(objects, map(wanted.__contains__, types))) if wanted else []


@contextmanager
def noting_shard(sampler: Any, shard: list[Any]) -> Iterator[None]:
    """If the sampler's `__iter__` is called in this block and returns a list's iterator, `shard` gets that list."""
    owner = next(base for base in type(sampler).__mro__ if "__iter__" in vars(base))
    original = vars(owner)["__iter__"]

    def __iter__(self: Any) -> Any:
        iterator = original(self)
        if self is sampler:
            shard[:] = iterator.__reduce__()[1][0] if type(iterator) is type(iter([])) else []
        return iterator

    owner.__iter__ = __iter__  # type: ignore[attr-defined]
    try:
        yield
    finally:
        owner.__iter__ = original  # type: ignore[attr-defined]
