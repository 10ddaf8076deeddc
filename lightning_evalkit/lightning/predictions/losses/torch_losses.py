"""Takes the predictions and the target from the arguments that a step passes to its loss."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import is_readable
from lightning_evalkit.internals.loss_uses import LossUses
from lightning_evalkit.internals.losses import ENDPOINTS, SOFTMAX_LOSSES, LossCall, LossRecording
from lightning_evalkit.internals.tensors import write_count
from lightning_evalkit.lightning.predictions.losses.loss_input_check import LossScoreCheck
from lightning_evalkit.lightning.predictions.losses.loss_masks import LossMaskReader
from lightning_evalkit.lightning.predictions.losses.loss_shapes import (
    labels_of_one_hot,
    options_of_independent_scores,
)
from lightning_evalkit.lightning.predictions.same_tensors import is_reading_step, same_values
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, NoPredictionsError, StepPredictions
from lightning_evalkit.lightning.predictions.suggestions import RETURN_THEM
from lightning_evalkit.messages import counted, listed

_MAX_LISTED_LOSSES = 8


class NoLossError(NoPredictionsError):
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

    Args:
        choice: The callback's `loss` option: a position in the order of the calls, or the name of a loss.
        needs_target: False if the user names the target. The loss's own may then be soft.
        looks_for_mask: False if the user has said which rows count.
    """

    def __init__(self, choice: int | str | None = None, needs_target: bool = True, looks_for_mask: bool = True) -> None:
        self._choice = choice
        self._needs_target = needs_target
        self._looks_for_mask = looks_for_mask
        # By the loss's position among the step's calls.
        self._mask_readers: dict[int, LossMaskReader] = defaultdict(LossMaskReader)
        self._recording: LossRecording | None = None
        self._num_steps = 0
        self._description: str | None = None
        self._score_checks: dict[str, LossScoreCheck] = defaultdict(LossScoreCheck)
        # The numbers of losses that steps have called, with gradients (True) and without.
        self._loss_counts: dict[bool, set[int]] = {True: set(), False: set()}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recording": None}

    def start(self) -> None:
        self.stop()
        self._recording = LossRecording(self._choice)
        self._num_steps += 1

    def stop(self) -> None:
        if self._recording is not None:
            self._recording.close()

    def forget(self) -> None:
        """Free the last step's tensors."""
        self.stop()
        self._recording = None

    def move_to_host(self) -> None:
        if self._recording is not None:
            self._recording.move_to_host()

    def count(self) -> int:
        """How many losses the step has called so far."""
        return 0 if self._recording is None else len(self._recording.calls)

    def follow(self, loss: Tensor) -> LossUses | None:
        """Note what the step does with the unreduced result of a loss module."""
        return None if self._recording is None else self._recording.follow(loss, loss.shape)

    def may_be_masked(self) -> bool:
        """Whether the step called a loss without reducing it, or with a weight for each value."""
        return self._recording is not None and any(call.uses is not None for call in self._recording.calls)

    def take(self, batch: Any = None) -> StepPredictions:
        """What the last step passed to its loss. Raises ValueError unless exactly one loss fits."""
        self.stop()
        recording = self._recording
        if recording is None:
            raise NoLossError("The step's loss was not watched.")
        check_values = is_reading_step(self._num_steps)
        positions = self._choose_calls(recording, check_values)
        chosen = recording.copies[positions[0]]
        call = _with_batch_dim(chosen)
        loss = self._read(recording, positions, batch, check_values)
        step = loss.step
        if check_values and self._needs_target and not step.target.is_meta:
            self._check_not_soft(call, step)
        score_check = self._score_checks[call.name]
        if check_values:
            score_check.update(call)
        if call.name in SOFTMAX_LOSSES and score_check.is_softmax_output:
            del step.inferred_options["scores"]  # These are no logits, so the values of the whole epoch decide.
        if self._description is None:
            self._description = f"The step returned no predictions, so they are taken from its loss: {chosen}."
            if "mask" in step.extras:
                self._description += " What the step masks in that loss does not count."
        warning = self._position_warning(recording) or loss.mask_warning or score_check.warning(call.name)
        return step._replace(description=self._description, warning=warning)

    def take_all(self, batch: Any) -> list[LossInputs]:
        """What the last step passed to each loss that can be read."""
        self.stop()
        recording = self._recording
        if recording is None:
            return []
        check_values = is_reading_step(self._num_steps)
        # Calls with equal arguments are one loss.
        groups: list[list[int]] = []
        for position, call in recording.copies.items():
            if not (is_readable(call.scores) and is_readable(call.target)):
                continue
            equal = next(
                (group for group in groups if _same_arguments(recording, group[0], position, check_values)), None
            )
            if equal is None:
                groups.append([position])
            else:
                equal.append(position)
        losses = []
        for positions in groups:
            with suppress(NoPredictionsError):
                losses.append(self._read(recording, positions, batch, check_values))
        return losses

    def _read(self, recording: LossRecording, positions: list[int], batch: Any, check_values: bool) -> LossInputs:
        """`positions` are those of calls with equal arguments."""
        as_called = recording.copies[positions[0]]
        call = _with_batch_dim(as_called)
        if call.name in SOFTMAX_LOSSES:
            target, inferred = _read_softmax_loss(call)
        else:
            target = call.target
            score_type = "logits" if call.name.endswith("logits") else "probabilities"
            inferred = {"scores": score_type, **options_of_independent_scores(call.scores.shape)}
        mask, mask_warning = self._read_mask(recording, positions, batch, check_values)
        extras = {} if mask is None else {"mask": mask.reshape(target.shape)}
        original_target = recording.calls[positions[0]].target
        return LossInputs(
            call=as_called,
            step=StepPredictions(call.scores, target, inferred, extras=extras, original_target=original_target),
            class_axis=1 if call.name in SOFTMAX_LOSSES else None,
            may_be_masked=self._looks_for_mask and call.uses is not None,
            mask_warning=mask_warning,
        )

    def _read_mask(
        self, recording: LossRecording, positions: list[int], batch: Any, check_values: bool
    ) -> tuple[Tensor | None, str | None]:
        """The mask, and a warning about one that cannot be observed."""
        if not self._looks_for_mask:
            return None, None
        reader = self._mask_readers[positions[0]]
        if not (check_values or any(call.uses for call in recording.calls)):
            return None, reader.warning
        mask = reader.read([recording.copies[position] for position in positions], batch, check_values)
        return mask, reader.warning

    def _check_not_soft(self, call: LossCall, step: StepPredictions) -> None:
        """Smoothed or mixed targets are no labels, but another source may have the true ones."""
        # Where the user's mask is false, any value may stand.
        if not step.target.is_floating_point() or not self._looks_for_mask:
            return
        is_soft = step.target.frac().nan_to_num() != 0
        num_soft = int((is_soft & step.extras.get("mask", True)).sum())
        if num_soft:
            raise NoPredictionsError(
                f"It called {call} with {counted(num_soft, 'soft target')}, as from mixup or label smoothing, but "
                "metrics need the true labels."
            )

    def _position_warning(self, recording: LossRecording) -> str | None:
        counts = self._loss_counts[recording.training]
        counts.add(len(recording.calls))
        if not isinstance(self._choice, int) or len(counts) == 1:
            return None
        return (
            f"loss={self._choice} picks by position, but some steps call more losses than others. The metrics may "
            f"mix the predictions of several heads. To be sure, {RETURN_THEM}."
        )

    def _choose_calls(self, recording: LossRecording, check_values: bool) -> list[int]:
        """The position of the one loss, or several positions if the step called it again with equal arguments."""
        calls = recording.calls
        if recording.missing:
            raise NoPredictionsError(
                f"torch {torch.__version__} lacks the function through which {recording.missing[0]} is watched."
            )
        if not calls:
            raise NoLossError("The step called no cross-entropy, NLL or BCE loss of torch.")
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
            raise _choice_error(f"It called {counted(len(positions), 'loss')} on different scores or targets", calls)
        return positions


