"""Takes the predictions and the target from the arguments that a step passes to its loss."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.internals.losses import ENDPOINTS, SOFTMAX_LOSSES, LossCall, LossRecording
from lightning_evalkit.internals.tensors import write_count
from lightning_evalkit.lightning.predictions.batch_tensors import is_readable
from lightning_evalkit.lightning.predictions.loss_input_check import LossScoreCheck
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from lightning_evalkit.messages import counted, listed

_RETURN_THEM = (
    'end the step with `return {"preds": logits, "target": y}` (in a training step, add `"loss": loss`), '
    "or pass `EvalCallback(extract=lambda outputs, batch: (preds, target))`"
)
_MAX_LISTED_LOSSES = 8


class NoLossError(ValueError):
    """The step called no loss. That is also how a step skips a batch."""


def check_loss_option(loss: object) -> None:
    """Raises unless the callback's `loss` option is None, a position or the name of a loss."""
    is_name = isinstance(loss, str) and loss in ENDPOINTS
    if not (loss is None or type(loss) is int or is_name):
        raise ValueError(
            f"loss={loss!r} must be the position of a loss among those that the step calls (0 is the first), "
            f"or one of {listed(ENDPOINTS)}."
        )


class LossCapture:
    """Call `start` before a step, `stop` after it, and then `take`.

    `choice` is the callback's `loss` option: a position in the order of the calls, or the name of a loss.
    """

    def __init__(self, choice: int | str | None = None) -> None:
        self._choice = choice
        self._recording: LossRecording | None = None
        self._num_steps = 0
        self._score_checks: dict[str, LossScoreCheck] = {}
        # The numbers of losses that steps have called, with gradients (True) and without.
        self._loss_counts: dict[bool, set[int]] = {True: set(), False: set()}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recording": None}

    def start(self) -> None:
        self.stop()
        self._recording = LossRecording(self._choice)

    def stop(self) -> None:
        if self._recording is not None:
            self._recording.close()

    def take(self) -> StepPredictions:
        """What the last step passed to its loss. Raises ValueError unless exactly one loss fits."""
        recording = self._pop_recording()
        if recording is None:
            raise ValueError(
                f"The step returned no predictions, and its loss was not watched. To fix it, {_RETURN_THEM}."
            )
        self._num_steps += 1
        # Reading values waits for the device, so it happens on steps 1 to 4, 8, 16, 32 and so on.
        check_values = self._num_steps <= 4 or self._num_steps.bit_count() == 1
        chosen = self._choose_call(recording, check_values)
        call = _with_batch_dim(chosen)
        score_check = self._score_checks.setdefault(call.name, LossScoreCheck())
        if check_values:
            score_check.update(call)
        if call.name in SOFTMAX_LOSSES:
            target, inferred = _read_softmax_loss(call, check_values)
            if score_check.is_softmax_output:
                del inferred["scores"]  # These are no logits, so the values of the whole epoch decide.
        else:
            target = call.target
            inferred = _options_of_binary_loss(call)
        description = f"The step returned no predictions, so they are taken from its loss: {chosen}."
        if call.maskable:
            description += " If the step masks rows of this loss, they still count. Only ignore_index leaves rows out."
        warning = self._position_warning(recording) or score_check.warning(call.name)
        return StepPredictions(call.scores, target, inferred, description, warning)

    def take_all(self) -> list[tuple[LossCall, Tensor]]:
        """In place of `take`: copies of the last step's readable losses, each with the step's original target."""
        recording = self._pop_recording()
        if recording is None:
            return []
        losses = []
        for position, call in recording.copies.items():
            readable = call.scores.numel() > 0 and is_readable(call.scores) and is_readable(call.target)
            if readable and not _is_softmax_over_samples(call):
                losses.append((_with_batch_dim(call), recording.calls[position].target))
        return losses

    def _pop_recording(self) -> LossRecording | None:
        self.stop()
        recording = self._recording
        self._recording = None
        return recording

    def _position_warning(self, recording: LossRecording) -> str | None:
        counts = self._loss_counts[recording.training]
        counts.add(len(recording.calls))
        if not isinstance(self._choice, int) or len(counts) == 1:
            return None
        return (
            f"loss={self._choice} picks by position, but some steps call more losses than others. The metrics may "
            f"mix the predictions of several heads. To be sure, {_RETURN_THEM}."
        )

    def _choose_call(self, recording: LossRecording, check_values: bool) -> LossCall:
        calls = recording.calls
        if recording.missing:
            raise ValueError(
                f"The step returned no predictions, and torch {torch.__version__} lacks the function through "
                f"which {recording.missing[0]} is watched. Return the predictions: {_RETURN_THEM}."
            )
        if not calls:
            raise NoLossError(
                "The step returned no predictions, and called no cross-entropy, NLL or BCE loss of torch to take "
                f"them from. To fix it, {_RETURN_THEM}. (EvalCallback cannot see a loss in TorchScript, in another "
                "thread, or in some graphs that were compiled before it ran. For those, call torch.compiler.reset().)"
            )
        if not isinstance(self._choice, int):
            positions = list(recording.copies)
        elif -len(calls) <= self._choice < len(calls):
            positions = [self._choice % len(calls)]
        else:
            positions = []
        if not positions:
            raise _choice_error(f"loss={self._choice!r} matches none of the losses that it called", calls)
        first, *others = positions
        if not all(_same_arguments(recording, first, other, check_values) for other in others):
            raise _choice_error(f"it called {counted(len(positions), 'loss')} on different scores or targets", calls)
        return recording.copies[first]


