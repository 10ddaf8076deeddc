"""All that is known about pandas and polars. Neither is imported: whoever has such an object has done that."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_COLUMN_CLASSES = {"pandas": ("Series", "Index", "Categorical"), "polars": ("Series",)}


class FrameColumn(NamedTuple):
    # An array, or a list with None where a value is missing.
    values: Any
    name: Any
    categories: list[Any] | None


def is_frame(value: Any) -> bool:
    return isinstance(value, _classes("pandas", "DataFrame") + _classes("polars", "DataFrame"))


def is_column(value: Any) -> bool:
    return is_column_type(type(value))


def is_column_type(value_type: type) -> bool:
    pandas = sys.modules.get("pandas")
    if pandas is not None and issubclass(value_type, pandas.api.extensions.ExtensionArray):
        return True
    return any(issubclass(value_type, _classes(library, *names)) for library, names in _COLUMN_CLASSES.items())


def columns_of(frame: Any) -> list[tuple[Any, Any]]:
    """The name and the Series of each column."""
    if isinstance(frame, _classes("pandas", "DataFrame")):
        return list(frame.items())
    return [(column.name, column) for column in frame.get_columns()]


def read_column(column: Any) -> FrameColumn:
    return _from_polars(column) if isinstance(column, _classes("polars", "Series")) else _from_pandas(column)


def is_missing(item: Any) -> bool:
    """None, NaN, or pandas' NA or NaT."""
    if item is None or isinstance(item, float | np.floating):
        return item is None or bool(item != item)
    pandas = sys.modules.get("pandas")
    return pandas is not None and (item is pandas.NA or item is pandas.NaT)


def check_same_index(arguments: Mapping[str, Any]) -> None:
    """Values are paired by position, so pandas objects that would be paired otherwise by index are an error."""
    with_index = _classes("pandas", "Series", "DataFrame")
    indexes = [(name, value.index) for name, value in arguments.items() if isinstance(value, with_index)]
    for name, index in indexes[1:]:
        first_name, first_index = indexes[0]
        if not index.equals(first_index):
            raise ValueError(
                f"{first_name} and {name} are pandas objects with different indexes, so their rows may not belong "
                f"together: {_cause(first_name, first_index, name, index)}"
            )


def _cause(first_name: str, first: Any, second_name: str, second: Any) -> str:
    by_position = "If the rows do belong together by position, pass {}.reset_index(drop=True)."
    if len(first) != len(second):
        return (
            f"{first_name} has {len(first):,} rows and {second_name} has {len(second):,}. One was filtered, as by "
            "dropna(), and the other was not. Take both from one DataFrame."
        )
    is_numbered = [list(index) == list(range(len(index))) for index in (first, second)]
    not_numbered = [name for name, numbered in zip((first_name, second_name), is_numbered, strict=True) if not numbered]
    by_position = by_position.format(".reset_index(drop=True) and ".join(not_numbered))
    if first.is_unique and second.is_unique and set(first) == set(second):
        return (
            "they have the same rows in another order, as after sorting or shuffling one of them. To pair the rows "
            f"by index, pass {second_name}.loc[{first_name}.index]. {by_position}"
        )
    if any(is_numbered):
        numbered_name = first_name if is_numbered[0] else second_name
        return (
            f"{numbered_name} is numbered from 0, as a new Series is, while {not_numbered[0]} has kept the index of "
            f"the table that it was taken from. {by_position}"
        )
    position = next((place for place, pair in enumerate(zip(first, second, strict=True)) if pair[0] != pair[1]), 0)
    return (
        f"at position {position}, {first_name} has {first[position]} and {second_name} has {second[position]}. They "
        f"may come from different splits. Take both from one DataFrame. {by_position}"
    )


def _classes(library: str, *names: str) -> tuple[Any, ...]:
    module = sys.modules.get(library)
    return () if module is None else tuple(getattr(module, name) for name in names)


def _from_pandas(column: Any) -> FrameColumn:
    pandas = sys.modules["pandas"]
    series = pandas.Series(column)
    categories = None
    if isinstance(series.dtype, pandas.CategoricalDtype):
        categories = series.cat.categories.tolist()
    # Nullable types have a NumPy type beside them.
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
    if isinstance(dtype, np.dtype) and dtype.kind == "f":
        values = series.to_numpy(dtype, na_value=np.nan)
    elif isinstance(dtype, np.dtype) and dtype.kind in "biu" and not series.hasnans:
        values = series.to_numpy(dtype)
    else:
        values = series.tolist()
    return FrameColumn(values, series.name, categories)


def _from_polars(series: Any) -> FrameColumn:
    polars = sys.modules["polars"]
    # Unlike an Enum, a Categorical can share its categories with other columns.
    categories = series.dtype.categories.to_list() if series.dtype == polars.Enum else None
    has_array = series.dtype.is_float() or (series.dtype.is_integer() and not series.null_count())
    return FrameColumn(series.to_numpy() if has_array else series.to_list(), series.name or None, categories)
