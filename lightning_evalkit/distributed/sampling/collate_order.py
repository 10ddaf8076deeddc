"""Finds where a custom collate_fn puts each item, by looking for the items' values in the batch that it returns."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import lgamma, log
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.distributed.sampling.batch_contents import arrays_in, as_numbers, leaves

_VALUES_PER_FIELD = 256
# Labels confirm an order only if a shuffle would leave them all in place less than once in this many passes.
_REQUIRED_ODDS = 100


class _FieldCopy(NamedTuple):
    """Some values of one field of one item, copied before the collate_fn can change them."""

    shape: tuple[int, ...]
    # `[axes, values]`
    coordinates: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, leaf: Any) -> "_FieldCopy":
        array = np.atleast_1d(as_numbers(leaf))
        positions = np.linspace(0, array.size - 1, min(array.size, _VALUES_PER_FIELD)).astype(np.int64)
        coordinates = np.array(np.unravel_index(positions, array.shape))
        return cls(array.shape, coordinates, array[tuple(coordinates)])

    def key(self) -> tuple[Any, ...]:
        return self.shape, self.values.tobytes()

    def found_in(self, rows: np.ndarray, start: int = 0) -> np.ndarray:
        """Which rows hold these values, from `start` on. A row may be longer than the field, or cut short."""
        if rows.ndim != len(self.shape) + 1:
            return np.zeros(len(rows), bool)
        coordinates = self.coordinates.copy()
        coordinates[0] += start
        inside = np.less(coordinates.T, rows.shape[1:]).all(1)
        expected = self.values[inside]
        if rows.dtype.kind == "f":
            expected = expected.astype(rows.dtype)
        found = rows[(slice(None), *coordinates[:, inside])]
        return ((found == expected) | (np.isnan(found) & np.isnan(expected))).all(1)


@dataclass(frozen=True, eq=False)
class CollateFindings:
    """What one call of the collate_fn showed."""

    # For each position of the list of items after the call, the position before it. A collate_fn may sort in place.
    list_order: list[int] = field(default_factory=list)
    # `[items, rows]`: whether the row can be the item. None if the batch shows none of the items' values.
    matches: np.ndarray | None = None
    # Whether more than single numbers, such as labels, were found.
    found_inputs: bool = False
    # Equal for items that are equal in all fields.
    item_keys: list[int] = field(default_factory=list)
    # For each field that is a sequence, its lengths in the order of the batch.
    lengths: list[np.ndarray] = field(default_factory=list)
    # Whether the samples were found along the second axis.
    time_first: bool = False
    # By field and array: labels that the batch shows in order under other names, and the log odds against chance.
    renamed_labels: dict[tuple[int, int], float] = field(default_factory=dict)


class BatchPosition(NamedTuple):
    # None if the batch is reordered, and the sample cannot be told from others.
    position: int | None
    # False if nothing shows that the order changed, and too little shows that it did not.
    is_confirmed: bool = True


def inspect_collate(collate_fn: Callable[[Any], Any], items: Any) -> tuple[Any, CollateFindings | None]:
    """Calls `collate_fn` once, on the items as they are. Items and batches can be anything, so the rest may fail."""
    items_before = list(items) if type(items) is list else []
    copies = []
    with suppress(Exception):
        copies = [_copy_fields(item) for item in items_before]
    batch = collate_fn(items)
    findings = None
    with suppress(Exception), np.errstate(all="ignore"):
        order = _order_after_call(items_before, items)
        findings = _compare([copies[position] for position in order], arrays_in(batch), order)
    return batch, findings


def position_in_batch(item: int, findings: CollateFindings | None, earlier: Sequence[CollateFindings]) -> BatchPosition:
    """Where the collate_fn put this item. `earlier` is what it did to other batches."""
    if findings is None or not findings.list_order:
        return BatchPosition(item, is_confirmed=False)
    item = findings.list_order.index(item)
    inspected = [*earlier, findings]
    all_matches = [one.matches for one in inspected if one.matches is not None]
    if len(all_matches) < len(inspected) and not any(one.found_inputs for one in inspected):
        # Numbers that are found in some batches only were found by chance.
        return BatchPosition(item, _renamed_labels_confirm(inspected))
    reorders = not all(matches.diagonal().all() for matches in all_matches)
    if findings.matches is not None:
        rows = np.flatnonzero(findings.matches[item])
        rivals = np.flatnonzero(findings.matches[:, rows].any(1))
        if all(findings.item_keys[rival] == findings.item_keys[item] for rival in rivals):
            return BatchPosition(item if item in rows else int(rows[0]))
    if reorders:
        return BatchPosition(None)
    log_odds = sum(map(_log_distinct_orders, all_matches))
    return BatchPosition(item, log_odds >= log(_REQUIRED_ODDS) or _renamed_labels_confirm(inspected))


def _renamed_labels_confirm(inspected: Sequence[CollateFindings]) -> bool:
    in_every_batch = set.intersection(*(set(one.renamed_labels) for one in inspected))
    log_odds = [sum(one.renamed_labels[key] for one in inspected) for key in in_every_batch]
    return max(log_odds, default=0) >= log(_REQUIRED_ODDS)


def _copy_fields(item: Any) -> list[_FieldCopy]:
    parts = item if isinstance(item, tuple) else [item]
    return [_FieldCopy.of(leaf) for part in parts for leaf in leaves(part)]


def _order_after_call(before: list[Any], after: Any) -> list[int]:
    positions: dict[int, list[int]] = {}
    for position, item in enumerate(before):
        positions.setdefault(id(item), []).append(position)
    if sorted(map(id, before)) != sorted(map(id, after)):
        return list(range(len(before)))
    return [positions[id(item)].pop(0) for item in after]


def _compare(items: list[list[_FieldCopy]], arrays: list[np.ndarray], list_order: list[int]) -> CollateFindings:
    columns = list(zip(*items, strict=False))
    matches = None
    found_inputs = False
    time_first = False
    # Larger fields come first, because labels can fit a wrong order by chance.
    for column in sorted(columns, key=_largest_size, reverse=True):
        found = _find_column(column, arrays)
        if found is None:
            continue
        column_matches, on_second_axis = found
        narrowed = column_matches if matches is None else matches & column_matches
        if _is_assignment(narrowed):
            matches = narrowed
            found_inputs |= _largest_size(column) > 1
            time_first |= on_second_axis

    lengths = []
    for column in columns:
        item_lengths = np.array([copy.shape[0] for copy in column])
        if matches is None or matches.diagonal().all():
            lengths.append(item_lengths)
        elif all(len(set(item_lengths[candidates])) == 1 for candidates in matches.T):
            lengths.append(item_lengths[matches.argmax(0)])
    item_keys = [hash(tuple(copy.key() for copy in item)) for item in items]
    renamed_labels = _find_renamed_labels(columns, arrays)
    return CollateFindings(list_order, matches, found_inputs, item_keys, lengths, time_first, renamed_labels)


def _find_renamed_labels(
    columns: Sequence[Sequence[_FieldCopy]], arrays: list[np.ndarray]
) -> dict[tuple[int, int], float]:
    """The arrays that have equal values exactly where the items have equal labels, as after `classes[name]`."""
    found = {}
    for field_number, column in enumerate(columns):
        if _largest_size(column) != 1:
            continue
        labels = np.concatenate([copy.values for copy in column])
        are_equal = labels[:, None] == labels
        vectors = [array.ravel() for array in arrays if array.size == len(array) == len(column)]
        for vector_number, vector in enumerate(vectors):
            if np.array_equal(vector[:, None] == vector, are_equal):
                # Any two labels that are equally frequent could have traded names.
                _, counts = np.unique(labels, return_counts=True)
                _, equally_frequent = np.unique(counts, return_counts=True)
                renamings = sum(lgamma(count + 1) for count in equally_frequent)
                found[field_number, vector_number] = _log_distinct_orders(are_equal) - renamings
    return found


def _largest_size(column: Sequence[_FieldCopy]) -> int:
    return max(len(copy.values) for copy in column)


def _find_column(column: Sequence[_FieldCopy], arrays: list[np.ndarray]) -> tuple[np.ndarray, bool] | None:
    """The matches of one field in the array that holds it, and whether that has the samples on its second axis."""
    candidates = []
    for array in arrays:
        if len(array) == len(column):
            rows = array[:, None] if array.ndim == 1 else array
            if _largest_size(column) > 1 or rows[0].size == 1:
                candidates.append((_match_stacked(column, rows, left_padded=False), False))
                candidates.append((_match_stacked(column, rows, left_padded=True), False))
        if _largest_size(column) > 1:
            if array.ndim > 1 and array.shape[1] == len(column):
                candidates.append((_match_stacked(column, array.swapaxes(0, 1), left_padded=False), True))
            if len(array) == sum(copy.shape[0] for copy in column):
                candidates.append((_match_concatenated(column, array), False))
    found = [(matches, axis) for matches, axis in candidates if matches is not None and _is_assignment(matches)]
    in_order = [(matches, axis) for matches, axis in found if matches.diagonal().all()]
    return next(iter(in_order + found), None)


def _match_stacked(column: Sequence[_FieldCopy], rows: np.ndarray, left_padded: bool) -> np.ndarray | None:
    matches = np.zeros((len(column), len(rows)), bool)
    lengths = np.array([min(copy.shape[0], rows.shape[1]) for copy in column])
    # A short sequence can be the start of a longer one, so the longer ones take their rows first.
    for item in np.argsort(-lengths):
        start = rows.shape[1] - lengths[item] if left_padded else 0
        taken = matches[lengths > lengths[item]].any(0)
        matches[item] = column[item].found_in(rows, start) & ~taken
        if not matches[item].any():
            return None
    return matches


def _match_concatenated(column: Sequence[_FieldCopy], array: np.ndarray) -> np.ndarray | None:
    in_order = list(range(len(column)))
    longest_first = sorted(in_order, key=lambda item: -column[item].shape[0])
    for remaining in (in_order, longest_first):
        order = []
        start = 0
        while remaining:
            item = next((item for item in remaining if column[item].found_in(array[None], start)[0]), None)
            if item is None:
                break
            remaining.remove(item)
            order.append(item)
            start += column[item].shape[0]
        if not remaining:
            keys = np.array([hash(copy.key()) for copy in column])
            return keys[:, None] == keys[order]
    return None


def _is_assignment(matches: np.ndarray) -> bool:
    """Whether each group of alike items has as many rows as it has items."""
    rows_per_item = matches.sum(1)
    items_per_row = matches.sum(0)
    items, rows = matches.nonzero()
    return bool(rows_per_item.all() and (rows_per_item[items] == items_per_row[rows]).all())


def _log_distinct_orders(matches: np.ndarray) -> float:
    """The logarithm of the number of orders that the found values can tell apart."""
    alike_orders = sum(lgamma(group_size + 1) / group_size for group_size in matches.sum(1).tolist())
    return lgamma(len(matches) + 1) - alike_orders
