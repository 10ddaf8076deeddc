"""The length of a custom sampler, without asking for it: its `__len__` may draw random numbers.

Lightning asks anyway. During its run, the `__len__` of the sampler's class is replaced by one that notes the answer.
An `Evaluator` has to ask itself, and asks a copy unless the method plainly only reads.
"""

from contextlib import suppress
from inspect import getattr_static, iscode
from numbers import Real
from typing import Any

from torch.utils.data import BatchSampler

from lightning_evalkit.distributed.sampling.sampler_copy import call_on_copy
from lightning_evalkit.internals.samplers import wrapped_sampler

_ARITHMETIC = {"len", "range", "int", "bool", "min", "max", "divmod", "round", "math", "ceil", "floor", "shape"}
# By the id of each watched sampler, its last answer. None until it is asked.
_lengths: dict[int, int | None] = {}
# By class, the `__len__` that it had itself. None if it inherits one.
_replaced: dict[type, Any] = {}


class LengthWatcher:
    """Watches the custom samplers of some loaders until it is closed."""

    def __init__(self) -> None:
        # An id stays a sampler's own only while the sampler lives.
        self._samplers: dict[int, Any] = {}

    def watch(self, loader: Any) -> None:
        sampler = getattr(loader, "sampler", None)
        batch_sampler = getattr(loader, "batch_sampler", None)
        sampler = getattr(sampler if batch_sampler is None else batch_sampler, "sampler", sampler)
        for candidate in (sampler, wrapped_sampler(getattr(sampler, "dataset", None))):
            if _has_custom_len(candidate):
                with suppress(TypeError):  # A compiled class cannot be changed.
                    _replace_len(type(candidate))
                    self._samplers[id(candidate)] = candidate
                    _lengths.setdefault(id(candidate), None)

    def close(self) -> None:
        for sampler_id in self._samplers:
            _lengths.pop(sampler_id, None)
        self._samplers.clear()
        while _replaced and not _lengths:
            sampler_class, own_len = _replaced.popitem()
            del sampler_class.__len__  # type: ignore[attr-defined]
            if own_len is not None:
                sampler_class.__len__ = own_len  # type: ignore[attr-defined]


def length_of(dataset: Any) -> int | None:
    """None if it has none."""
    inner = wrapped_sampler(dataset)
    if inner is not None:
        return length_of_sampler(inner)
    try:
        return len(dataset)
    except (TypeError, NotImplementedError, AttributeError):
        return None


def length_of_sampler(sampler: Any) -> int | None:
    """None if it has none, or is watched and was not asked."""
    if id(sampler) in _lengths:
        return _lengths[id(sampler)]
    return length_of(sampler) if _len_only_reads(sampler) else call_on_copy(len, sampler)


def _has_custom_len(sampler: Any) -> bool:
    module = getattr(getattr(type(sampler), "__len__", None), "__module__", None)
    # A `BatchSampler` asks the sampler inside it.
    return module is not None and (isinstance(sampler, BatchSampler) or not module.startswith("torch."))


def _len_only_reads(sampler: Any) -> bool:
    """Whether its code names nothing but arithmetic, and attributes that are numbers, lists or datasets."""
    code = getattr(type(sampler).__len__, "__code__", None) if _has_custom_len(sampler) else None
    if code is None:
        return True
    values = [getattr_static(sampler, name, None) for name in set(code.co_names) - _ARITHMETIC]
    are_data = all(isinstance(value, Real) or hasattr(value, "__getitem__") for value in values)
    return are_data and not code.co_freevars and not any(map(iscode, code.co_consts))


def _replace_len(sampler_class: Any) -> None:
    if sampler_class in _replaced:
        return
    original = sampler_class.__len__
    own_len = vars(sampler_class).get("__len__")

    def __len__(sampler: Any) -> int:
        length = original(sampler)
        if id(sampler) in _lengths:
            _lengths[id(sampler)] = length
        return length

    sampler_class.__len__ = __len__
    _replaced[sampler_class] = own_len
