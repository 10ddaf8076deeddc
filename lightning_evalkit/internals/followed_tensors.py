"""Keeps notes on chosen tensors, and reports the operations on them. The tensors themselves stay as they are."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_evalkit.internals.operations import Operation, reporting_to
from lightning_evalkit.internals.step_hooks import hooks_are_removed
from lightning_evalkit.internals.tensors import is_inside_a_transform, wraps_other_tensors
from lightning_evalkit.internals.watched_methods import watch_method

# Trainers in several threads may share a follower.
_lock = threading.RLock()


class Follower:
    """Keeps a note for each tensor that it follows.

    While it is `watching`, it calls `observe` after each operation on such a tensor, and after each hidden call.
    """

    def __init__(self, observe: Callable[[Operation], None]) -> None:
        self._observe = observe
        self.notes: WeakIdKeyDictionary = WeakIdKeyDictionary()
        # The last note of each storage. It outlasts `release`, and serves the views and our copies of a tensor too.
        self._notes_by_storage: WeakIdKeyDictionary = WeakIdKeyDictionary()
        with _lock:
            _followers.add(self)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The operations of this thread."""
        # `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
        with reporting_to(self._filter), watch_method(weakref, "getweakrefs", self._release_argument):
            yield

    def follow(self, tensor: Tensor, note: Any) -> bool:
        """Returns whether the tensor can be followed."""
        storage = None if hooks_are_removed() else _storage_of(tensor)
        if storage is not None:
            with _lock:
                self.notes[tensor] = self._notes_by_storage[storage] = note
        return storage is not None

    def release(self, tensor: Tensor) -> None:
        with _lock:
            self.notes.pop(tensor, None)

    def release_all(self, is_chosen: Callable[[Any], bool] = lambda note: True) -> list[tuple[Tensor, Any]]:
        """Returns the tensors, each with the note that it had."""
        with _lock:
            released = [(tensor, note) for tensor, note in self.notes.items() if is_chosen(note)]
            for tensor, _ in released:
                self.release(tensor)
        return released

    def last_note(self, tensor: Tensor) -> Any:
        """That of the tensor's memory, or None."""
        storage = _storage_of(tensor)
        return None if storage is None else self._notes_by_storage.get(storage)

    def _filter(self, operation: Operation) -> None:
        if operation.is_hidden or any(tensor in self.notes for tensor in operation.tensors):
            self._observe(operation)

    def _release_argument(self, args: Any, kwargs: Any) -> None:
        self.release(args[0])


_followers: weakref.WeakSet[Follower] = weakref.WeakSet()


def note_copy(copy: Tensor, original: Tensor) -> None:
    """Give our copy of a tensor the same `last_note`."""
    with _lock:
        for follower in _followers:
            note = follower.last_note(original) if follower.notes else None
            if note is not None:
                follower._notes_by_storage[copy.untyped_storage()] = note


def _storage_of(tensor: Tensor) -> Any:
    """That of a dense tensor, also of a subclass such as MONAI's `MetaTensor`. None for others, and for weights."""
    if isinstance(tensor, nn.Parameter) or wraps_other_tensors(tensor) or is_inside_a_transform():
        return None
    with torch._C.DisableTorchFunction(), suppress(NotImplementedError):  # A tensor from `vmap` has no storage.
        if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta):
            return tensor.untyped_storage()
    return None
