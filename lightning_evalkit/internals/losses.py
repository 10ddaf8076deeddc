"""Watches the four functions that torch's classification losses end in, while a `LossRecording` is open.

A `TorchFunctionMode` would need no private name, but it slows down every operation, and makes graphs compile again.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

from lightning_evalkit.internals.lazy_copy import copy_on_write
from lightning_evalkit.internals.loss_uses import LossUses
from lightning_evalkit.internals.operations import may_have_default_device, reporting_to
from lightning_evalkit.internals.step_hooks import bring_hooks_back
from lightning_evalkit.internals.tensors import is_inside_a_transform, on_host

# The name in `torch.nn.functional` -> where the function that it calls lives. Each takes
# `(scores, target, weight, ...)`.
ENDPOINTS: dict[str, tuple[Any, str]] = {
    "cross_entropy": (torch._C._nn, "cross_entropy_loss"),
    "nll_loss": (torch._C._nn, "nll_loss_nd"),
    "binary_cross_entropy": (torch._C._nn, "binary_cross_entropy"),
    "binary_cross_entropy_with_logits": (torch, "binary_cross_entropy_with_logits"),
}
SOFTMAX_LOSSES = ("cross_entropy", "nll_loss")
# How these functions spell `reduction="none"`.
UNREDUCED = 0
# From about torch 2.8, a tag keeps an operator out of CUDA graphs.
_CAN_LEAVE_CUDA_GRAPHS = hasattr(torch.Tag, "cudagraph_unsafe")


@dataclass(frozen=True, eq=False)
class LossCall:
    """The arguments of one call. The tensors belong to the step until `LossRecording` copies them."""

    name: str
    scores: Tensor
    target: Tensor
    ignore_index: int
    # What the step did with the loss of each row. None if it was reduced at once, without weights.
    uses: LossUses | None = None
    # The unreduced result of a loss module. That of torch's losses can be computed again.
    row_losses: Tensor | None = None

    @property
    def has_classes(self) -> bool:
        """Whether each row has a score for each class. Otherwise each score has its own 0 or 1 as the target."""
        return self.name in SOFTMAX_LOSSES or self.scores.numel() > self.target.numel()

    def __str__(self) -> str:
        return f"{self.name}(scores {tuple(self.scores.shape)}, target {tuple(self.target.shape)})"


class LossRecording:
    """The losses that this thread calls until `close`. Recordings may overlap and close in any order.

    `wanted` is the position or the name of the loss whose arguments are copied. None copies those of all.
    """

    def __init__(self, wanted: int | str | None) -> None:
        self.uses: list[LossUses] = []
        self.calls: list[LossCall] = []
        # By position in `calls`. Copies, since the step may go on to change its tensors in place.
        self.copies: dict[int, LossCall] = {}
        self.missing = [name for name, (module, function) in ENDPOINTS.items() if not hasattr(module, function)]
        self.training = torch.is_grad_enabled()
        self._wanted = wanted
        self.thread = threading.get_ident()
        self.on_close = ExitStack()
        if may_have_default_device():  # Then it is too late to begin inside an unreduced loss.
            self.on_close.enter_context(reporting_to(lambda operation: None))
        if not self.missing:
            with _lock:
                if not _open:
                    _patch()
                _open.append(self)

    def close(self) -> None:
        self.on_close.close()
        with _lock:
            if self in _open:
                _open.remove(self)
                if not _open:
                    _unpatch()

    def follow(self, loss: Tensor, shape: torch.Size, weight: Tensor | None = None) -> LossUses:
        """Note what the step does with a loss until `close`. `shape` is that of its values before any reduction."""
        uses = LossUses.starting_at(loss)
        if uses is None:
            uses = LossUses(shape)
            uses.follow(loss, weight)
            self.on_close.callback(uses.close)
        self.uses.append(uses)
        return uses

    def move_to_host(self) -> None:
        for position, call in self.copies.items():
            self.copies[position] = replace(call, scores=call.scores.cpu(), target=call.target.cpu())
        for uses in {*self.uses, *(call.uses for call in self.calls if call.uses)}:
            uses.factors = on_host(uses.factors)

    def add(self, call: LossCall, copy: Callable[[Tensor], Tensor]) -> None:
        """Record a call. `copy` copies its scores."""
        position = len(self.calls)
        self.calls.append(call)
        from_the_end = isinstance(self._wanted, int) and self._wanted < 0
        if from_the_end or self._wanted in (None, position, call.name):
            self.copies[position] = replace(call, scores=copy(call.scores), target=call.target.clone())


_lock = threading.Lock()
_open: list[LossRecording] = []
_originals: dict[str, Callable[..., Tensor]] = {}
# torch.compile keys a graph on the identity of its loss's code. An equal copy of that code makes it keep
# watched and unwatched graphs apart, so that one compiled earlier cannot hide its loss.
_code_copies = [
    (loss, loss.__code__, loss.__code__.replace())
    for loss in (getattr(torch.nn.functional, name) for name in ENDPOINTS)
    if isfunction(loss)
]


def close_all_recordings() -> None:
    """When the step is over. Otherwise a second callback would record the losses that the first computes."""
    for recording in _recordings_of_this_thread():
        recording.close()


def _patch() -> None:
    for name, (module, function) in ENDPOINTS.items():
        _originals[name] = getattr(module, function)
        setattr(module, function, _watcher(name))
    for loss, _, code_copy in _code_copies:
        loss.__code__ = code_copy


def _unpatch() -> None:
    for name, (module, function) in ENDPOINTS.items():
        setattr(module, function, _originals[name])
    for loss, code, _ in _code_copies:
        loss.__code__ = code


def _recordings_of_this_thread() -> list[LossRecording]:
    thread = threading.get_ident()
    return [recording for recording in tuple(_open) if recording.thread == thread]


@cache
def _watcher(name: str) -> Callable[..., Tensor]:
    """What stands in for the function that the loss `name` ends in."""
    min_arguments = 4 if name == "binary_cross_entropy" else 5

    def watch(*args: Any, **kwargs: Any) -> Tensor:
        original = _originals[name]
        if kwargs or len(args) < min_arguments:  # Not a call from `torch.nn.functional`.
            return original(*args, **kwargs)
        scores, target, weight, *rest = args
        if name in SOFTMAX_LOSSES:
            ignore_index = rest[1]
            is_unreduced = rest[0] == UNREDUCED
            row_weight = None  # These losses have a weight for each class.
        else:
            ignore_index = -100
            is_unreduced = rest[-1] == UNREDUCED
            row_weight = weight
        if type(scores) is not Tensor and (is_fake(scores) or isinstance(scores, FunctionalTensor)):
            target = _record_in_graph(name, scores, target, ignore_index, is_unreduced, row_weight)
            return original(scores, target, weight, *rest)
        loss = original(*args)
        if is_inside_a_transform():
            return loss
        shape = loss.shape if is_unreduced else scores.shape
        if is_unreduced:  # They are away in compiled code, and when an optimizer calls its closure again.
            bring_hooks_back()
        for recording in _recordings_of_this_thread():
            uses = None
            if is_unreduced or row_weight is not None:
                uses = recording.follow(loss, shape, row_weight)
            recording.add(LossCall(name, scores.detach(), target.detach(), ignore_index, uses), copy_on_write)
        return loss

    # Otherwise torch.compile would take this for the user's code, and compile it once per shape.
    return torch.compiler.disable(watch)


# A compiled graph never calls the functions above; only its tracing does, with fake tensors. So the tracing
# leaves this operator in the graph. The loss reads its target from it, which keeps it from being pruned.
_library = torch.library.Library("lightning_evalkit", "FRAGMENT")
_library.define(
    "record_loss(str name, Tensor scores, Tensor target, "
    "SymInt ignore_index, bool unreduced, Tensor? weight) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe] if _CAN_LEAVE_CUDA_GRAPHS else [],
)


def _run_operator(
    name: str, scores: Tensor, target: Tensor, ignore_index: int, unreduced: bool, weight: Tensor | None
) -> Tensor:
    uses = None
    if unreduced or weight is not None:
        # What the graph does with an unreduced loss cannot be followed.
        uses = LossUses(scores.shape, was_lost=unreduced)
        uses.follow(scores.new_empty(()), weight)
    for recording in _recordings_of_this_thread():
        recording.add(LossCall(name, scores, target, ignore_index, uses), torch.clone)
    return target.clone(memory_format=torch.contiguous_format)


_library.impl("record_loss", torch.compiler.disable(_run_operator), "CompositeExplicitAutograd")
_library.impl("record_loss", lambda name, scores, target, *_: target.new_empty(target.shape), "Meta")


def _would_be_in_cuda_graph(scores: Tensor) -> bool:
    """As under `mode="reduce-overhead"`. There the operator's copies raise, and a replay would not call it."""
    if _CAN_LEAVE_CUDA_GRAPHS or not scores.is_cuda:
        return False
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def _record_in_graph(
    name: str, scores: Tensor, target: Tensor, ignore_index: int, unreduced: bool, weight: Tensor | None
) -> Tensor:
    from torch._functorch import config

    recordings = _recordings_of_this_thread()
    if not recordings or _would_be_in_cuda_graph(scores):
        return target
    # This cache on disk identifies a graph before the operator goes in,
    # so it would mix watched and unwatched graphs.
    if getattr(config, "enable_autograd_cache", False):
        recordings[0].on_close.enter_context(config.patch(enable_autograd_cache=False))
    weight = None if weight is None else weight.detach()
    copy = torch.ops.lightning_evalkit.record_loss(
        name, scores.detach(), target.detach(), ignore_index, unreduced, weight
    )
    if target.requires_grad:  # Adds zero, which lets the gradient through.
        return copy + (target - target.detach())
    return copy
