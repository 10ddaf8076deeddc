"""Gathers from the ranks what intervals need of their samples, and no more.

The bootstrap needs the samples whole. The jackknife needs no scores: for count metrics it takes the predicted labels,
and for AUROC one number a sample, which each rank finds for its own samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis.auroc_jackknife import AurocJackknife
from lightning_evalkit.analysis.clusters import with_numbered_units
from lightning_evalkit.analysis.jackknife import uses_jackknife
from lightning_evalkit.arrays import Array
from lightning_evalkit.distributed.ranks import Ranks, raise_on_all_ranks
from lightning_evalkit.distributed.result import MergedState, SyncResult
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.messages import describe_error
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.interval_methods import RESAMPLE_SAMPLES, interval_method
from lightning_evalkit.progress import progress
from lightning_evalkit.states.counts import ClassCounts
from lightning_evalkit.states.slices import SliceKey


class SliceInputs(NamedTuple):
    """Of the whole dataset or one slice."""

    # None unless a metric needs the bootstrap.
    samples: Batch | None
    # For each state of the jackknife's count metrics, the samples with its predicted labels in place of the scores.
    labels: dict[ClassCounts, Batch]
    # By the metric's name, its value without each sample.
    aurocs: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class _RankInputs:
    """What one rank sends. A rank without samples has empty lists."""

    error: str | None = None
    samples: list[Batch] = field(default_factory=list)
    labels: dict[ClassCounts, list[_PackedLabels]] = field(default_factory=dict)
    aurocs: dict[SliceKey, dict[str, list[np.ndarray]]] = field(default_factory=dict)


class IntervalInputs:
    """Of all ranks together."""

    def __init__(self, by_rank: Sequence[_RankInputs]) -> None:
        batches = [batch for rank in by_rank for batch in rank.samples]
        self._samples = _Slices(with_numbered_units(Batch.concatenate(batches))) if batches else None
        self._labels = {}
        for state in by_rank[0].labels:
            unpacked = [packed.unpack() for rank in by_rank for packed in rank.labels[state]]
            self._labels[state] = _Slices(Batch.concatenate(unpacked))
        self._aurocs = [rank.aurocs for rank in by_rank]

    def of_slice(self, key: SliceKey) -> SliceInputs:
        aurocs = {}
        for name in self._aurocs[0].get(key, {}):
            aurocs[name] = np.concatenate([values for rank in self._aurocs for values in rank[key][name]])
        samples = None if self._samples is None else self._samples.take(key)
        return SliceInputs(samples, {state: labels.take(key) for state, labels in self._labels.items()}, aurocs)


def gather_interval_inputs(synced: SyncResult, metrics: Mapping[str, Metric]) -> IntervalInputs | None:
    """None if the samples were not kept, or no interval can use them. Every rank must call it."""
    if synced.uses_histograms or synced.hides_dependence:
        return None
    if synced.samples is not None:
        batches, ranks = [synced.samples], Ranks.alone()
    elif synced.own_samples is not None:
        batches, ranks = synced.own_samples, synced.ranks
    else:
        return None
    try:
        own = _collect(batches, synced, metrics)
    except Exception as error:
        if ranks.size == 1:
            raise
        own = _RankInputs(f"Preparing the intervals failed with {describe_error(error)}. Set intervals=None.")
    by_rank = ranks.gather(own)
    raise_on_all_ranks([rank.error for rank in by_rank])
    return IntervalInputs(by_rank)


def _collect(batches: list[Batch], synced: SyncResult, metrics: Mapping[str, Metric]) -> _RankInputs:
    input_format = synced.whole.input_format
    slices = [_Slices(batch) for batch in batches]
    needs_bootstrap = False
    labels: dict[ClassCounts, list[_PackedLabels]] = {}
    aurocs: dict[SliceKey, dict[str, list[np.ndarray]]] = {}
    for key, merged in synced.parts().items():
        for name, metric in _resampled_metrics(metrics, merged, synced.multi_row):
            state = metric.required_states(input_format)[0]
            if not uses_jackknife(metric, input_format):
                needs_bootstrap = True
            elif not isinstance(state, ClassCounts):
                aurocs.setdefault(key, {})[name] = _aurocs_without_each(metric, merged, slices, key)
            elif state not in labels:
                labels[state] = [_PackedLabels(batch, state, merged) for batch in batches]
    return _RankInputs(None, batches if needs_bootstrap else [], labels, aurocs)


def _resampled_metrics(
    metrics: Mapping[str, Metric], merged: MergedState, multi_row: bool
) -> Iterator[tuple[str, Metric]]:
    """Those whose interval needs the samples."""
    for name, metric in metrics.items():
        if interval_method(metric, merged.input_format, multi_row, merged.states) == RESAMPLE_SAMPLES:
            yield name, metric


def _aurocs_without_each(metric: Metric, merged: MergedState, slices: list[_Slices], key: SliceKey) -> list[np.ndarray]:
    average = metric.average_for(merged.input_format.task)
    if average is None:  # There is no single value, and so no interval.
        return [np.empty(0)]
    jackknife = AurocJackknife(merged, average)
    parts = (batch.take(key) for batch in progress(slices, len(slices), "Jackknife"))
    return [jackknife.values(part) for part in parts if part.num_samples]


class _Slices:
    """Takes one slice of a batch at a time."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        # By group: the index of each value, and that of each sample's value.
        self._groups: dict[str, tuple[dict[str, int], np.ndarray]] = {}

    def take(self, key: SliceKey) -> Batch:
        if key is None:
            return self._batch
        group, value = key
        if group not in self._groups:
            values, of_sample = np.unique(self._batch.groups[group], return_inverse=True)
            self._groups[group] = {str(each): index for index, each in enumerate(values.tolist())}, of_sample
        indices, of_sample = self._groups[group]
        return self._batch.take(np.flatnonzero(of_sample == indices.get(value, -1)))


class _PackedLabels:
    """A batch with predicted labels in place of its scores. Each flag of a multilabel task takes one bit."""

    def __init__(self, batch: Batch, state: ClassCounts, merged: MergedState) -> None:
        predicted = state.predict(batch, merged.input_format, merged.score_type)
        labels = replace(batch, scores=None, predicted=predicted, ids=None)
        self._num_labels = labels.target.shape[1] if labels.target.ndim == 2 else None
        if self._num_labels is not None:
            labels = _map_flags(labels, partial(np.packbits, axis=1))
        self._labels = labels

    def unpack(self) -> Batch:
        if self._num_labels is None:
            return self._labels
        return _map_flags(self._labels, lambda bits: np.unpackbits(bits, 1, self._num_labels).view(bool))


def _map_flags(labels: Batch, function: Callable[[Array], Array]) -> Batch:
    valid = None if labels.valid is None else function(labels.valid)
    return replace(labels, target=function(labels.target), predicted=function(labels.predicted), valid=valid)
