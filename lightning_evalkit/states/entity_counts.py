"""Finds the entities in sequences of tags, and counts them. All tokens of a batch are handled at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.states.base import SumState
from lightning_evalkit.states.by_sample import sample_of_row
from lightning_evalkit.states.entity_tags import OUTSIDE, Tags, read_tags


class _Entities(NamedTuple):
    """Each has a value for each token."""

    # True at the last token of an entity. The other two mean something only there.
    ends: Array
    first_token: Array
    types: Array


@dataclass(frozen=True)
class EntityCounts(SumState):
    """For each entity type: the right, the predicted and the true entities. A formula gets `Counts`."""

    thresholds: Thresholds | None
    # Whether an entity must be well formed, and whether in IOB1. The tags themselves tell IOB2 from IOBES.
    strict: bool
    is_iob1: bool

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        return (3, len(tags_of(input_format).type_names))

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        tags = tags_of(input_format)
        library = arrays.library(batch.target)
        predicted_tags = input_format.task.predict(batch, self.thresholds, score_type)
        sequences = [arrays.cast(part.reshape(-1), "int64") for part in (batch.target, predicted_tags)]
        samples = sample_of_row(batch)
        weights = batch.weights
        if batch.valid is not None:
            valid = batch.valid.reshape(-1)
            order = _counted_tokens_first(valid)
            outside_tag = len(tags.types) - 1
            sequences = [library.where(valid, sequence, outside_tag)[order] for sequence in sequences]
            samples = samples[order]
            weights = None if weights is None else weights[order]

        in_same_sample = samples == _previous(samples, -1)
        true, predicted = (self._find(sequence, in_same_sample, tags) for sequence in sequences)
        same_tokens = true.ends & predicted.ends & (true.first_token == predicted.first_token)
        right = true._replace(ends=same_tokens & (true.types == predicted.types))
        for row, entities in enumerate((right, predicted, true)):
            amounts = entities.ends if weights is None else entities.ends * weights[entities.first_token]
            arrays.index_add(total[row], entities.types.clip(0), amounts)

    def read(self, total: np.ndarray, input_format: InputFormat) -> Counts:
        right, predicted, true = np.moveaxis(total.astype(float), -2, 0)
        return Counts.from_totals(right, predicted, true, total=predicted + true - right)

    def _find(self, sequence: Array, in_same_sample: Array, tags: Tags) -> _Entities:
        """By conlleval's rules, an I or an E continues a B or an I of its type, and any other tag starts anew."""

        def has_prefix(letters: str) -> Array:
            return arrays.to_device_of(tags.has_prefix(letters), sequence)[sequence]

        types = arrays.to_device_of(tags.types, sequence)[sequence]
        follows_own_type = in_same_sample & (types == _previous(types, OUTSIDE))
        is_inside = types != OUTSIDE
        if self.is_iob1:
            # There a B only parts two entities of one type. As in seqeval, a stray B is no entity, nor is a lone
            # B before a stray one.
            is_begin = has_prefix("B")
            is_stray = is_begin & ~follows_own_type
            is_inside = is_inside & ~is_stray & ~(is_begin & _next(is_stray & in_same_sample))
        is_open = is_inside & has_prefix("BI")
        continues = has_prefix("IE") & follows_own_type & _previous(is_open, False)
        ends = is_inside & ~_next(continues)
        first_token = _latest_position(is_inside & ~continues)

        if self.strict and not self.is_iob1:
            if tags.uses("B"):
                ends = ends & has_prefix("BS")[first_token]
            if tags.uses("E"):
                ends = ends & has_prefix("ES")
        return _Entities(ends, first_token, types)


def tags_of(input_format: InputFormat) -> Tags:
    """Raises if the class names are no tags."""
    return read_tags(tuple(input_format.class_names()), input_format.ignored_class)


def _counted_tokens_first(valid: Array) -> Array:
    """An order of the tokens in which those that count are neighbours. Selecting them would wait for the device."""
    is_skipped = arrays.cast(~valid, "uint8")
    return is_skipped.argsort(kind="stable") if arrays.is_numpy(valid) else is_skipped.argsort(stable=True)


def _previous(values: Array, first: int) -> Array:
    library = arrays.library(values)
    return library.concatenate([library.full_like(values[:1], first), values[:-1]])


def _next(flags: Array) -> Array:
    library = arrays.library(flags)
    return library.concatenate([flags[1:], library.zeros_like(flags[:1])])


def _latest_position(flags: Array) -> Array:
    """For each place, that of the last True up to there, or 0 if there is none."""
    num_so_far = flags.cumsum(0)
    positions = arrays.zeros((len(flags) + 1,), "int64", flags)
    arrays.index_add(positions, num_so_far, flags * arrays.arange(len(flags), flags))
    return positions[num_so_far]
