"""The options that metric modules, `Evaluator` and `EvalCallback` share. Each is checked here, once."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from lightning_evalkit.messages import listed

# Stands for `average` left out. None cannot, because it asks for per-class values.
DEFAULT = "default"
# The `average` that scores each sample by itself.
SAMPLES = "samples"
MAX_SCORE_BYTES = 2**30
# Stands for `ignore_index=float("nan")`. NaN itself is not equal to NaN, so options could not be compared.
IGNORE_NAN = "nan"

# These say what the predictions are, so all metrics that are evaluated together must agree on them.
DATA_OPTIONS = ("task", "num_classes", "num_labels", "scores", "class_names", "class_dim", "ignore_index")
# These can differ from metric to metric.
SCORING_OPTIONS = ("threshold", "average", "zero_division", "labels")
# These say what an evaluation does beyond its metrics, and how much memory it may use.
RUN_OPTIONS = (
    "intervals",
    "tune_threshold",
    "calibrate",
    "temperature",
    "aggregate",
    "save_predictions",
    "max_score_bytes",
    "seed",
)


@dataclass(frozen=True)
class Options:
    """Checked options, made by `Options.create`. `Evaluator` explains each. None means "left out"."""

    task: str | None = None
    num_classes: int | None = None
    num_labels: int | None = None
    threshold: float | tuple[float, ...] | None = None
    average: str | None = DEFAULT
    ignore_index: int | str | None = None
    zero_division: float | None = None
    scores: str | None = None
    class_names: tuple[str, ...] | None = None
    class_dim: int | None = None
    intervals: float | None = None
    tune_threshold: str | None = None
    save_predictions: bool = False
    max_score_bytes: int = MAX_SCORE_BYTES
    seed: int = 0
    labels: tuple[int | str, ...] | None = None
    calibrate: str | None = None
    temperature: float | None = None
    aggregate: str | None = None

    @classmethod
    def create(cls, **values: Any) -> Options:
        """Check what the user passed, and bring each value to its one form."""
        return cls().updated(**values)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Options:
        """Pick the options out of the `locals()` of a constructor that lists them for help() and LightningCLI."""
        return cls.create(**{name: value for name, value in arguments.items() if name in _CHECKS})

    def updated(self, **values: Any) -> Options:
        """A copy with these values, which are checked."""
        checked = {name: _CHECKS[name](name, to_plain(value)) for name, value in values.items()}
        options = replace(self, **checked)
        options._check_combination()
        return options

    def given(self) -> dict[str, Any]:
        """The data and scoring options that were not left out."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name not in RUN_OPTIONS and getattr(self, field.name) != field.default
        }

    def _check_combination(self) -> None:
        if self.num_labels and self.task in ("binary", "multiclass"):
            raise ValueError(f"num_labels is for task='multilabel', but task={self.task!r}. Use num_classes.")
        if self.num_labels and self.num_classes not in (None, self.num_labels):
            raise ValueError(
                f"num_classes={self.num_classes} and num_labels={self.num_labels} disagree. Set only one of them."
            )
        if self.task == "binary" and (self.num_classes or 2) > 2:
            raise ValueError(f"task='binary' has 2 classes, but num_classes={self.num_classes}. Use task='multiclass'.")
        if self.task == "multiclass" and self.num_classes == 1:
            raise ValueError("task='multiclass' needs 2 classes or more, but num_classes=1. Use task='binary'.")
        if self.task == "binary":
            self.check_against("binary", 2)
        elif self.num_labels:
            self.check_against("multilabel", self.num_labels)
        elif self.task or (self.num_classes or 0) > 2:
            self.check_against(self.task or "multiclass", self.num_classes)

    def check_against(self, task: str, num_classes: int | None) -> None:
        """Check `class_names`, `average` and `threshold` against a task and, if it is known, its number of classes."""
        if self.class_names and num_classes and len(self.class_names) != num_classes:
            names_positive_class = task == "binary" and len(self.class_names) == 1
            if not names_positive_class:
                raise ValueError(
                    f"class_names has {len(self.class_names)} names for {num_classes} classes. Give one name for each."
                )
        if self.average == "binary" and (task == "multilabel" or (num_classes or 2) > 2):
            raise ValueError(
                f"average='binary' is the value of the positive one of two classes, but this is a {task} task. Use "
                "average='macro', or average=None for the value of each class."
            )
        if task == "multiclass" and self.threshold not in (None, 0.5):
            raise ValueError(
                f"threshold={self.threshold} has no meaning for a multiclass task, which predicts the class with "
                "the highest score. Leave it out, or set task='binary' or task='multilabel'."
            )
        num_thresholds = 1 if task == "binary" else num_classes
        if isinstance(self.threshold, tuple) and num_thresholds and len(self.threshold) != num_thresholds:
            raise ValueError(
                f"threshold has {len(self.threshold)} values, but this {task} task needs {num_thresholds}. "
                "Give one number, or one per label."
            )


class Analyses:
    """Only pickles of the first release name this class. It held the options in RUN_OPTIONS."""


def to_plain(value: Any) -> Any:
    """`value` with Python's own lists and dicts in place of those of a configuration library, such as Hydra's."""
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple | range):
        return [to_plain(item) for item in value]
    return value


def whole_number(name: str, value: Any, minimum: int | None = None) -> int | None:
    """`value` as an int, or None. `name` is the option's, for the error."""
    if value is None:
        return None
    is_whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    if not is_whole or (minimum is not None and value < minimum):
        limit = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name}={value!r} must be a whole number{limit}.")
    return int(value)


def fraction(name: str, value: Any) -> float:
    """`value` as a float from 0 to 1. `name` is the option's, for the error."""
    if not _is_fraction(value):
        raise ValueError(f"{name}={value!r} must be a number from 0 to 1.")
    return float(value)


