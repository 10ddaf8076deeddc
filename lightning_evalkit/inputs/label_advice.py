"""Words the fix for labels that are out of range. It never advises to drop what may well be a class."""

import math
from collections.abc import Collection

from lightning_evalkit.inputs.tasks import Task

_MASK_ADVICE = 'a mask, as in update(..., mask=known) or EvalCallback(mask="known")'
# With more classes than this, one of them can easily be absent by chance.
_FEW_CLASSES = 10


def label_advice(argument: str, low: float, high: float, task: Task, seen_labels: Collection[int]) -> str:
    """The rule and the fix for bad values from `low` to `high` in "preds" or "target".

    `seen_labels` holds the first and the last valid label, each if any target had it.
    """
    rule, fixes = task.label_rule(argument, low, high)
    if math.isnan(low) and argument == "target":
        return f'{rule} If NaN marks an unknown target, set ignore_index=float("nan"), or give {_MASK_ADVICE}.'
    if math.isfinite(low) and math.isfinite(high) and not (low.is_integer() and high.is_integer()):
        if argument == "preds":
            return f"{rule} Pass one score per class, (N, {task.num_label_values}), or set task='binary'."
        return f"{rule} Soft targets cannot be scored: pass the hard labels, such as (target >= 0.5)."

    if low == high and math.isfinite(low):
        label = int(low)
        renumbering = _renumbering(argument, label, task.num_label_values, seen_labels)
        is_clearly_a_class = task.num_label_values <= _FEW_CLASSES and label in (-1, task.num_label_values)
        if renumbering is not None and is_clearly_a_class:
            return f"{rule} Fix: {renumbering}."
        if renumbering is not None:
            fixes.insert(0, renumbering)
        if argument == "target":
            fixes.append(f"if {label} is no class but marks an unknown target, set ignore_index={label}")
    return f"{rule} Fix: {'; or '.join(fixes) or 'map the labels to that range'}."


def _renumbering(argument: str, label: int, num_values: int, seen_labels: Collection[int]) -> str | None:
    """The fix if the one bad `label` can stand for a class that no target had."""
    last = num_values - 1
    if label == num_values and 0 not in seen_labels:
        return f"the labels seem to run from 1 to {label}, so subtract 1, as in ({argument} - 1)"
    if label == -1 and num_values == 2 and 0 not in seen_labels:
        return f"the labels seem to be -1 and +1, so pass ({argument} > 0)"
    if label == -1 and num_values > 2 and last not in seen_labels:
        return f"the labels seem to run from -1 to {last - 1}, so add 1, as in ({argument} + 1)"
    if label > 2 and num_values == 2 and 1 not in seen_labels:
        return f"if {label} is the positive class, pass ({argument} == {label})"
    return None
