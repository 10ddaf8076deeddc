"""The `Report` that users hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_evalkit.messages import listed
from lightning_evalkit.report import storage, text
from lightning_evalkit.report.curves import Curve, Reliability
from lightning_evalkit.report.parts import Confusion, Mistake, Predictions, Result

if TYPE_CHECKING:
    import pandas


@dataclass(eq=False, repr=False)
class Report(Mapping[str, Any]):
    """Maps metric names to floats (to per-class arrays with `average=None`), and holds the details."""

    task: str
    # How the predictions were read: "logits", "probabilities" or "labels".
    scores: str
    num_samples: int
    # Tokens and pixels count one by one here, and rows whose target is `ignore_index` do not count.
    num_rows: int
    # A binary task has two: the negative class, then the positive one.
    class_names: list[str]
    support: np.ndarray
    results: dict[str, Result]
    curves: dict[str, Curve] = field(default_factory=dict)
    # Binary and multiclass tasks.
    confusion: Confusion | None = None
    # Multilabel tasks: `[labels, 2, 2]`, each `[[tn, fp], [fn, tp]]`.
    label_confusion: np.ndarray | None = None
    # The bins behind `calibration_error`, where it was asked for.
    reliability: Reliability | None = None
    ignore_index: int | None = None
    # Whether what arrived as samples were really their tokens or pixels, which no test may treat as independent.
    flattened: bool = False
    threshold: float | list[float] | None = None
    tuned_threshold: float | list[float] | None = None
    confidence: float | None = None
    # Group name -> value as text -> that slice's report, without curves.
    slices: dict[str, dict[str, Report]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    # Cause -> the text of the warning about it.
    notes: dict[str, str] = field(default_factory=dict)
    predictions: Predictions | None = None
    # For each of `findings`, its code from `codes.py`.
    finding_codes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        by_class = [self.support, *(result.per_class for result in self.results.values())]
        if any(values is not None and values.shape != (len(self.class_names),) for values in by_class):
            raise ValueError("its per-class values do not match its class names")

    def __getitem__(self, name: str) -> Any:
        if name == "confusion_matrix" and (matrix := self.confusion_matrix) is not None:
            return matrix
        result = self._result(name)
        return result.per_class if result.value is None else result.value

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        return text.report_text(self)

    def _result(self, name: str) -> Result:
        if name not in self.results:
            raise KeyError(f"The report has no metric {name!r}. It has {listed(self.results, 30)}.")
        return self.results[name]

    def per_class(self, name: str) -> dict[str, float]:
        """Class name -> value; NaN where the class has none."""
        values = self._result(name).per_class
        if values is None:
            raise ValueError(f"{name!r} is one number for all classes and has no per-class values.")
        return dict(zip(self.class_names, values.tolist(), strict=True))

    @property
    def confusion_matrix(self) -> np.ndarray | None:
        """True classes in rows; `[labels, 2, 2]` for multilabel; None where there are too many classes."""
        if self.confusion is None:
            return self.label_confusion
        matrix = np.zeros((len(self.class_names),) * 2, self.confusion.count.dtype)
        matrix[self.confusion.true, self.confusion.predicted] = self.confusion.count
        return matrix

    def interval(self, name: str) -> tuple[float, float]:
        """The confidence interval, `(low, high)`."""
        result = self._result(name)
        if result.interval is None:
            reason = result.interval_method or "none was asked for. Pass intervals=0.95"
            raise ValueError(f"{name!r} has no interval: {reason}.")
        return result.interval

    def _slices_of(self, group: str) -> dict[str, Report]:
        if group not in self.slices:
            known = listed(self.slices) or "none: pass groups={'site': ...} with each batch"
            raise KeyError(f"The report has no group {group!r}. It has {known}.")
        return self.slices[group]

    def slice(self, group: str, value: str | int) -> Report:
        """The same metrics on the samples whose `group` is `value`."""
        parts, key = self._slices_of(group), str(value.item() if hasattr(value, "item") else value)
        if key not in parts:
            raise KeyError(f"No counted sample has {group} = {value!r}. Seen: {listed(parts, 20)}.")
        return parts[key]

    def worst_slice(self, group: str, name: str) -> tuple[str, float] | None:
        """The value of `group` where the metric is worst, and the metric there; None if nowhere defined."""
        values = {
            value: result.value
            for value, part in self._slices_of(group).items()
            if (result := part.results.get(name)) and result.value is not None and result.informative
        }
        worst = min if self._result(name).higher_is_better else max
        return worst(values.items(), key=lambda item: item[1], default=None)

    def to_pandas(self) -> pandas.DataFrame:
        """One row per value. `class`, `group` and `slice` are empty for the whole dataset's."""
        import pandas

        parts = [(None, None, self)] + [
            (group, value, part) for group, values in self.slices.items() for value, part in values.items()
        ]
        rows: list[tuple[Any, ...]] = []
        for group, value, part in parts:
            for name, result in part.results.items():
                if result.value is not None:
                    low, high = result.interval or (math.nan, math.nan)
                    rows.append((name, None, group, value, result.value, low, high, part.num_samples))
                if result.per_class is not None:
                    rows += [
                        (name, label, group, value, number, math.nan, math.nan, size)
                        for label, number, size in zip(part.class_names, result.per_class, part.support, strict=True)
                    ]
        return pandas.DataFrame(rows, columns=["metric", "class", "group", "slice", "value", "low", "high", "support"])

    def save(self, path: str | PathLike[str]) -> None:
        """Write versioned JSON, atomically, to a local path or any fsspec URL."""
        storage.save(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Report:
        return storage.load(cls, path)

    def save_html(self, path: str | PathLike[str]) -> None:
        """Write the view of TensorBoard's Evaluation tab as one self-contained file."""
        from lightning_evalkit.dashboard.standalone import page

        storage.write_atomically(path, page(self).encode())
