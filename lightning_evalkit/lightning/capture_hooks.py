"""Watches the four functions that torch's classification losses end in, while a `Recording` is open.

A `TorchFunctionMode` would need no private name, but it turns off fast paths and so changes outputs.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

# The name in `torch.nn.functional` -> where the function that it calls lives. Each takes
# `(scores, target, weight, ...)`.
ENDPOINTS: dict[str, tuple[Any, str]] = {
    "cross_entropy": (torch._C._nn, "cross_entropy_loss"),
    "nll_loss": (torch._C._nn, "nll_loss_nd"),
    "binary_cross_entropy": (torch._C._nn, "binary_cross_entropy"),
    "binary_cross_entropy_with_logits": (torch, "binary_cross_entropy_with_logits"),
}
SOFTMAX_LOSSES = ("cross_entropy", "nll_loss")
UNREDUCED = 0
LARGE = 1 << 18


@dataclass(frozen=True, eq=False)
class LossCall:
    """The arguments of one call. The tensors are the step's own until `Recording` copies them."""

    name: str
    scores: Tensor
    target: Tensor
    ignore_index: int
    # The loss is unreduced or weighted per element, so the step may mask rows in a way that we cannot see.
    maskable: bool
    # The result, where it is unreduced and the step is not compiled.
    by_row: Tensor | None = None

    def __str__(self) -> str:
        return f"{self.name}(scores {tuple(self.scores.shape)}, target {tuple(self.target.shape)})"


class Recording:
    """The losses that this thread calls until `close`. Recordings may overlap and close in any order."""

    def __init__(self, wanted: int | str | None) -> None:
        self.calls: list[LossCall] = []
        # By position in `calls`. Copies, since the step may go on to change its tensors in place.
        self.copies: dict[int, LossCall] = {}
        self.missing = [name for name, (home, function) in ENDPOINTS.items() if not hasattr(home, function)]
        self.training = torch.is_grad_enabled()
        self._wanted = wanted
        self._thread = threading.get_ident()
        self._on_close = ExitStack()
        if not self.missing:
            with _lock:
                if not _open:
                    _patch()
                _open.append(self)

    def close(self) -> None:
        self._on_close.close()
        with _lock:
            if self in _open:
                _open.remove(self)
                if not _open:
                    _unpatch()

    def add(self, call: LossCall, copy: Callable[[Tensor], Tensor]) -> None:
        position = len(self.calls)
        self.calls.append(call)
        from_the_end = isinstance(self._wanted, int) and self._wanted < 0
        if from_the_end or self._wanted in (None, position, call.name):
            self.copies[position] = LossCall(
                call.name, copy(call.scores), call.target.clone(), call.ignore_index, call.maskable, call.by_row
            )


_lock = threading.Lock()
_open: list[Recording] = []
_originals: dict[str, Callable[..., Tensor]] = {}
# torch.compile keys a graph on the identity of its loss's code. An equal copy of that code makes it keep
# watched and unwatched graphs apart, so that one compiled earlier cannot hide its loss.
_twins = [
    (loss, loss.__code__, loss.__code__.replace())
    for name in ENDPOINTS
    if isfunction(loss := getattr(torch.nn.functional, name))
]


def _patch() -> None:
    for name, (home, function) in ENDPOINTS.items():
        _originals[name] = getattr(home, function)
        setattr(home, function, _watcher(name))
    for loss, _, twin in _twins:
        loss.__code__ = twin


def _unpatch() -> None:
    for name, (home, function) in ENDPOINTS.items():
        setattr(home, function, _originals[name])
    for loss, code, _ in _twins:
        loss.__code__ = code


def _listening() -> list[Recording]:
    thread = threading.get_ident()
    return [recording for recording in tuple(_open) if recording._thread == thread]


@cache
def _watcher(name: str) -> Callable[..., Tensor]:
    fewest_arguments = 4 if name == "binary_cross_entropy" else 5

    def watch(*args: Any, **kwargs: Any) -> Tensor:
        original = _originals[name]
        if kwargs or len(args) < fewest_arguments:  # Not a call from `torch.nn.functional`.
            return original(*args, **kwargs)
        scores, target, weight, *rest = args
        if name in SOFTMAX_LOSSES:
            ignore_index, maskable = rest[1], rest[0] == UNREDUCED
        else:
            ignore_index, maskable = -100, rest[-1] == UNREDUCED or weight is not None
        if type(scores) is not Tensor and (is_fake(scores) or isinstance(scores, FunctionalTensor)):
            target = _record_in_graph(name, scores, target, ignore_index, maskable)
            return original(scores, target, weight, *rest)
        loss = original(*args)
        by_row = loss.detach() if loss.ndim else None
        for recording in _listening():
            recording.add(LossCall(name, scores.detach(), target.detach(), ignore_index, maskable, by_row), _cheap_copy)
        return loss

    # Else torch.compile would take this for the user's code, and compile it once per shape.
    return torch.compiler.disable(watch)


def _cheap_copy(scores: Tensor) -> Tensor:
    """Copying a language model's scores takes a tenth of its step on the CPU, so put it off until a write."""
    if scores.numel() >= LARGE and scores.is_cpu and type(scores) is Tensor:
        storage = scores.untyped_storage()
        # Memory that NumPy shares is not resizable, and a write through NumPy would go unnoticed.
        if storage.resizable() and storage.nbytes() <= 2 * scores.nbytes:
            with suppress(AttributeError, RuntimeError):
                return torch._lazy_clone(scores)
    return scores.clone()


# A compiled graph never calls the functions above; only its tracing does, with fake tensors. So the tracing
# leaves this operator in the graph. The loss reads its target from it, which keeps it from being pruned.
_library = torch.library.Library("lightning_evalkit", "FRAGMENT")
_library.define(
    "record_loss(str name, Tensor scores, Tensor target, SymInt ignore_index, bool maskable) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)


def _run_operator(name: str, scores: Tensor, target: Tensor, ignore_index: int, maskable: bool) -> Tensor:
    for recording in _listening():
        recording.add(LossCall(name, scores, target, ignore_index, maskable), torch.clone)
    return target.clone(memory_format=torch.contiguous_format)


_library.impl("record_loss", torch.compiler.disable(_run_operator), "CompositeExplicitAutograd")
_library.impl("record_loss", lambda name, scores, target, *_: target.new_empty(target.shape), "Meta")


def _record_in_graph(name: str, scores: Tensor, target: Tensor, ignore_index: int, maskable: bool) -> Tensor:
    from torch._functorch import config

    listening = _listening()
    if not listening:
        return target
    # This cache on disk knows a graph by its look before the operator goes in, so it would mix the two kinds.
    if getattr(config, "enable_autograd_cache", False):
        listening[0]._on_close.enter_context(config.patch(enable_autograd_cache=False))
    copy = torch.ops.lightning_evalkit.record_loss(name, scores.detach(), target.detach(), ignore_index, maskable)
    return copy + (target - target.detach()) if target.requires_grad else copy