def _is_fraction(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) <= 1


def _one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    # An array cannot be compared with `in`.
    comparable = value is None or isinstance(value, str | int)
    if not comparable or value not in choices:
        shown = listed(choice for choice in choices if choice != DEFAULT)
        raise ValueError(f"{name}={value!r} is not supported. Use one of {shown}.")
    return value


def _scores(name: str, value: Any) -> str | None:
    _one_of(name, value, (None, "auto", "logits", "probabilities"))
    return None if value == "auto" else value


def _threshold(name: str, value: Any) -> float | tuple[float, ...] | None:
    if value is None:
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if _is_fraction(value):
        return float(value)
    if isinstance(value, list | tuple) and value and all(map(_is_fraction, value)):
        return tuple(map(float, value))
    raise ValueError(
        f"{name}={value!r} must be a probability from 0 to 1, or a list with one per label. "
        "It is a probability also when the scores are logits."
    )


def _average(name: str, value: Any) -> str | None:
    _one_of(name, value, (DEFAULT, "micro", "macro", "weighted", "binary", SAMPLES, "none", None))
    return None if value == "none" else value


def _is_nan(value: Any) -> bool:
    return value == "nan" if isinstance(value, str) else isinstance(value, numbers.Real) and math.isnan(value)


def _ignore_index(name: str, value: Any) -> int | str | None:
    if _is_nan(value):
        return IGNORE_NAN
    try:
        return whole_number(name, value)
    except ValueError:
        raise ValueError(f"{name}={value!r} must be a whole number, or float('nan').") from None


def _zero_division(name: str, value: Any) -> float | None:
    if value is None or value == "warn":
        return None
    if _is_nan(value):
        return math.nan
    if isinstance(value, numbers.Real) and value in (0, 1):
        return float(value)
    raise ValueError(f"{name}={value!r} is not supported. Use 0, 1, float('nan') or 'warn'.")


def _class_names(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, dict):
        value = _names_by_index(name, value)
    is_sequence = np.iterable(value) and not isinstance(value, str | bytes | set | frozenset)
    items = list(value) if is_sequence else []
    if not items:
        raise ValueError(f"{name}={value!r} must be a list of names, in the order of the classes.")
    names = [str(item.item() if hasattr(item, "item") else item) for item in items]
    repeated = [text for text, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{name} repeats {listed(repeated)}. Give each class its own name.")
    return tuple(names)


def _names_by_index(name: str, mapping: dict[Any, Any]) -> list[Any]:
    """From a dict such as `id2label`, or from one such as `label2id` or `class_to_idx`."""
    by_key = list(mapping.items())
    by_value = [(index, label) for label, index in by_key]
    # JSON turns the indices into text. But a class can also be called "0", so real integers come first.
    for index_type in (numbers.Integral, str):
        for pairs in (by_key, by_value):
            labels = {str(index): label for index, label in pairs if isinstance(index, index_type)}
            indices = [str(index) for index in range(len(mapping))]
            if labels.keys() == set(indices):
                return [labels[index] for index in indices]
    raise ValueError(
        f"{name}={mapping!r:.200} does not give each index from 0 to {len(mapping) - 1} one name. Pass a list of "
        "names in the order of the classes, or a dict such as {0: 'cat', 1: 'dog'} or {'cat': 0, 'dog': 1}."
    )


def _confidence_level(name: str, value: Any) -> float | None:
    if value is None or value is False:
        return None
    if value is True:
        return 0.95
    if not _is_fraction(value) or value in (0, 1):
        raise ValueError(f"{name}={value!r} must be a confidence level between 0 and 1, such as 0.95.")
    return float(value)


def _tuning_goal(name: str, value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise ValueError(f"{name}={value!r} must be a string, such as 'f1' or 'precision>=0.9'.")
    return value


def _labels(name: str, value: Any) -> tuple[int | str, ...] | None:
    if value is None:
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    is_sequence = np.iterable(value) and not isinstance(value, str | bytes | dict | set | frozenset)
    items = [item.item() if getattr(item, "shape", None) == () else item for item in value] if is_sequence else []
    is_class = [isinstance(item, str) or (type(item) is int and item >= 0) for item in items]
    if not items or not all(is_class):
        raise ValueError(
            f"{name}={value!r:.200} must be a list of classes, by index or by name, such as [1, 2] or ['cat', 'dog']."
        )
    repeated = [item for item, count in Counter(items).items() if count > 1]
    if repeated:
        raise ValueError(f"{name} repeats {listed(repeated)}. List each class once.")
    return tuple(items)


def _temperature(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} must be a number above 0, such as a validation's report.temperature.")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    return bool(_one_of(name, value, (True, False)))


def _non_negative(name: str, value: Any) -> int:
    return whole_number(name, value, minimum=0) or 0


# Each takes an option's name and value, and returns the value to keep.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "task": partial(_one_of, choices=(None, "binary", "multiclass", "multilabel")),
    "num_classes": partial(whole_number, minimum=1),
    "num_labels": partial(whole_number, minimum=1),
    "threshold": _threshold,
    "average": _average,
    "ignore_index": _ignore_index,
    "zero_division": _zero_division,
    "scores": _scores,
    "class_names": _class_names,
    "class_dim": partial(_one_of, choices=(None, 1, -1)),
    "intervals": _confidence_level,
    "tune_threshold": _tuning_goal,
    "save_predictions": _flag,
    "max_score_bytes": _non_negative,
    "seed": _non_negative,
    "labels": _labels,
    "calibrate": partial(_one_of, choices=(None, "temperature")),
    "temperature": _temperature,
    "aggregate": partial(_one_of, choices=(None, "mean", "max")),
}
