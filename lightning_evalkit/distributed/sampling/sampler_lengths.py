"""The length of a custom sampler, without asking for it: its `__len__` may draw random numbers.

Lightning asks anyway. During its run, the `__len__` of the sampler's class is replaced by one that notes the answer.
"""

from contextlib import suppress
from typing import Any

from torch.utils.data import BatchSampler

from lightning_evalkit.internals.samplers import wrapped_sampler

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
            module = getattr(getattr(type(candidate), "__len__", None), "__module__", None)
            # A `BatchSampler` asks the sampler inside it.
            if module is not None and (isinstance(candidate, BatchSampler) or not module.startswith("torch.utils")):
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


def length_of(value: Any) -> int | None:
    """None if it has none, or is a watched sampler that was not asked."""
    inner = wrapped_sampler(value)
    value = value if inner is None else inner
    if id(value) in _lengths:
        return _lengths[id(value)]
    try:
        return len(value)
    except (TypeError, NotImplementedError, AttributeError):
        return None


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
