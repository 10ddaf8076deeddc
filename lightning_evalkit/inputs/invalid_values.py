"""Counts invalid values without waiting for the device, and words the errors for them once the pass is over."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.label_advice import label_advice
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.messages import counted

# Scores outside 0 to 1. Under scores="auto" they are no error, but the proof that the scores are logits.
NOT_PROBABILITY = "not a probability"
ONLY_LABELS = "preds holds labels, not scores. Pass logits or probabilities instead of their argmax"
# Arithmetic in 16 bits, such as a mean of sigmoids, can end a few rounding steps above 1. These values stay the
# same when the scores are widened, so they also tell the type that they were computed in.
_ROUNDED_ONES = [
    1 + steps * torch.finfo(dtype).eps for dtype in (torch.bfloat16, torch.float16) for steps in range(1, 9)
]
# A score type, or a flag on a device that is True for logits and False for probabilities.
LikelyScoreType = str | torch.Tensor


class UnusableScoresError(ValueError):
    """These scores cannot be evaluated, but the set-up may be right: other batches or weights can give good ones."""


class ValueRange(NamedTuple):
    """How many values there were, and the lowest and highest of them."""

    num_values: Array
    low: Array
    high: Array

    def plus(self, other: ValueRange) -> ValueRange:
        size, low, high = (arrays.to_device_of(part, other.num_values) for part in self)
        library = arrays.library(other.num_values)
        return ValueRange(size + other.num_values, library.minimum(low, other.low), library.maximum(high, other.high))

    def to(self, device: torch.device) -> ValueRange:
        return ValueRange(*(arrays.to_device(part, device) for part in self))


@dataclass
class InvalidValueCounts:
    """By problem: the name of an argument of `update` for bad values there, "nan", "infinite" and NOT_PROBABILITY."""

    problems: dict[str, ValueRange] = field(default_factory=dict)
    # For the first and the last label, whether any target had it. That tells shifted labels from unknown ones.
    seen_labels: dict[int, Array] = field(default_factory=dict)

    def add(self, problem: str, invalid: Array, values: Array | None = None, valid: Array | None = None) -> None:
        """`invalid` is a mask. Give the `values` if the error shows them, and `valid` to leave out ignored rows."""
        if valid is not None:
            invalid = invalid & (valid if valid.ndim == invalid.ndim else valid[:, None])
        if arrays.is_numpy(invalid) and not invalid.any():
            return
        size = invalid.sum()
        if values is None:
            self._add_range(problem, ValueRange(size, size, size))
            return
        values = arrays.cast(values, "float32")
        where = arrays.library(invalid).where
        low = where(invalid, values, math.inf).min()
        high = where(invalid, values, -math.inf).max()
        self._add_range(problem, ValueRange(size, low, high))

    def note_labels(self, target: Array, valid: Array | None, task: Task) -> None:
        for label in (0, task.num_label_values - 1):
            seen = self.seen_labels.get(label, False)
            if arrays.is_numpy(seen) and seen:
                continue
            has_label = target == label if valid is None else (target == label) & valid
            found = has_label.any()
            self.seen_labels[label] = found if arrays.is_numpy(seen) else arrays.to_device_of(seen, found) | found

    def _add_range(self, problem: str, found: ValueRange) -> None:
        known = self.problems.get(problem)
        self.problems[problem] = found if known is None else known.plus(found)

    def copy(self) -> InvalidValueCounts:
        return InvalidValueCounts(dict(self.problems), dict(self.seen_labels))

    def to(self, device: torch.device) -> InvalidValueCounts:
        return InvalidValueCounts(
            {problem: found.to(device) for problem, found in self.problems.items()},
            {label: arrays.to_device(seen, device) for label, seen in self.seen_labels.items()},
        )

    @classmethod
    def sum_on_cpu(cls, parts: Iterable[InvalidValueCounts]) -> InvalidValueCounts:
        """Only the problems and labels that occurred. This waits for the device."""
        total = cls()
        for part in parts:
            on_cpu = part.to(arrays.CPU)
            for problem, found in on_cpu.problems.items():
                if found.num_values:
                    total._add_range(problem, found)
            total.seen_labels |= {label: seen for label, seen in on_cpu.seen_labels.items() if seen}
        return total

    def without_errors(self) -> InvalidValueCounts:
        """Only what tells the score type, and the labels seen."""
        problems = {name: found for name, found in self.problems.items() if name == NOT_PROBABILITY}
        return InvalidValueCounts(problems, dict(self.seen_labels))

    def possible_score_types(self, input_format: InputFormat) -> tuple[str, ...]:
        """What the predictions can still be, as far as is known without waiting. The first is the more likely."""
        if not input_format.has_scores:
            return ("labels",)
        if input_format.declared_score_type:
            return (input_format.declared_score_type,)
        found = self.problems.get(NOT_PROBABILITY)
        if found is not None and arrays.is_numpy(found.num_values) and _proves_logits(found):
            return ("logits",)
        return ("probabilities", "logits")

    def likely_score_type(self, input_format: InputFormat) -> LikelyScoreType:
        """By all values so far, without waiting for the device. Once it is logits, it stays so."""
        possible = self.possible_score_types(input_format)
        found = self.problems.get(NOT_PROBABILITY)
        if len(possible) == 1 or found is None or arrays.is_numpy(found.num_values):
            return possible[0]
        return arrays.with_fallback(
            lambda: _proves_logits(found), lambda: self.to(arrays.CPU).possible_score_types(input_format)[0]
        )

    def score_type(self, input_format: InputFormat) -> str:
        """ "labels", "probabilities" or "logits", once the pass is over. Call it on the result of `sum_on_cpu`."""
        possible = self.possible_score_types(input_format)
        return possible[-1] if self._has_scores_outside_0_to_1() else possible[0]

    def _has_scores_outside_0_to_1(self) -> bool:
        found = self.problems.get(NOT_PROBABILITY)
        return found is not None and not (float(found.low) in _ROUNDED_ONES and float(found.high) in _ROUNDED_ONES)

    def raise_errors(self, input_format: InputFormat) -> None:
        """Raise if there was any problem. Call it on the result of `sum_on_cpu`."""
        if input_format.integer_scores and NOT_PROBABILITY not in self.problems:
            raise UnusableScoresError(f"There is nothing to rank: {ONLY_LABELS}.")
        problems = dict(sorted(self.problems.items()))
        if input_format.declared_score_type != "probabilities" or not self._has_scores_outside_0_to_1():
            problems.pop(NOT_PROBABILITY, None)
        if not problems:
            return
        task = input_format.task
        text = "\n".join(_message(problem, found, task, self.seen_labels) for problem, found in problems.items())
        raise UnusableScoresError(text) if problems.keys() <= {"nan", "infinite"} else ValueError(text)


def read_score_type(likely: LikelyScoreType) -> str:
    """This waits for the device."""
    if isinstance(likely, str):
        return likely
    return "logits" if likely else "probabilities"


def _proves_logits(not_probabilities: ValueRange) -> Array:
    size, low, high = not_probabilities
    may_be_rounded_ones = (low > 1) & (high <= max(_ROUNDED_ONES))
    return (size > 0) & ~may_be_rounded_ones


def _message(problem: str, found: ValueRange, task: Task, seen_labels: Collection[int]) -> str:
    size = int(found.num_values)
    if problem == "nan":
        return f"preds has {counted(size, 'NaN score')}. The model may have diverged: check its inputs and loss."
    if problem == "infinite":
        return (
            f"preds has {counted(size, 'row')} with a logit of +inf or with all logits -inf, where softmax is "
            "undefined. Check for overflow, and leave at least one class unmasked."
        )
    low = float(found.low)
    high = float(found.high)
    values = f"{counted(size, 'bad value')} ({_describe_range(low, high)})"
    if problem == NOT_PROBABILITY:
        return (
            f"scores='probabilities', but preds has {values} outside 0 to 1. If they are logits, set scores='logits'."
        )
    if problem == "mask":
        return (
            f"mask has {values}. It must be true or 1 where something counts, and false or 0 elsewhere. To count "
            "some rows more than others, pass weights."
        )
    if problem == "weights":
        return f"weights has {values}. Weights must be finite and not negative."
    return f"{problem} has {values}. {label_advice(problem, low, high, task, seen_labels)}"


def _describe_range(low: float, high: float) -> str:
    if math.isnan(low):
        return "NaN among them"
    return f"{low:g}" if low == high else f"from {low:g} to {high:g}"
