"""Checks values where they are. Faults are counted on the device, and raised after the sync on every rank."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.batch.reader import Rows
from lightning_evalkit.messages import counted

# Published probabilities overshoot 1 by 1e-5.
SLACK = 1e-4
# Under scores="auto" this is no fault, but the proof that the scores are logits.
_OUTSIDE = "outside"
ONLY_LABELS = "preds holds labels, not scores. Pass logits or probabilities instead of their argmax"


class Fault(NamedTuple):
    times: Array
    low: Array
    high: Array

    def plus(self, other: Fault) -> Fault:
        mine = Fault(*(arrays.beside(part, other.times) for part in self))
        library = arrays.library(other.times)
        low, high = library.minimum(mine.low, other.low), library.maximum(mine.high, other.high)
        return Fault(mine.times + other.times, low, high)


@dataclass
class Evidence:
    """What the values seen so far say: which were bad, and whether the scores are logits."""

    faults: dict[str, Fault] = field(default_factory=dict)

    def add(self, name: str, bad: Array, values: Array, valid: Array | None) -> None:
        if valid is not None:
            bad = bad & (valid if valid.ndim == bad.ndim else valid[:, None])
        if arrays.on_host(bad) and not bad.any():
            return
        where, values = arrays.library(bad).where, arrays.cast(values, "float32")
        self._add(name, Fault(bad.sum(), where(bad, values, math.inf).min(), where(bad, values, -math.inf).max()))

    def _add(self, name: str, fault: Fault) -> None:
        self.faults[name] = self.faults[name].plus(fault) if name in self.faults else fault

    def to(self, device: torch.device) -> Evidence:
        return Evidence({name: Fault(*(arrays.to_device(p, device) for p in f)) for name, f in self.faults.items()})

    @classmethod
    def merged(cls, parts: Iterable[Evidence]) -> Evidence:
        whole = cls()
        for part in parts:
            for name, fault in part.to(arrays.CPU).faults.items():
                if fault.times:
                    whole._add(name, fault)
        return whole

    def of_kind_only(self) -> Evidence:
        return Evidence({name: fault for name, fault in self.faults.items() if name == _OUTSIDE})

    def kinds(self, layout: Layout) -> tuple[str, ...]:
        """The readings that are still possible, without asking the device. The first is the likelier."""
        if not layout.columns or layout.scores:
            return (layout.scores or "labels",) if layout.columns else ("labels",)
        outside = self.faults.get(_OUTSIDE)
        if outside is not None and arrays.on_host(outside.times) and outside.times:
            return ("logits",)
        return ("probabilities", "logits")

    def complaints(self, layout: Layout) -> list[str]:
        """Of merged evidence."""
        names = [name for name in sorted(self.faults) if name != _OUTSIDE or layout.scores == "probabilities"]
        if layout.whole_scores and _OUTSIDE not in self.faults:
            return [f"There is nothing to rank: {ONLY_LABELS}."]
        return [_complaint(name, self.faults[name], layout) for name in names]


def check(rows: Rows, evidence: Evidence) -> Batch:
    """Bad labels become 0, so that the states can take the batch; `evidence` makes sure that none is reported."""
    layout, span = rows.form.layout, rows.form.rows_per_sample
    multiclass = layout.task == "multiclass"
    target = _comparable(rows.target if multiclass else rows.target.reshape(len(rows.target), -1))
    valid = None if layout.ignore_index is None else target != layout.ignore_index
    if valid is not None and arrays.on_host(valid) and valid.all():
        valid = None
    target = _labels("target", target, valid, layout, evidence)
    scores = predicted = None
    if not layout.columns:
        predicted = _labels("preds", _comparable(rows.preds.reshape(target.shape)), valid, layout, evidence)
    else:
        scores = rows.preds if arrays.is_float(rows.preds) else _exact_floats(rows.preds)
        predicted = _check_scores(scores, valid, layout, evidence)
    weights = rows.weights
    if weights is not None:
        evidence.add("weights", ~((weights >= 0) & (weights < math.inf)), weights, None)
    sample_rows = None if span == 1 else np.full(len(target) // span, span)
    return Batch(target, scores, predicted, valid, weights, sample_rows, rows.ids, rows.groups or {})


def _exact_floats(whole: Array) -> Array:
    return arrays.cast(whole, "float64" if arrays.has_float64(arrays.device_of(whole)) else "float32")


def _comparable(labels: Array) -> Array:
    # torch would wrap ignore_index=-1 around to 255 beside uint8.
    return labels if arrays.on_host(labels) or arrays.is_float(labels) else labels.long()


def _labels(name: str, labels: Array, valid: Array | None, layout: Layout, evidence: Evidence) -> Array:
    multiclass = layout.task == "multiclass"
    count = layout.num_classes if multiclass else 2
    where = arrays.library(labels).where
    if valid is not None:
        labels = where(valid, labels, labels.dtype.type(0) if arrays.on_host(labels) else 0)
    if not (arrays.on_host(labels) and _all_are_labels(labels, count)):
        good = (labels >= 0) & (labels < count)
        if arrays.is_float(labels):
            good = good & (labels == arrays.library(labels).floor(labels))
        evidence.add(name, ~good, labels, None)
        labels = where(good, labels, 0)
    return arrays.cast(labels, "int64") if multiclass else labels != 0


def _all_are_labels(labels: np.ndarray, count: int) -> bool:
    """The host can skip the counting of faults, after one quick pass."""
    if labels.dtype.kind == "f":
        return count == 2 and np.count_nonzero(labels == 1) + np.count_nonzero(labels == 0) == labels.size
    # Seen as unsigned, a negative label is a huge one.
    highest = int(labels.view(f"u{labels.itemsize}").max())
    return highest < min(count, 2 ** (8 * labels.itemsize - (labels.dtype.kind == "i")))


def _check_scores(scores: Array, valid: Array | None, layout: Layout, evidence: Evidence) -> Array | None:
    """Returns the predicted classes of a multiclass task."""
    library, host = arrays.library(scores), arrays.on_host(scores)
    predicted = None
    if layout.task == "multiclass":
        predicted = arrays.argmax(scores)
        # argmax stops at a NaN, so the winners tell whether any row has one.
        top = arrays.pick(scores, predicted)
        if not (host and np.isfinite(top).all()):
            evidence.add("nan", library.isnan(scores), scores, valid)
            evidence.add("infinite", library.isinf(top), top, valid)
    elif not host or not np.isfinite(scores.min()) or (layout.columns > layout.width and np.isinf(scores.max())):
        evidence.add("nan", library.isnan(scores), scores, valid)
        if layout.columns > layout.width:
            evidence.add(
                "infinite", library.isinf(scores[:, :1]) & (scores[:, :1] == scores[:, 1:]), scores[:, :1], valid
            )
    # One row that is no probability is proof enough, and looking at millions of them takes time.
    for part in (1, None) if host and not layout.scores else (None,):
        some = scores[:part]
        if "probabilities" in evidence.kinds(layout) and not (
            host and some.min() >= -SLACK and some.max() <= 1 + SLACK
        ):
            evidence.add(_OUTSIDE, (some < -SLACK) | (some > 1 + SLACK), some, None if valid is None else valid[:part])
    return predicted


def _complaint(name: str, fault: Fault, layout: Layout) -> str:
    times, low, high = int(fault.times), float(fault.low), float(fault.high)
    seen = "NaN among them" if math.isnan(low) else f"{low:g}" if low == high else f"from {low:g} to {high:g}"
    values = f"{counted(times, 'bad value')} ({seen})"
    if name == "nan":
        return f"preds has {counted(times, 'NaN score')}. The model may have diverged: check its inputs and loss."
    if name == "infinite":
        return (
            f"preds has {counted(times, 'row')} with a logit of +inf or with all logits -inf, where softmax is "
            "undefined. Check for overflow, and leave at least one class unmasked."
        )
    if name == _OUTSIDE:
        return (
            f"scores='probabilities', but preds has {values} outside 0 to 1. If they are logits, set scores='logits'."
        )
    if name == "weights":
        return f"weights has {values}. Weights must be finite and not negative."
    return f"{name} has {values}. {_label_advice(name, low, high, layout)}"


def _label_advice(name: str, low: float, high: float, layout: Layout) -> str:
    multiclass = layout.task == "multiclass"
    count = layout.num_classes if multiclass else 2
    rule = (
        f"With {count} classes the labels are 0 to {count - 1}." if multiclass else f"A {layout.task} label is 0 or 1."
    )
    if not (low.is_integer() and high.is_integer()):
        if name == "preds":
            return f"{rule} Pass one score per class, (N, {count}), or set task='binary'."
        return f"{rule} Soft targets have no right answer: pass the hard labels, such as (target >= 0.5)."
    fixes = []
    if high >= count:
        fixes.append(
            "correct num_classes, counting from 0"
            if multiclass
            else "for more classes set task='multiclass' and num_classes"
        )
    if not multiclass and name == "preds":
        fixes.append("for whole-number scores set scores='logits'")
    if not multiclass and low == -1:
        fixes.append(f"for labels -1 and +1 pass ({name} > 0)")
    if name == "target" and low == high:
        fixes.append(f"to leave these out set ignore_index={low:.0f}")
    return f"{rule} Fix: {'; or '.join(fixes) or 'map the labels to that range'}."
