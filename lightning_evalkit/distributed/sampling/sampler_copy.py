"""Runs a sampler's code on a copy, and puts every random generator of the process back afterwards.

A copy alone would not do: its code can draw from a generator that belongs to a module or a class.
"""

import copy
import gc
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from itertools import filterfalse
from types import MemberDescriptorType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset

from lightning_evalkit.internals.samplers import instances_among, wrapped_sampler

Result = TypeVar("Result")

_LISTED_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
_MAX_DEPTH = 4


def call_on_copy(function: Callable[[Any], Result], sampler: Any, dataset: Any = None) -> Result | None:
    """The result of `function(copy of sampler)`. None if the sampler cannot be copied, or its code fails."""
    try:
        with _generators_restored(type(sampler)):
            shared = {id(part): _shallow_copy(part) for part in (dataset, *_large_parts(sampler, _MAX_DEPTH))}
            return function(copy.deepcopy(sampler, shared))
    except Exception:  # A sampler's code can fail in any way, and the user's loop does not depend on this call.
        return None


def _large_parts(owner: Any, depth: int) -> Iterator[Any]:
    """The datasets, models and data modules that a sampler refers to."""
    for part in getattr(owner, "__dict__", {}).values():
        is_dataset = isinstance(part, Dataset) and wrapped_sampler(part) is None
        if is_dataset or isinstance(part, torch.nn.Module) or hasattr(part, "prepare_data"):
            yield part
        elif depth:
            yield from _large_parts(part, depth - 1)


def _shallow_copy(part: Any) -> Any:
    """It shares the data, but has its own attributes and lists, which a sampler may set or shuffle."""
    if hasattr(type(part), "__del__"):  # The end of a copy would close the files of the original.
        return part
    # `copy.copy` would run the class's code: a `__getstate__` that closes files, or a `__getattr__` that forwards to
    # an attribute which the copy does not have yet.
    base: Any = next((kind for kind in (list, OrderedDict, dict) if isinstance(part, kind)), object)
    try:
        copied = base.__new__(type(part))
    except TypeError:  # Another built-in type, such as an array.
        return _copy_if_container(part)
    if base is not object:
        base.__init__(copied, part)
    for slot in _slots_of(type(part)):
        with suppress(AttributeError):  # It is empty or read-only.
            slot.__set__(copied, _copy_if_container(slot.__get__(part)))
    with suppress(TypeError):  # It has only slots.
        vars(copied).update({name: _copy_if_container(value) for name, value in vars(part).items()})
    return copied


def _slots_of(cls: type) -> list[MemberDescriptorType]:
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _copy_if_container(value: Any) -> Any:
    is_container = type(value) in (list, dict) or (type(value) is np.ndarray and value.ndim == 1)
    return value.copy() if is_container else value


class _TorchDrawsUndone(TorchFunctionMode):
    """Restores each generator that a torch function is given, also one made after `_torch_generators` was cached."""

    def __init__(self, restore: ExitStack) -> None:
        super().__init__()
        self._restore = restore
        self._seen: set[torch.Generator] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        generator = kwargs.get("generator")
        if generator is not None and generator not in self._seen:
            self._seen.add(generator)
            self._restore.callback(generator.set_state, generator.get_state())
        return function(*args, **kwargs)


@contextmanager
def _generators_restored(sampler_class: type) -> Iterator[None]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), ExitStack() as restore:
        for generator in _all_generators(sampler_class):
            if isinstance(generator, torch.Generator):
                restore.callback(generator.set_state, generator.get_state())
            elif isinstance(generator, np.random.BitGenerator):
                restore.callback(setattr, generator, "state", generator.state)
            elif isinstance(generator, np.random.RandomState):
                restore.callback(generator.set_state, generator.get_state(legacy=False))
            elif isinstance(generator, np.random.SeedSequence):  # It counts the children that it has spawned.
                restore.callback(type(generator).__init__, generator, **generator.state)
            elif not isinstance(generator, random.SystemRandom):
                restore.callback(generator.setstate, generator.getstate())
        with _TorchDrawsUndone(restore):
            yield


def _all_generators(sampler_class: type) -> set[Any]:
    listed = instances_among(gc.get_objects(), *_LISTED_GENERATORS)
    frozen = _frozen_generators() if gc.get_freeze_count() else ()
    return {*listed, *frozen, *_torch_generators(sampler_class)}


@lru_cache(16)
def _torch_generators(sampler_class: type) -> set[torch.Generator]:
    """A sampler may seed one before it draws. The search is slow, so it is made once for a class."""
    return _torch_generators_in(gc.get_objects())


@cache
def _frozen_generators() -> set[Any]:
    """The garbage collector lists nothing from before a `gc.freeze()`, so this starts from the modules."""
    reached: dict[int, Any] = {}
    objects = [sys.modules, *gc.get_objects()]
    while objects:
        parts = {id(part): part for part in filter(gc.is_tracked, gc.get_referents(*objects))}
        objects = [part for key, part in parts.items() if key not in reached]
        reached |= parts
    objects = list(reached.values())
    return {*instances_among(objects, *_LISTED_GENERATORS), *_torch_generators_in(objects)}


def _torch_generators_in(objects: list[Any]) -> set[torch.Generator]:
    """The garbage collector lists only what refers to them."""
    generators = set()
    while objects:
        # Nor does it list a dict or tuple that holds only such values.
        parts = instances_among(gc.get_referents(*objects), torch.Generator, dict, tuple)
        generators.update(instances_among(parts, torch.Generator))
        objects = list(filterfalse(gc.is_tracked, parts))
    return generators
