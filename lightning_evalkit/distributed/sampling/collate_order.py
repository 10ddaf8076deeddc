"""Finds where a custom collate_fn puts each item, by looking for the items' values in the batch that it returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import lgamma, log
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.distributed.sampling.batch_contents import arrays_in, as_numbers, leaves

_VALUES_PER_FIELD = 256
_ITEMS_COMPARED = 64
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
        count = min(array.size, _VALUES_PER_FIELD)
        positions = np.arange(count) * array.size // max(count, 1)
        coordinates = np.array(np.unravel_index(positions, array.shape))
        return cls(array.shape, coordinates, array[tuple(coordinates)])

    def key(self) -> tuple[Any, ...]:
        return self.shape, self.values.tobytes()

    def compare(self, rows: np.ndarray, start: int = 0) -> np.ndarray:
        """`[rows, values]`: which values each row holds, from `start` on. A row may be padded or cut short."""
        coordinates = self.coordinates.copy()
        coordinates[0] += start
        inside = np.less(coordinates.T, rows.shape[1:]).all(1)
        expected = self.values[inside]
        if rows.dtype.kind == "f":
            expected = expected.astype(rows.dtype)
        found = rows[(slice(None), *coordinates[:, inside])]
        return (found == expected) | (np.isnan(found) & np.isnan(expected))


# One field of all items.
_Column = Sequence[_FieldCopy]


class Match(NamedTuple):
    """Items that look alike form a group. A row of the batch is one of the items of its group."""

    item_groups: np.ndarray
    row_groups: np.ndarray

    @property
    def is_in_order(self) -> bool:
        return np.array_equal(self.item_groups, self.row_groups)

    @property
    def is_complete(self) -> bool:
        """Whether each group has as many rows as items."""
        return np.array_equal(np.sort(self.item_groups), np.sort(self.row_groups))

    def refined(self, other: "Match") -> "Match":
        pairs = np.concatenate(self) * len(self.item_groups) + np.concatenate(other)
        return Match(*np.split(np.unique(pairs, return_inverse=True)[1], 2))


@dataclass(frozen=True, eq=False)
class CollateFindings:
    """What one call of the collate_fn showed."""

    # For each position of the list of items after the call, the position before it. A collate_fn may sort in place.
    list_order: list[int] = field(default_factory=list)
    # None if the batch shows none of the items' values as they were.
    match: Match | None = None
    # Whether more than single numbers, such as labels, were found.
    found_inputs: bool = False
    # Equal for items that are equal in all fields.
    item_keys: list[int] = field(default_factory=list)
    # For each field, its lengths in the order of the batch.
    lengths: list[np.ndarray] = field(default_factory=list)
    # Whether the samples were found along the second axis.
    time_first: bool = False
    # Fields that the batch shows in order but changed, by field and array: the log odds against chance.
    changed_fields: dict[tuple[int, int], float] = field(default_factory=dict)
    # If `match` is another order: the fields that the batch shows in the items' order, by number.
    fields_in_order: dict[int, _Column] = field(default_factory=dict)
    # Those of them that cannot have moved with the others, as when only the inputs are sorted.
    unmoved_fields: set[int] = field(default_factory=set)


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
        findings = _find_items([copies[position] for position in order], arrays_in(batch), order)
    return batch, findings


def position_in_batch(
    item: int, findings: CollateFindings | None, others: Sequence[CollateFindings], target: np.ndarray | None
) -> BatchPosition:
    """Where this item is in the order of the step's `target`. `others` is what the collate_fn did to other batches."""
    if findings is None or not findings.list_order:
        return BatchPosition(item, is_confirmed=False)
    item = findings.list_order.index(item)
    inspected = [*others, findings]
    for number in set().union(*(one.unmoved_fields for one in inspected)):
        if target is not None and _is_in_order(findings.fields_in_order.get(number), target):
            return BatchPosition(item)
    matches = [one.match for one in inspected if one.match is not None]
    if len(matches) < len(inspected) and not any(one.found_inputs for one in inspected):
        # Numbers that are found in some batches only were found by chance.
        matches = []
    elif findings.match is not None:
        group = findings.match.item_groups[item]
        rows = np.flatnonzero(findings.match.row_groups == group)
        alike_items = np.flatnonzero(findings.match.item_groups == group)
        if len({findings.item_keys[other] for other in alike_items}) == 1:
            return BatchPosition(item if item in rows else int(rows[0]))
    if not all(match.is_in_order for match in matches):
        return BatchPosition(None)
    log_odds = [sum(_log_distinct_orders(match.item_groups) for match in matches)]
    for key in set.intersection(*(set(one.changed_fields) for one in inspected)):
        log_odds.append(sum(one.changed_fields[key] for one in inspected))
    return BatchPosition(item, is_confirmed=max(log_odds) >= log(_REQUIRED_ODDS))


