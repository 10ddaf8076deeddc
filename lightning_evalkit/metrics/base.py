"""What all metric modules share."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from lightning_evalkit import arrays
from lightning_evalkit.batch.checks import ONLY_LABELS
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.formulas.averaging import POSITIVE
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.merging import Merged, merge
from lightning_evalkit.messages import warn
from lightning_evalkit.metrics.outcome import Outcome, doubts, folding_note
from lightning_evalkit.metrics.plan import NO_SAMPLES, Plan, check_something_counts
from lightning_evalkit.options import DEFAULT, Options
from lightning_evalkit.states.accumulator import Accumulator
from lightning_evalkit.states.bank import Spec


class Metric(nn.Module):
    """Accumulates with `update` or a call, and gives the value of all batches on all ranks with `compute`.

    The states are no buffers: DDP does not broadcast them, `half()` does not round them, and checkpoints omit them.
    """

    name = ""
    higher_is_better = True
    # The attributes that hold a subclass's own constructor arguments.
    _arguments: ClassVar[tuple[str, ...]] = ()
    # Whether an `average` given to a whole evaluation applies.
    _inherits_average: ClassVar[bool] = True
    _ranks: ClassVar[bool] = False

    def __init__(
        self,
        task: str | None = None,
        *,
        num_classes: int | None = None,
        num_labels: int | None = None,
        threshold: float | Sequence[float] | None = None,
        average: str | None = DEFAULT,
        ignore_index: int | None = None,
        zero_division: float | str = "warn",
        scores: str = "auto",
        class_names: Sequence[str] | None = None,
        class_dim: int | None = None,
        max_score_bytes: int = Options.max_score_bytes,
    ) -> None:
        super().__init__()
        self.options = Options.from_arguments(locals())
        self.name = self.name or type(self).__name__.lower()
        self._analyses = Options.create(max_score_bytes=max_score_bytes)
        self._tuned: Thresholds | None = None
        self._accumulator: Accumulator | None = None

    def update(self, preds: Any, target: Any, weights: Any = None) -> None:
        """Add a batch. It does not wait for the device, so bad values are reported by `compute`."""
        try:
            self._own().update(preds, target, weights)
        except ValueError as error:
            self._own().raise_or_defer(error, Ranks().size)

    def compute(self) -> Tensor:
        """The value of all batches since the last reset. Under a process group every rank must call it."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.compute)()
        accumulator = self._own()
        with np.errstate(all="ignore"):
            dataset = merge(accumulator, Ranks(device=accumulator.device))
            if dataset is None:
                raise ValueError(NO_SAMPLES)
            check_something_counts(dataset.whole)
            outcomes = {self.name: self._own_outcome(dataset.whole)}
        for text in (dataset.notes | doubts(outcomes, dataset.whole.layout)).values():
            warn(text)
        if dataset.folded:
            warn(folding_note(outcomes, self._analyses.max_score_bytes))
        return _as_tensor(outcomes[self.name], accumulator.device)

    def forward(self, preds: Any, target: Any, weights: Any = None) -> Tensor:
        """Add a batch and return its value on this rank. Unlike `update`, this waits for the device."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(preds, target, weights)
        own = self._own()
        own.flush()
        batch = Accumulator(own.needs)
        batch.class_axis, batch.evidence = own.class_axis, own.evidence.of_kind_only()
        try:
            batch.update(preds, target, weights)
            with np.errstate(all="ignore"):
                dataset = merge(batch, Ranks.alone())
                outcome = Outcome(np.array(math.nan)) if dataset is None else self._own_outcome(dataset.whole)
        except ValueError as error:
            own.raise_or_defer(error, Ranks().size)
            warn(f"{error} This batch's value is NaN, and compute() will raise on all ranks.")
            return _as_tensor(Outcome(np.array(math.nan)), batch.device)
        self.update(preds, target, weights)
        return _as_tensor(outcome, batch.device)

    def reset(self) -> None:
        self._own().reset()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.constructor_arguments().items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Metric:
        accumulator = self._own()
        accumulator.flush()
        accumulator.move(fn(torch.empty(0, dtype=torch.int64, device=accumulator.device or "cpu")).device)
        return super()._apply(fn, recurse)

    def _own(self) -> Accumulator:
        # Made on first use, when a subclass has set its arguments.
        if self._accumulator is None:
            twin = self._configured(Options(), None)
            self._accumulator = Accumulator(Plan({self.name: twin}, self.options, self._analyses, for_report=False))
        return self._accumulator

    def _own_outcome(self, merged: Merged) -> Outcome:
        (twin,) = cast(Plan, self._own().needs).metrics.values()
        return twin._outcome(merged)

    def _configured(self, shared: Options, tuned: Thresholds | None) -> Metric:
        """A twin without state, which takes from an evaluation what was left out here."""
        twin, inherited = copy.copy(self), shared.given()
        if not self._inherits_average:
            inherited.pop("average", None)
        twin.options = replace(Options(), **{**inherited, **self.options.given()})
        twin._tuned = (tuned or self._tuned) if self.options.threshold is None or self._tuned else None
        twin._accumulator = None
        return twin

    def constructor_arguments(self) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in self._arguments}, **self.options.given()}

    def _cuts(self, layout: Layout) -> Thresholds | None:
        if layout.task == "multiclass" or not layout.columns:
            return None
        return self._tuned or Thresholds.at(0.5 if self.options.threshold is None else self.options.threshold)

    def _averaging(self, layout: Layout) -> str | None:
        if self.options.average != DEFAULT:
            return self.options.average
        return POSITIVE if layout.task == "binary" else "macro"

    def _outcome(self, merged: Merged) -> Outcome:
        return self._evaluate(merged.layout, *(merged.states[spec] for spec in self._needs(merged.layout)))

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        """The states that `_evaluate` takes. Raises where the metric has no meaning for the task."""
        raise NotImplementedError

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        raise NotImplementedError

    def _obstacle(self, layout: Layout) -> str | None:
        """Why this data cannot give the metric, though it can give others."""
        if not layout.columns and any(spec.needs_scores for spec in self._needs(layout)):
            return ONLY_LABELS
        return None

    def _is_moot(self, merged: Merged) -> bool:
        """Whether even a perfect model would get 0/0 on these samples, as for recall without positives."""
        return False

    def _closed_form(self, layout: Layout, nested: bool) -> str | None:
        """ "wilson" or "delong" where that gives the interval of unweighted samples."""
        return None

    @property
    def _curve_points(self) -> int:
        """How many thresholds of each class a bootstrap of a ranking metric keeps."""
        return 2048

    def _trials(self, layout: Layout, *states: Any) -> float:
        """The denominator of a proportion, for Wilson's interval."""
        raise NotImplementedError


def _as_tensor(outcome: Outcome, device: torch.device | None) -> Tensor:
    value = torch.from_numpy(np.array(outcome.per_class if outcome.value is None else outcome.value))
    device = device or arrays.CPU
    return (value if arrays.has_float64(device) or not value.is_floating_point() else value.float()).to(device)
