"""Finds where a sample has ended up, after a collate_fn, a hook and the step each may have reordered its batch.

Some values of each sample are copied before any of them runs. They are looked up in the step's result and in the batch
that the step got. Labels can fit by chance, so the first batches of the pass have to tell the same story.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import exp, lgamma, log
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_evalkit.batches.sample_lookup import FieldCopy, FieldMatch, find_field

_MAX_SAMPLES_LOOKED_UP = 64
_MAX_FIELDS = 32
# What labels show is accepted if they would show it by chance less often than this.
_MAX_CHANCE = 1e-3
_IN_BATCH = "batch"

# Where a field was found, which is the name of a result or _IN_BATCH, and the field.
_Key = tuple[str, str]


@dataclass(frozen=True, eq=False)
class BatchLookup:
    """Where one batch and its step's results hold some of the samples."""

    # The positions among the items of those that were looked up. The sample in question is the first.
    samples: np.ndarray
    # By field and by result, each sample's or row's values as bytes.
    fields: dict[str, list[bytes]]
    results: dict[str, list[bytes]]
    # The more reliable come first: those in the results, and larger fields.
    matches: dict[_Key, FieldMatch]
    # The fields that may be classes.
    class_fields: set[str]

    @classmethod
    def of(
        cls, fields: Mapping[str, FieldCopy], sample: int, size: int, tensors: Mapping[str, Tensor], **results: Tensor
    ) -> "BatchLookup":
        others = np.linspace(0, size - 1, min(size, _MAX_SAMPLES_LOOKED_UP)).round().astype(np.int64)
        samples = np.append([sample], others[others != sample])
        names = sorted(fields, key=lambda name: -fields[name].size)[:_MAX_FIELDS]
        matches = {}
        for result, tensor in results.items():
            for name in names:
                # Where the result is a tensor of the batch, the others may show how it is concatenated.
                path = next((path for path in tensors if tensors[path] is tensor), "the result")
                matches[result, name] = find_field(fields[name], samples, {**tensors, path: tensor}, [path])
        for name in names:
            paths = sorted(tensors, key=lambda path: path != name)
            matches[_IN_BATCH, name] = find_field(fields[name], samples, tensors, paths)
        stacked = {result: tensor for result, tensor in results.items() if tensor.shape[:1] == (size,)}
        return cls(
            samples,
            fields={name: fields[name].contents() for name in names},
            results={result: FieldCopy.of_rows(tensor).contents() for result, tensor in stacked.items()},
            matches={key: match for key, match in matches.items() if match is not None},
            class_fields={name for name in names if fields[name].may_be_classes()},
        )

    @property
    def size(self) -> int:
        return len(next(iter(self.fields.values())))


class SamplePosition(NamedTuple):
    # None if the samples have moved, and this one cannot be told from others.
    position: int | None
    # Whether any sample was seen to move.
    has_moved: bool = False
    # Whether enough was found to rule out that the samples moved unseen: this one, and all of them.
    is_confirmed: bool = False
    all_are_confirmed: bool = False
    # Whether the step's own ids or target rule that out, and not only its batch.
    result_is_confirmed: bool = False
    # Whether some labels contradict the position, but too few to rule out chance.
    is_contradicted: bool = False
    # Those that the position rests on, in the last batch.
    matches: Sequence[FieldMatch] = ()


def find_position(lookups: Sequence[BatchLookup]) -> SamplePosition:
    """The position of the first sample of the last lookup. The other lookups are evidence."""
    last = lookups[-1]
    in_place = [lookup.samples for lookup in lookups]
    fields = [name for name in last.fields if all(name in lookup.fields for lookup in lookups)]
    results = [name for name in last.results if all(name in lookup.results for lookup in lookups)]
    renamed_in_place = {
        field
        for field, result in product(fields, results)
        if _chance_of_renaming(lookups, field, result, in_place) <= _MAX_CHANCE
    }
    accepted, unproven = _accept_matches(lookups, renamed_in_place)
    fits, used = _combine_matches(lookups, accepted)
    positions = [_likeliest(part, samples) for part, samples in zip(fits, in_place, strict=True)]
    has_moved = not all(map(np.array_equal, positions, in_place))
    is_unique = fits[-1][0].sum() <= _count_alike(last)
    if has_moved and not is_unique:
        return SamplePosition(None, has_moved=True)

    # A result in which no field was found may hold renamed labels, and those can show a shuffle too.
    matched = {place for place, _ in used}
    unmatched = set(results) - matched
    shuffles = [chance for result in unmatched for chance in _chances_of_shuffle(lookups, fields, result, positions)]
    if min(shuffles, default=1) <= _MAX_CHANCE:
        return SamplePosition(None, has_moved=True)

    could_overrule = [key for key in unproven if key[0] in unmatched]
    pairs = list(zip(lookups, positions, strict=True))
    contradicts = any(not lookup.matches[key].holds_at(found) for key in could_overrule for lookup, found in pairs)
    chances = {(place, field): _chance_of_staying(lookup.fields[field] for lookup in lookups) for place, field in used}
    proven_places = {place for (place, _), chance in chances.items() if chance <= _MAX_CHANCE}
    labels_stayed = bool(renamed_in_place or proven_places)
    return SamplePosition(
        int(positions[-1][0]),
        has_moved,
        is_confirmed=bool(used and is_unique) or labels_stayed,
        all_are_confirmed=labels_stayed,
        result_is_confirmed=bool(renamed_in_place or proven_places - {_IN_BATCH}),
        is_contradicted=contradicts or bool(shuffles),
        matches=[last.matches[key] for key in used],
    )


