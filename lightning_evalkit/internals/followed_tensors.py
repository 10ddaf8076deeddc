"""Makes torch report the operations on chosen tensors.

A followed tensor stays the same object, with the same values and gradient. Only its class changes, and it has its own
class back while an operation runs. So torch picks the same kernels, which a `TorchFunctionMode` does not promise.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch._dynamo.callback import callback_handler
from torch.utils.weak import WeakIdKeyDictionary

# A step may hand its tensors to another thread, which still works on them when the step ends.
_lock = threading.RLock()


class Operation(NamedTuple):
    """One call of a torch function that got a followed tensor."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    # All tensors among the arguments.
    tensors: list[Tensor]

    @property
    def name(self) -> str:
        """Without underscores, so that `mul`, `mul_` and `__mul__` are one."""
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


class Follower:
    """Keeps a note for each tensor that it follows, and calls `observe` after each operation on one."""

    def __init__(self, observe: Callable[[Operation], None]) -> None:
        self.observe = observe
        self.notes: WeakIdKeyDictionary = WeakIdKeyDictionary()
        # The last note of each storage. It outlasts `release`, and serves the views and our copies of a tensor too.
        self._notes_by_storage: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.is_paused = False
        with _lock:
            _followers.add(self)

    def follow(self, tensor: Tensor, note: Any) -> None:
        """Does nothing for a tensor whose class cannot be changed."""
        with _lock, as_plain_tensors([tensor]):
            if can_follow(tensor):
                self.notes[tensor] = self._notes_by_storage[tensor.untyped_storage()] = note
        _update_class(tensor)

    def release(self, tensor: Tensor) -> None:
        with _lock:
            self.notes.pop(tensor, None)
            _update_class(tensor)

    def release_all(self, is_chosen: Callable[[Any], bool] = lambda note: True) -> list[tuple[Tensor, Any]]:
        """Returns the tensors, each with the note that it had."""
        with _lock:
            released = [(tensor, note) for tensor, note in self.notes.items() if is_chosen(note)]
            for tensor, _ in released:
                self.release(tensor)
        return released

    def last_note(self, tensor: Tensor) -> Any:
        """That of the tensor's memory, or None."""
        return self._notes_by_storage.get(tensor.untyped_storage()) if can_follow(tensor) else None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For code that must get plain tensors."""
        was_paused = self.is_paused
        self._set_paused(True)
        try:
            yield
        finally:
            self._set_paused(was_paused)

    def _set_paused(self, is_paused: bool) -> None:
        with _lock:
            self.is_paused = is_paused
            for tensor in list(self.notes):
                _update_class(tensor)


_followers: WeakSet[Follower] = WeakSet()


class _EqualToPlainClass(type(Tensor)):  # type: ignore[misc]
    """Keeps `type(x) == Tensor` true. The hash must differ, or torch would take the two classes for one."""

    def __eq__(cls, other: object) -> bool:
        return getattr(other, "plain_class", other) is cls.plain_class

    __hash__ = type.__hash__


class _Followed(Tensor, metaclass=_EqualToPlainClass):
    plain_class: type = Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_among((args, kwargs)))
        if not any(isinstance(tensor, _Followed) for tensor in tensors):  # It is in a container of another kind.
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        with as_plain_tensors(tensors):
            result = function(*args, **kwargs)
        with _lock:
            for follower in _followers_of(tensors):
                # At worst a tensor is not followed further. The step must go on.
                with suppress(Exception), torch._C.DisableTorchFunctionSubclass():
                    follower.observe(Operation(function, args, kwargs, result, tensors))
        return result


def tensors_among(value: Any) -> Iterator[Tensor]:
    """Those in tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_among(part)


def can_follow(tensor: Tensor) -> bool:
    """A dense tensor, also of a subclass such as MONAI's `MetaTensor`, but no weight."""
    if isinstance(tensor, nn.Parameter) or wraps_other_tensors(tensor) or torch._C._are_functorch_transforms_active():
        return False
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def wraps_other_tensors(tensor: Tensor) -> bool:
    """As a `DTensor` or a fake tensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def note_copy(copy: Tensor, original: Tensor) -> None:
    """Give our copy of a tensor the same `last_note`."""
    for follower in tuple(_followers):
        note = follower.last_note(original) if follower.notes else None
        if note is not None:
            follower._notes_by_storage[copy.untyped_storage()] = note


@contextmanager
def as_plain_tensors(tensors: list[Tensor]) -> Iterator[None]:
    """Operations on these are not reported."""
    followed = [tensor for tensor in tensors if isinstance(tensor, _Followed)]
    for tensor in followed:
        tensor.__class__ = _plain_class(tensor)
    try:
        yield
    finally:
        for tensor in followed:
            _update_class(tensor)


@contextmanager
def before_compiling(release: Callable[[], None]) -> Iterator[None]:
    """Call `release` when torch.compile begins to work. A graph can fail on a tensor of an unknown class."""

    def callback(*arguments: Any) -> None:
        release()

    callback_handler.register_start_callback(callback)
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset()` has removed it.
            callback_handler.remove_start_callback(callback)


def _followers_of(tensors: list[Tensor]) -> list[Follower]:
    active = [follower for follower in tuple(_followers) if follower.notes and not follower.is_paused]
    return [follower for follower in active if any(tensor in follower.notes for tensor in tensors)]


def _update_class(tensor: Tensor) -> None:
    cls = _plain_class(tensor)
    with _lock, suppress(TypeError):  # A subclass may allow no subclass, or have another layout in memory.
        wanted = _followed_class(cls) if _followers_of([tensor]) else cls
        if type(tensor) is not wanted:
            tensor.__class__ = wanted


def _plain_class(tensor: Tensor) -> type:
    cls = type(tensor)
    return cls.plain_class if issubclass(cls, _Followed) else cls


@cache
def _followed_class(cls: type) -> type:
    return _EqualToPlainClass(cls.__name__, (_Followed, cls), {"plain_class": cls})