def _choice_error(problem: str, calls: list[LossCall]) -> ValueError:
    lines = [f"The step returned no predictions, and {problem}:"]
    lines += [f"  loss={position}: {call}" for position, call in enumerate(calls[:_MAX_LISTED_LOSSES])]
    if len(calls) > _MAX_LISTED_LOSSES:
        lines.append(f"  and {len(calls) - _MAX_LISTED_LOSSES:,} more")
    lines.append(
        "Pick one, as in `EvalCallback(loss=0)`. For two heads, add a second callback with another `loss` and "
        f"`prefix`. Or {_RETURN_THEM}."
    )
    return ValueError("\n".join(lines))


def _same_arguments(recording: LossRecording, position: int, other_position: int, check_values: bool) -> bool:
    """Whether two calls got the same arguments, as when a step computes its loss once more to log it."""
    call = recording.calls[position]
    other = recording.calls[other_position]
    if str(call) != str(other) or call.ignore_index != other.ignore_index:
        return False
    if not check_values and _same_memory(call.scores, other.scores) and _same_memory(call.target, other.target):
        return True
    copy = recording.copies[position]
    other_copy = recording.copies[other_position]
    return _equal_with_nan(copy.scores, other_copy.scores) and _equal_with_nan(copy.target, other_copy.target)


def _same_memory(first: Tensor, second: Tensor) -> bool:
    # All views have the same storage object. Asking for its address would force a lazy copy to happen.
    return (
        first.untyped_storage() == second.untyped_storage()
        and first.storage_offset() == second.storage_offset()
        and first.stride() == second.stride()
        and write_count(first) == write_count(second)
    )


def _equal_with_nan(first: Tensor, second: Tensor) -> bool:
    if first.device != second.device:
        return False
    matches = (first == second) | (first.isnan() & second.isnan())
    return bool(matches.all())


def _is_softmax_over_samples(call: LossCall) -> bool:
    """Whether a softmax loss got one score and one float target for each sample."""
    are_vectors = call.scores.ndim == call.target.ndim == 1
    return call.name in SOFTMAX_LOSSES and are_vectors and call.target.is_floating_point()


def _with_batch_dim(call: LossCall) -> LossCall:
    """Losses also take one sample without a batch dimension, which `squeeze()` makes of a last batch of one."""
    ndim_of_one_sample = 1 if call.name in SOFTMAX_LOSSES else 0
    if call.scores.ndim > ndim_of_one_sample:
        return call
    if _is_softmax_over_samples(call):
        raise ValueError(
            f"The step called {call}, which reads the whole vector as the classes of one sample. For one "
            f"score per sample, use binary_cross_entropy_with_logits. Otherwise {_RETURN_THEM}."
        )
    return replace(call, scores=call.scores[None], target=call.target.reshape(1))


def _read_softmax_loss(call: LossCall, check_values: bool) -> tuple[Tensor, dict[str, Any]]:
    """The target as labels, and the inferred options. The task is left open: two classes may be read as binary."""
    if call.scores.shape[1] == 1:
        raise ValueError(
            f"The step called {call}, and a softmax over one class is always 1. For one score per sample, "
            f"use binary_cross_entropy_with_logits. Otherwise {_RETURN_THEM}."
        )
    inferred: dict[str, Any] = {"scores": "logits"}
    if call.scores.ndim > 2:
        inferred["class_dim"] = 1
    if call.target.ndim < call.scores.ndim:
        inferred["ignore_index"] = call.ignore_index
        return call.target, inferred
    largest, labels = call.target.max(1)
    num_nonzero = (call.target != 0).sum(1)
    is_one_hot = (largest == 1) & (num_nonzero == 1)
    if check_values and not is_one_hot.is_meta:
        num_soft = int((~is_one_hot).sum())
        if num_soft:
            raise ValueError(
                f"The step called {call} with {counted(num_soft, 'soft target')}, as from mixup, but metrics need "
                f"one true class for each sample. With the class indices as y, {_RETURN_THEM}."
            )
    # 0.5 is not a valid label. So soft targets are refused later, also in the steps whose values are not checked here.
    return torch.where(is_one_hot, labels.float(), 0.5), inferred


def _options_of_binary_loss(call: LossCall) -> dict[str, Any]:
    inferred: dict[str, Any] = {"scores": "logits" if call.name.endswith("logits") else "probabilities"}
    shape = call.scores.shape
    if len(shape) == 1 or shape[1] == 1:
        inferred["task"] = "binary"
    elif len(shape) == 2:
        inferred["task"] = "multilabel"
    elif shape[-1] == 1:
        inferred["task"] = "binary"
    elif len(shape) > 3:
        inferred.update(task="multilabel", class_dim=1)
    # Three axes may be (N, H, W), (N, labels, T) or (N, T, labels), so the user has to say.
    return inferred