def _is_in_order(column: _Column | None, target: np.ndarray) -> bool:
    """Whether the target is this field in the items' order, also if its tokens were flattened."""
    if column is None:
        return False
    arrays = [target]
    if target.size and target.size % len(column) == 0:
        arrays.append(target.reshape(len(column), -1))
    match, _ = _find_column(column, arrays)
    return match is not None and match.is_in_order


def _copy_fields(item: Any) -> list[_FieldCopy]:
    parts = item if isinstance(item, tuple) else [item]
    return [_FieldCopy.of(leaf) for part in parts for leaf in leaves(part)]


def _order_after_call(before: list[Any], after: Any) -> list[int]:
    if sorted(map(id, before)) != sorted(map(id, after)):
        return list(range(len(before)))
    positions: dict[int, list[int]] = {}
    for position, item in enumerate(before):
        positions.setdefault(id(item), []).append(position)
    return [positions[id(item)].pop(0) for item in after]


def _find_items(items: list[list[_FieldCopy]], arrays: list[np.ndarray], list_order: list[int]) -> CollateFindings:
    columns = list(zip(*items, strict=False))
    match: Match | None = None
    found_inputs = False
    time_first = False
    fields_in_order: dict[int, _Column] = {}
    unmoved_fields = set()
    # Larger fields come first, because labels can fit a wrong order by chance.
    for number, column in sorted(enumerate(columns), key=lambda pair: -_largest_size(pair[1])):
        column_match, on_second_axis = _find_column(column, arrays)
        if column_match is None:
            continue
        refined = column_match if match is None else match.refined(column_match)
        if column_match.is_in_order and match is not None and not match.is_in_order:
            fields_in_order[number] = column
            if not refined.is_complete:
                unmoved_fields.add(number)
        if refined.is_complete:
            match = refined
            found_inputs |= _largest_size(column) > 1
            time_first |= on_second_axis
    return CollateFindings(
        list_order=list_order,
        match=match,
        found_inputs=found_inputs,
        item_keys=[hash(tuple(copy.key() for copy in item)) for item in items],
        lengths=list(_lengths_in_batch(columns, match)),
        time_first=time_first,
        changed_fields=_find_changed_fields(columns, arrays),
        fields_in_order=fields_in_order,
        unmoved_fields=unmoved_fields,
    )


def _largest_size(column: _Column) -> int:
    return max(len(copy.values) for copy in column)


def _groups(keys: Sequence[Any]) -> np.ndarray:
    """For each key, the position of its first occurrence."""
    first_positions: dict[Any, int] = {}
    return np.array([first_positions.setdefault(key, position) for position, key in enumerate(keys)])


def _find_column(column: _Column, arrays: list[np.ndarray]) -> tuple[Match | None, bool]:
    """The field's match in the array that holds it, and whether that has the samples on its second axis."""
    reordered = []
    for match, on_second_axis in _candidate_matches(column, arrays):
        if match is not None and match.is_in_order:
            return match, on_second_axis
        if match is not None and match.is_complete:
            reordered.append((match, on_second_axis))
    return reordered[0] if reordered else (None, False)


def _candidate_matches(column: _Column, arrays: list[np.ndarray]) -> Iterator[tuple[Match | None, bool]]:
    groups = _groups([copy.key() for copy in column])
    num_axes = len(column[0].shape)
    is_sequence = _largest_size(column) > 1
    for array in arrays:
        if not is_sequence and array.size == len(array) == len(column):
            yield _match_stacked(column, groups, array.reshape(-1, *column[0].shape)), False
        if not is_sequence:
            continue
        if array.ndim == num_axes + 1 and len(array) == len(column):
            yield _match_stacked(column, groups, array), False
            yield _match_stacked(column, groups, array, left_padded=True), False
        if array.ndim == num_axes + 1 and array.shape[1] == len(column):
            yield _match_stacked(column, groups, array.swapaxes(0, 1)), True
        if array.ndim == num_axes and len(array) == sum(copy.shape[0] for copy in column):
            yield _match_concatenated(column, groups, array), False
    if is_sequence and len(arrays) >= len(column):
        yield _match_unstacked(column, groups, arrays), False


