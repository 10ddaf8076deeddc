"""Keeps notes on chosen tensors, and reports the operations on them. The tensors themselves stay as they are."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_evalkit.internals.operations import Operation, reporting_to
from lightning_evalkit.internals.step_hooks import hooks_are_removed
from lightning_evalkit.internals.tensors import is_inside_a_transform, wraps_other_tensors
from lightning_evalkit.internals.watched_methods import watch_method
from lightning_evalkit.internals.weak_notes import WeakNotes

# Trainers in several threads may share a follower.
_lock = threading.RLock()


class Followed(NamedTuple):
    """A tensor's note, and what `release_all` reports of it. The tensor itself is not safe to read by then."""

    note: Any
    is_floating_point: bool
    requires_grad: bool


class Follower:
    """Keeps a note for each tensor that it follows.

    While it is `watching`, it calls `observe` after each operation on such a tensor, and after each hidden call.
    """

    def __init__(self, observe: Callable[[Operation], None]) -> None:
        self._observe = observe
        self._followed = WeakNotes()
        # The last note of each storage. It outlasts `release`, and serves the views and our copies of a tensor too.
        self._notes_by_storage = WeakNotes()
        with _lock:
            _followers.add(self)

    def __contains__(self, value: object) -> bool:
        return value in self._followed

    def __getitem__(self, tensor: Tensor) -> Any:
        """The note of a tensor that is followed."""
        return self._followed[tensor].note

    def get(self, value: object, default: Any = None) -> Any:
        followed = self._followed.get(value)
        return default if followed is None else followed.note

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
            with _lock, torch._C.DisableTorchFunction():
                self._followed[tensor] = Followed(note, tensor.is_floating_point(), tensor.requires_grad)
                self._notes_by_storage[storage] = note
        return storage is not None

    def release(self, tensor: Tensor) -> None:
        with _lock:
            self._followed.discard(tensor)

    def release_all(self, is_chosen: Callable[[Any], bool] = lambda note: True) -> list[Followed]:
        """Returns what is known of the tensors that were still alive."""
        with _lock:
            return self._followed.pop_all(lambda followed: is_chosen(followed.note))

    def last_note(self, tensor: Tensor) -> Any:
        """That of the tensor's memory, or None."""
        storage = _storage_of(tensor)
        return None if storage is None else self._notes_by_storage.get(storage)

    def _filter(self, operation: Operation) -> None:
        if operation.is_hidden or any(tensor in self._followed for tensor in operation.tensors):
            self._observe(operation)

    def _release_argument(self, args: Any, kwargs: Any) -> None:
        self.release(args[0])


_followers: weakref.WeakSet[Follower] = weakref.WeakSet()


def note_copy(copy: Tensor, original: Tensor) -> None:
    """Give our copy of a tensor the same `last_note`."""
    with _lock:
        for follower in _followers:
            note = follower.last_note(original) if follower._followed else None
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
