"""The options that metric modules, `Evaluator` and `EvalCallback` share, checked once."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from lightning_evalkit.messages import listed

DEFAULT = "default"  # `average` left out; None is taken, as it asks for per-class values


T = TypeVar("T", bound="_Checked")


@dataclass(frozen=True)
class _Checked:
    @classmethod
    def of(cls: type[T], **given: Any) -> T:
        raise NotImplementedError

    @classmethod
    def among(cls: type[T], arguments: Mapping[str, Any]) -> T:
        """From the `locals()` of a constructor that spells the options out for help() and LightningCLI."""
        return cls.of(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})


@dataclass(frozen=True)
class Options(_Checked):
    """What the predictions mean and how to score them. None is an option left out."""

    task: str | None = None
    num_classes: int | None = None
    num_labels: int | None = None
    threshold: float | tuple[float, ...] | None = None
    average: str | None = DEFAULT
    ignore_index: int | None = None
    zero_division: float | None = None
    scores: str | None = None
    class_names: tuple[str, ...] | None = None
    class_dim: int | None = None

    @classmethod
    def of(cls, **given: Any) -> Options:
        raw = cls(**given)
        _choice("task", raw.task, (None, "binary", "multiclass", "multilabel"))
        _choice("average", raw.average, (DEFAULT, "micro", "macro", "weighted", None))
        _choice("scores", raw.scores, (None, "auto", "logits", "probabilities"))
        _choice("class_dim", raw.class_dim, (None, 1, -1))
        options = replace(
            raw,
            num_classes=whole_number("num_classes", raw.num_classes, least=1),
            num_labels=whole_number("num_labels", raw.num_labels, least=1),
            threshold=_threshold(raw.threshold),
            ignore_index=whole_number("ignore_index", raw.ignore_index),
            zero_division=_zero_division(raw.zero_division),
            scores=None if raw.scores == "auto" else raw.scores,
            class_names=_class_names(raw.class_names),
        )
        options._check_together()
        return options

    def given(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def _check_together(self) -> None:
        if self.num_labels and self.task in ("binary", "multiclass"):
            raise ValueError(f"num_labels is for task='multilabel', but task={self.task!r}. Use num_classes.")
        if self.num_labels and self.num_classes not in (None, self.num_labels):
            raise ValueError(f"num_classes={self.num_classes} contradicts num_labels={self.num_labels}. Set one.")
        if self.task == "binary" and (self.num_classes or 2) > 2:
            raise ValueError(f"task='binary' has 2 classes, but num_classes={self.num_classes}. Use task='multiclass'.")
        if self.task == "multiclass" and self.num_classes == 1:
            raise ValueError("task='multiclass' needs 2 classes or more, but num_classes=1. Use task='binary'.")
        if self.task == "binary":
            self.check_count("binary", 2)
        elif self.num_labels:
            self.check_count("multilabel", self.num_labels)
        elif self.task or (self.num_classes or 0) > 2:
            self.check_count(self.task or "multiclass", self.num_classes)

    def check_count(self, task: str, count: int | None) -> None:
        """Check the options against a task and its number of classes or labels, once these are known."""
        names = self.class_names
        if names and count and len(names) != count and not (task == "binary" and len(names) == 1):
            raise ValueError(f"class_names has {len(names)} names for {count} classes. Give one name for each.")
        if task == "multiclass" and self.threshold not in (None, 0.5):
            raise ValueError(
                f"threshold={self.threshold} has no meaning for a multiclass task, which predicts the highest "
                "score. Leave it out, or set task='binary' or task='multilabel'."
            )
        columns = 1 if task == "binary" else count
        if isinstance(self.threshold, tuple) and columns and len(self.threshold) != columns:
            raise ValueError(
                f"threshold has {len(self.threshold)} values, but this {task} task needs {columns}. "
                "Give one number, or one per label."
            )


@dataclass(frozen=True)
class Analyses(_Checked):
    """What an evaluation does beyond its metrics, and the memory that it may use."""

    intervals: float | None = None
    tune_threshold: str | None = None
    save_predictions: bool = False
    max_score_bytes: int = 2**30
    seed: int = 0

    @classmethod
    def of(cls, **given: Any) -> Analyses:
        raw = cls(**given)
        level = {True: 0.95, False: None}[raw.intervals] if isinstance(raw.intervals, bool) else raw.intervals
        if level is not None and not (isinstance(level, numbers.Real) and 0 < level < 1):
            raise ValueError(f"intervals={level!r} is no confidence level. Give one between 0 and 1, such as 0.95.")
        if not isinstance(raw.tune_threshold, str | None):
            raise ValueError(f"tune_threshold={raw.tune_threshold!r} must be text, such as 'f1' or 'precision>=0.9'.")
        _choice("save_predictions", raw.save_predictions, (True, False))
        return cls(
            None if level is None else float(level),
            raw.tune_threshold,
            bool(raw.save_predictions),
            whole_number("max_score_bytes", raw.max_score_bytes, least=0) or 0,
            whole_number("seed", raw.seed, least=0) or 0,
        )


def whole_number(name: str, value: Any, least: int | None = None) -> int | None:
    if value is None:
        return None
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    if not whole or (least is not None and value < least):
        raise ValueError(f"{name}={value!r} must be a whole number{'' if least is None else f' of at least {least}'}.")
    return int(value)


def share(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name}={value!r} must be a number from 0 to 1.")
    return float(value)


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(value is choice or (isinstance(value, str | int) and value == choice) for choice in choices):
        raise ValueError(f"{name}={value!r} is not known. Use one of {listed(c for c in choices if c != DEFAULT)}.")


def _threshold(value: Any) -> float | tuple[float, ...] | None:
    if value is None:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    values = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(item, numbers.Real) and 0 <= float(item) <= 1 for item in values):
        raise ValueError(f"threshold={value!r} must be a probability from 0 to 1, or one per label, also for logits.")
    return tuple(map(float, values)) if values is value else float(value)


def _zero_division(value: Any) -> float | None:
    if value is None or value == "warn":
        return None
    if value == "nan" or (isinstance(value, numbers.Real) and math.isnan(value)):
        return math.nan
    if isinstance(value, numbers.Real) and value in (0, 1):
        return float(value)
    raise ValueError(f"zero_division={value!r} is not known. Use 0, 1, float('nan') or 'warn'.")


def _class_names(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes | dict | set) or not np.iterable(value) or not len(names := list(value)):
        raise ValueError(f"class_names={value!r} must be a list of names, in the order of the classes.")
    names = [str(name.item() if hasattr(name, "item") else name) for name in names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"class_names repeats {listed(repeated)}. Give each class its own name.")
    return tuple(names)
