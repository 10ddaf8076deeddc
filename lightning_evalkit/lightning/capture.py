"""Takes the scores and targets that an unchanged step passes to its loss."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.lightning.capture_checks import ScoreCheck
from lightning_evalkit.lightning.capture_hooks import ENDPOINTS, SOFTMAX_LOSSES, LossCall, Recording
from lightning_evalkit.lightning.outputs import is_readable
from lightning_evalkit.messages import counted, listed

RETURN_THEM = (
    'end the step with `return {"preds": logits, "target": y}` (a training step adds `"loss": loss`), '
    "or pass `EvalCallback(extract=lambda outputs, batch: (preds, target))`"
)
MOST_LISTED = 8


@dataclass(frozen=True, eq=False)
class Captured:
    preds: Tensor
    target: Tensor
    # What the loss tells, as `Evaluator` options.
    options: dict[str, Any]
    description: str
    # Repeated on every step for as long as it holds.
    warning: str | None


class NoLoss(ValueError):
    """The step called no loss, which is also how it skips a batch."""


class LossCapture:
    """`start()` before a step, `stop()` after it, then `take()`.

    `pick` chooses among several losses: a position in the order of the calls, or a loss's name.
    """

    def __init__(self, pick: int | str | None = None) -> None:
        if not (pick is None or type(pick) is int or (isinstance(pick, str) and pick in ENDPOINTS)):
            raise ValueError(
                f"loss={pick!r} names no loss. Give its position among the step's losses (0 is the first) "
                f"or one of {listed(ENDPOINTS)}."
            )
        self.pick = pick
        self._recording: Recording | None = None
        self._steps = 0
        self._checks: dict[str, ScoreCheck] = {}
        # Training or not -> how many losses such steps called.
        self._loss_counts: dict[bool, set[int]] = {True: set(), False: set()}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recording": None}

    def start(self) -> None:
        self.stop()
        self._recording = Recording(self.pick)

    def stop(self) -> None:
        if self._recording is not None:
            self._recording.close()

    def watched(self) -> list[tuple[LossCall, Tensor]]:
        """In place of `take`: the last step's losses, each with the step's own target tensor."""
        self.stop()
        recording, self._recording = self._recording, None
        if recording is None:
            return []
        return [
            (_with_sample_axis(call), recording.calls[position].target)
            for position, call in recording.copies.items()
            if call.scores.numel() and is_readable(call.scores) and is_readable(call.target) and not _is_vector(call)
        ]

    def take(self) -> Captured:
        """What the last step gave to its loss. Raises ValueError unless exactly one loss fits."""
        self.stop()
        recording, self._recording = self._recording, None
        if recording is None:
            raise ValueError(f"The step returned no predictions, and its loss was not watched. Please {RETURN_THEM}.")
        self._steps += 1
        # Reading values waits for the device: do it on steps 1 to 4, 8, 16, 32 and so on.
        look = self._steps <= 4 or self._steps.bit_count() == 1
        seen = self._choose(recording, look)
        call = _with_sample_axis(seen)
        check = self._checks.setdefault(call.name, ScoreCheck())
        if look:
            check.look_at(call)
        if call.name in SOFTMAX_LOSSES:
            target, options = _read_softmax_loss(call, look)
            if check.softmax_output:
                del options["scores"]  # The loss is mistaken, so let the whole epoch's values decide.
        else:
            target, options = call.target, _read_binary_loss(call)
        description = f"The step returned no predictions, so they are taken from its loss: {seen}."
        if call.maskable:
            description += " Rows that the step masks out of this loss still count, except by ignore_index."
        warning = self._shifting_positions(recording) or check.warning(call.name)
        return Captured(call.scores, target, options, description, warning)

    def _shifting_positions(self, recording: Recording) -> str | None:
        counts = self._loss_counts[recording.training]
        counts.add(len(recording.calls))
        if not isinstance(self.pick, int) or len(counts) == 1:
            return None
        return (
            f"loss={self.pick} picks by position, and steps differ in how many losses they call, so it may "
            f"mix the predictions of several heads. To be sure, {RETURN_THEM}."
        )

    def _choose(self, recording: Recording, look: bool) -> LossCall:
        calls, copies = recording.calls, recording.copies
        if recording.missing:
            raise ValueError(
                f"The step returned no predictions, and torch {torch.__version__} lacks the function through "
                f"which {recording.missing[0]} is watched. Return the predictions: {RETURN_THEM}."
            )
        if not calls:
            raise NoLoss(
                "The step returned no predictions and called no cross-entropy, NLL or BCE loss of torch to "
                f"take them from. To fix it, {RETURN_THEM}. (A loss is not seen in TorchScript, in another "
                "thread, or in some graphs compiled before this callback ran: see torch.compiler.reset().)"
            )
        if isinstance(self.pick, int):
            fitting = [self.pick % len(calls)] if -len(calls) <= self.pick < len(calls) else []
        else:
            fitting = list(copies)
        if not fitting:
            problem = f"loss={self.pick!r} fits none of the losses that it called"
        elif all(_same(recording, fitting[0], other, look) for other in fitting[1:]):
            return copies[fitting[0]]
        else:
            problem = f"it called {counted(len(fitting), 'loss')} on different scores or targets"
        lines = [f"  loss={position}: {call}" for position, call in enumerate(calls[:MOST_LISTED])]
        if len(calls) > MOST_LISTED:
            lines.append(f"  and {len(calls) - MOST_LISTED:,} more")
        raise ValueError(
            "\n".join([f"The step returned no predictions, and {problem}:", *lines])
            + "\nPick one, as in `EvalCallback(loss=0)`; for two heads, add a second callback with its own "
            f"`loss` and `prefix`. Or {RETURN_THEM}."
        )


def _same(recording: Recording, first: int, second: int, look: bool) -> bool:
    """Whether two calls got the same arguments, as when a step computes its loss once more to log it."""
    a, b = recording.calls[first], recording.calls[second]
    if (str(a), a.ignore_index) != (str(b), b.ignore_index):
        return False
    if not look and _place(a.scores) == _place(b.scores) and _place(a.target) == _place(b.target):
        return True
    a, b = recording.copies[first], recording.copies[second]
    return all(
        x.device == y.device and bool(((x == y) | (x.isnan() & y.isnan())).all())
        for x, y in ((a.scores, b.scores), (a.target, b.target))
    )


def _place(tensor: Tensor) -> tuple[Any, ...]:
    version = None if tensor.is_inference() else tensor._version
    # The storage object is the same for all views. Asking for its address would force a put-off copy.
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.stride(), version


def _is_vector(call: LossCall) -> bool:
    return call.name in SOFTMAX_LOSSES and call.scores.ndim == call.target.ndim == 1 and call.target.is_floating_point()


def _with_sample_axis(call: LossCall) -> LossCall:
    """Losses also take one sample without its axis, which `squeeze()` makes of a last batch of one."""
    if call.scores.ndim > (call.name in SOFTMAX_LOSSES):
        return call
    if _is_vector(call):
        raise ValueError(
            f"The step called {call}, which takes the whole vector for the classes of one sample. For one "
            f"score per sample, use binary_cross_entropy_with_logits. Otherwise {RETURN_THEM}."
        )
    return replace(call, scores=call.scores[None], target=call.target.reshape(1))


def _read_softmax_loss(call: LossCall, look: bool) -> tuple[Tensor, dict[str, Any]]:
    """The task stays unsaid: the shapes tell it, and two classes may yet be read as binary."""
    if call.scores.shape[1] == 1:
        raise ValueError(
            f"The step called {call}, and a softmax over one class is always 1. For one score per sample, "
            f"use binary_cross_entropy_with_logits. Otherwise {RETURN_THEM}."
        )
    options: dict[str, Any] = {"scores": "logits"}
    if call.scores.ndim > 2:
        options["class_dim"] = 1
    if call.target.ndim < call.scores.ndim:
        return call.target, {**options, "ignore_index": call.ignore_index}
    top, labels = call.target.max(1)
    one_hot = (top == 1) & ((call.target != 0).sum(1) == 1)
    if look and not one_hot.is_meta and (soft := int((~one_hot).sum())):
        raise ValueError(
            f"The step called {call} with {counted(soft, 'soft target')}, and metrics need the true class. "
            f"With the class indices as y, {RETURN_THEM}."
        )
    # Half a class is no label, so the evaluator refuses the soft targets of the steps that we do not look at.
    return torch.where(one_hot, labels.float(), 0.5), options


def _read_binary_loss(call: LossCall) -> dict[str, Any]:
    options: dict[str, Any] = {"scores": "logits" if call.name.endswith("logits") else "probabilities"}
    shape = call.scores.shape
    if len(shape) == 1 or shape[1] == 1:
        options["task"] = "binary"
    elif len(shape) == 2:
        options["task"] = "multilabel"
    elif shape[-1] == 1:
        options["task"] = "binary"
    elif len(shape) > 3:
        options.update(task="multilabel", class_dim=1)
    # Three axes may be (N, H, W), (N, labels, T) or (N, T, labels), so the user has to say.
    return options