def _accept_matches(lookups: Sequence[BatchLookup], renamed_in_place: set[str]) -> tuple[list[_Key], list[_Key]]:
    """Of the matches that all batches have: those to accept, and those whose labels may have moved by chance only."""
    accepted = []
    unproven = []
    for key in lookups[-1].matches:
        if not all(key in lookup.matches for lookup in lookups):
            continue
        field = key[1]
        has_stayed = all(lookup.matches[key].holds_at(lookup.samples) for lookup in lookups)
        if has_stayed or not all(field in lookup.class_fields for lookup in lookups):
            accepted.append(key)
        elif field in renamed_in_place:
            continue  # `1 - y` can look like the labels in another order.
        elif _chance_of_counts([lookup.fields[field] for lookup in lookups]) <= _MAX_CHANCE:
            accepted.append(key)
        else:
            unproven.append(key)
    return accepted, unproven


def _combine_matches(lookups: Sequence[BatchLookup], keys: list[_Key]) -> tuple[list[np.ndarray], list[_Key]]:
    """For each batch the positions that fit all these matches, and the matches that were used."""
    fits = [np.ones((len(lookup.samples), lookup.size), bool) for lookup in lookups]
    used = []
    for key in keys:
        narrowed = [so_far & lookup.matches[key].fits for so_far, lookup in zip(fits, lookups, strict=True)]
        # A field that contradicts a more reliable one has moved apart from it, as when only the inputs are sorted.
        if all(part.any(1).all() for part in narrowed):
            fits = narrowed
            used.append(key)
    return fits, used


def _likeliest(fits: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """For each sample its own position if that fits, or else the first that does."""
    stays = fits[np.arange(len(samples)), samples]
    return np.where(stays, samples, fits.argmax(1))


def _count_alike(lookup: BatchLookup) -> int:
    """How many items equal the sample in all fields. It does not matter which of them is dropped."""
    items = list(zip(*lookup.fields.values(), strict=True))
    return items.count(items[lookup.samples[0]])


def _chance_of_renaming(lookups: Sequence[BatchLookup], field: str, result: str, positions: list[np.ndarray]) -> float:
    """If each value of the field always has one value in the result, how often chance would do that. Else infinite."""
    names: dict[bytes, bytes] = {}
    chance = 1.0
    for lookup, found in zip(lookups, positions, strict=True):
        rows = lookup.results[result]
        counts = Counter(rows)
        for sample, position in zip(lookup.samples, found, strict=True):
            value = lookup.fields[field][sample]
            if value not in names:
                names[value] = rows[position]
            elif names[value] == rows[position]:
                chance *= counts[rows[position]] / len(rows)
            else:
                return np.inf
    return chance


def _chances_of_shuffle(
    lookups: Sequence[BatchLookup], fields: list[str], result: str, positions: list[np.ndarray]
) -> Iterator[float]:
    """For each field of which the result seems a renamed shuffle, how often chance would make it seem so."""
    renamings = {field: _chance_of_renaming(lookups, field, result, positions) for field in fields}
    if any(chance < 1 for chance in renamings.values()):
        return
    rows = [lookup.results[result] for lookup in lookups]
    for field in fields:
        if renamings[field] == np.inf and _counts([lookup.fields[field] for lookup in lookups]) == _counts(rows):
            yield _chance_of_counts(rows)


def _counts(batches: list[list[bytes]]) -> list[list[int]]:
    """How often the values occur, whatever they are: in each batch, and in all together."""
    together = [value for batch in batches for value in batch]
    return [sorted(Counter(values).values()) for values in [*batches, together]]


def _chance_of_counts(batches: list[list[bytes]]) -> float:
    """About how often unrelated labels would, in every batch, have each value as often as these do."""
    totals = Counter(value for batch in batches for value in batch)
    log_chance = 0.0
    for batch in batches:
        log_chance += lgamma(len(batch) + 1)
        for value, count in Counter(batch).items():
            log_chance += count * log(totals[value] / totals.total()) - lgamma(count + 1)
    return exp(log_chance)


def _chance_of_staying(batches: Iterable[list[bytes]]) -> float:
    """About how often a shuffle would leave all these labels in place."""
    return exp(sum(count * log(count / len(batch)) for batch in batches for count in Counter(batch).values()))