def _match_stacked(column: _Column, groups: np.ndarray, rows: np.ndarray, left_padded: bool = False) -> Match | None:
    starts = [max(rows.shape[1] - copy.shape[0], 0) if left_padded else 0 for copy in column]
    if all(copy.compare(row[None], start).all() for copy, row, start in zip(column, rows, starts, strict=True)):
        return Match(groups, groups)
    row_groups = np.full(len(rows), -1)
    # A short sequence can be the start of a longer one, so the longer ones take their rows first.
    for group in sorted(set(groups), key=lambda item: -column[item].shape[0]):
        found = column[group].compare(rows, starts[group]).all(1) & (row_groups < 0)
        if not found.any():
            return None
        row_groups[found] = group
    return Match(groups, row_groups)


def _match_unstacked(column: _Column, groups: np.ndarray, arrays: list[np.ndarray]) -> Match | None:
    """For a batch that holds an array for each item, as after `tuple(zip(*items))`."""
    group_of_key = {copy.key(): group for copy, group in zip(column, groups, strict=True)}
    keys = [_FieldCopy.of(array).key() for array in arrays]
    row_groups = [group_of_key[key] for key in keys if key in group_of_key]
    return Match(groups, np.array(row_groups)) if len(row_groups) == len(column) else None


def _match_concatenated(column: _Column, groups: np.ndarray, array: np.ndarray) -> Match | None:
    in_order = list(range(len(column)))
    longest_first = sorted(in_order, key=lambda item: -column[item].shape[0])
    for remaining in (in_order, longest_first):
        order = []
        start = 0
        while remaining:
            item = next((item for item in remaining if column[item].compare(array[None], start).all()), None)
            if item is None:
                break
            remaining.remove(item)
            order.append(item)
            start += column[item].shape[0]
        if not remaining:
            return Match(groups, groups[order])
    return None


def _lengths_in_batch(columns: Sequence[_Column], match: Match | None) -> Iterator[np.ndarray]:
    for column in columns:
        lengths = np.array([copy.shape[0] for copy in column])
        if match is None or match.is_in_order:
            yield lengths
            continue
        length_of_group = np.zeros(len(column), np.int64)
        length_of_group[match.item_groups] = lengths
        if np.array_equal(length_of_group[match.item_groups], lengths):
            yield length_of_group[match.row_groups]


def _find_changed_fields(columns: Sequence[_Column], arrays: list[np.ndarray]) -> dict[tuple[int, int], float]:
    # Numbered without those of other shapes, which may come and go from batch to batch.
    stacked = [array for array in arrays if len(array) == len(columns[0]) and array.ndim <= 2] if columns else []
    found = {}
    for field_number, column in enumerate(columns):
        for array_number, array in enumerate(stacked):
            log_odds = None
            if _largest_size(column) == 1 and array.ndim == 1:
                log_odds = _odds_of_renamed_labels(column, array)
            elif len(column[0].shape) == 1 and array.ndim == 2 and array.dtype.kind == "i":
                log_odds = _odds_of_masked_tokens(column, array)
            if log_odds is not None:
                found[field_number, array_number] = log_odds
    return found


def _odds_of_renamed_labels(column: _Column, labels: np.ndarray) -> float | None:
    """For labels that are equal exactly where the items' are, as after `classes[name]`."""
    groups = _groups([copy.key() for copy in column])
    if not np.array_equal(groups, _groups(labels.tolist())):
        return None
    # Labels that are equally frequent could have traded names.
    _, counts = np.unique(groups, return_counts=True)
    renamings = lgamma(len(counts) + 1) - _log_distinct_orders(counts)
    return _log_distinct_orders(groups) - renamings


def _odds_of_masked_tokens(column: _Column, tokens: np.ndarray) -> float | None:
    """For tokens of which some were replaced: most items' own rows still hold most of them, and no other holds more."""
    num_recognized = 0
    for item, copy in enumerate(column[:_ITEMS_COMPARED]):
        found = copy.compare(tokens).sum(1)
        if found.max() - found[item] > len(copy.values) / 2:
            return None
        is_best = (found >= found[item]).sum() == 1
        if is_best and found[item] >= len(copy.values) / 2:
            num_recognized += 1
    return num_recognized * log(len(column))


def _log_distinct_orders(groups: np.ndarray) -> float:
    """The logarithm of the number of orders that these values can tell apart."""
    _, counts = np.unique(groups, return_counts=True)
    return lgamma(len(groups) + 1) - sum(lgamma(count + 1) for count in counts)
