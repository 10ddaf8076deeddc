"""Reads the arguments of `evaluate` beside the predictions and the target: weights, mask, ids, groups and unit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_evalkit.evaluation_function import frames
from lightning_evalkit.evaluation_function.column_names import column_names, match_columns
from lightning_evalkit.evaluation_function.values import InputValues, read_values
from lightning_evalkit.messages import counted, listed
from lightning_evalkit.report import codes

# Floats hold every whole number up to this one.
_LARGEST_EXACT = 2**24


def groups_by_name(groups: Any) -> dict[str, Any]:
    """From a dict, a DataFrame or a Series with a name."""
    if groups is None:
        return {}
    if frames.is_frame(groups):
        return {str(name): column for name, column in frames.columns_of(groups)}
    if frames.is_column(groups) and getattr(groups, "name", None) not in (None, ""):
        return {str(groups.name): groups}
    if not isinstance(groups, Mapping):
        raise ValueError(
            f"groups must be a dict such as {{'site': sites}}, a DataFrame or a Series with a name, but is a "
            f"{type(groups).__name__}. For samples that belong together, such as a patient's, pass unit instead."
        )
    return dict(groups)


def read_names(argument: str, value: Any) -> np.ndarray | None:
    """Ids, units or the values of a group."""
    if value is None:
        return None
    values = read_values(argument, value)
    values.check_nothing_is_missing(True, "Give these samples a value, as with fillna('unknown'), or drop them.")
    if not (values.is_float and values.are_whole(~values.missing)):
        return values.array
    largest = 2**53 if values.array.itemsize == 8 else _LARGEST_EXACT
    # Larger ones may have been rounded to one value, so the pipeline refuses them as floats.
    return values.array.astype(np.int64) if np.abs(values.array).max() < largest else values.array


def read_numbers(argument: str, value: Any, target: InputValues, may_be_missing: bool = False) -> np.ndarray | None:
    """Weights or a mask."""
    if value is None:
        return None
    values = read_values(argument, value)
    if values.is_text:
        raise ValueError(f"{argument} must hold numbers, but holds text. Convert it first.")
    if not may_be_missing:
        values.check_nothing_is_missing(True, "Give these samples a value, or drop them.")
    if values.array.ndim > 1:
        check_same_lengths(values, target)
    if values.array.ndim == 1 or not (values.names and target.names):
        return values.array
    columns = match_columns(column_names(values), column_names(target))
    if columns is None:
        raise ValueError(
            f"The columns of {argument} are {listed(values.names)}, but those of target are {listed(target.names)}. "
            f"Give both the same names. To pair them by position, pass {argument}.to_numpy()."
        )
    return values.array[:, columns]


def check_same_lengths(values: InputValues, target: InputValues) -> None:
    """If either has sequences of different lengths, the other must have the same."""
    if values.lengths is None and target.lengths is None:
        return
    if len(values.array) != len(target.array):
        raise ValueError(
            f"{values.argument} has {counted(len(values.array), 'sample')} and target has {len(target.array):,}. "
            "Give both for the same samples."
        )
    ours = _lengths(values)
    theirs = _lengths(target)
    differing = np.flatnonzero(ours != theirs)
    if len(differing):
        first = differing[0]
        raise ValueError(
            f"{values.argument} and target differ in the length of {counted(len(differing), 'sample')}. The first is "
            f"at position {first}, with {ours[first]} and {theirs[first]} values. Give one prediction for each token. "
            "If these are the lists of each sample's labels, give a column of 0 and 1 for each label instead."
        )


def batches_note(target: InputValues) -> dict[str, str]:
    """The warning for lengths such as 32, 32, 32, 7, which a loop over a loader gives."""
    lengths = target.lengths
    if lengths is None or len(lengths) < 3 or lengths[:-1].min() < lengths.max() or lengths.max() < 8:
        return {}
    return {
        codes.LOOKS_LIKE_BATCHES: (
            f"The lists were read as {len(lengths):,} samples with up to {lengths.max():,} tokens each, but their "
            "lengths look like those of batches. If they are, the intervals and ids are those of batches too: join "
            "them first, with torch.cat(preds) and torch.cat(target)."
        )
    }


def _lengths(values: InputValues) -> np.ndarray:
    if values.lengths is not None:
        return values.lengths
    return np.full(len(values.array), values.array.shape[1] if values.array.ndim > 1 else 1)
