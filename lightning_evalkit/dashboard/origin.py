"""Where in a run an evaluation was made, and with which weights and hyperparameters."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from itertools import islice
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple

MAX_HYPERPARAMETERS = 300
_MAX_TEXT_LENGTH = 200
_MAX_DEPTH = 8

Hyperparameters = dict[str, float | str]


class Origin(NamedTuple):
    """What only a Trainer knows. Each part is None if it is not known.

    Attributes:
        global_step: The Trainer's, whatever the horizontal axis is.
        batch: In a fit, the training batches of this epoch that are done.
        batches: The training batches of a whole epoch.
        checkpoint: The file that was tested or validated, or from which the fit resumed.
        checkpoint_step: That checkpoint's `global_step`.
        only_loader: The name of the stage's loader, if it has only one. The logged keys lack that name.
        hyperparameters: Those of the run. Only the first record of a `fit`, `validate` or `test` has them.
    """

    global_step: int | None = None
    batch: int | None = None
    batches: int | None = None
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    only_loader: str | None = None
    hyperparameters: Hyperparameters | None = None


def plain_hyperparameters(nested: Mapping[Any, Any]) -> Hyperparameters:
    """Numbers and short texts, under names such as `optimizer/lr`, as Lightning names them."""
    return dict(islice(_flattened(nested, "", _MAX_DEPTH), MAX_HYPERPARAMETERS))


def _flattened(nested: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, float | str]]:
    for key, value in nested.items():
        name = f"{prefix}{key}"[:_MAX_TEXT_LENGTH]
        fields = vars(value) if _is_config_object(value) else value
        if isinstance(fields, Mapping) and depth:
            yield from _flattened(fields, f"{name}/", depth - 1)
        elif isinstance(value, Real) and not isinstance(value, bool) and abs(value) < 2**53 and math.isfinite(value):  # type: ignore[operator]
            yield name, float(value)
        else:
            yield name, _as_text(value, depth)[:_MAX_TEXT_LENGTH]


def _is_config_object(value: Any) -> bool:
    """An `argparse.Namespace`, or an instance of a dataclass."""
    is_config = type(value).__name__.endswith("Namespace") or hasattr(type(value), "__dataclass_fields__")
    return is_config and hasattr(value, "__dict__")


def _as_text(value: Any, depth: int) -> str:
    if value is None or isinstance(value, str | Real | PathLike | Enum):
        return str(value)
    if isinstance(value, Sequence) and depth:
        return "[" + ", ".join(_as_text(item, 0) for item in islice(value, _MAX_TEXT_LENGTH)) + "]"
    # By its name, because the default text of an object has its address, which differs in every run.
    return str(getattr(value, "__name__", type(value).__name__))