def _choice_error(problem: str, calls: list[LossCall]) -> NoPredictionsError:
    lines = [f"{problem}:"]
    lines += [f"  loss={position}: {call}" for position, call in enumerate(calls[:_MAX_LISTED_LOSSES])]
    if len(calls) > _MAX_LISTED_LOSSES:
        lines.append(f"  and {len(calls) - _MAX_LISTED_LOSSES:,} more")
    if len(calls) > 1 and all(call.name == calls[0].name and call.name not in SOFTMAX_LOSSES for call in calls):
        lines.append(
            "A loss such as a focal loss calls BCE once for each class, and `loss` would then score one class alone. "
            "Only if these are separate heads, give each a callback with its `loss` and a `prefix`."
        )
    else:
        lines.append(
            "Pick one, as in `EvalCallback(loss=0)`. For two heads, add a second callback with another `loss` and "
            "`prefix`."
        )
    return NoPredictionsError("\n".join(lines))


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
    return same_values(copy.scores, other_copy.scores) and same_values(copy.target, other_copy.target)


def _same_memory(first: Tensor, second: Tensor) -> bool:
    # All views have the same storage object. Asking for its address would force a lazy copy to happen.
    return (
        first.untyped_storage() == second.untyped_storage()
        and first.storage_offset() == second.storage_offset()
        and first.stride() == second.stride()
        and write_count(first) == write_count(second)
    )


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
        raise NoPredictionsError(
            f"It called {call}, which reads the whole vector as the classes of one sample. For one "
            "score per sample, use binary_cross_entropy_with_logits."
        )
    return replace(call, scores=call.scores[None], target=call.target.reshape(1))


def _read_softmax_loss(call: LossCall) -> tuple[Tensor, dict[str, Any]]:
    """The target as labels, and the inferred options. The task is left open: two classes may be read as binary."""
    if call.scores.shape[1] == 1:
        raise NoPredictionsError(
            f"It called {call}, and a softmax over one class is always 1. For one score per sample, "
            "use binary_cross_entropy_with_logits."
        )
    inferred: dict[str, Any] = {"scores": "logits"}
    if call.scores.ndim > 2:
        inferred["class_dim"] = 1
    if call.target.ndim < call.scores.ndim:
        inferred["ignore_index"] = call.ignore_index
        return call.target, inferred
    return labels_of_one_hot(call.target), inferred
