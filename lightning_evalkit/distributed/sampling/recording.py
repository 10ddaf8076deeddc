"""Records the indices that a loader really yields, and which of them is the sampler's padding."""

import operator
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_evalkit.distributed.sampling.collate_order import CollateFindings, inspect_collate
from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan, plan_of
from lightning_evalkit.distributed.sampling.moved_samples import TensorCopy, copy_tensors
from lightning_evalkit.internals import data_loaders
from lightning_evalkit.internals.samplers import wrapped_sampler_indices

# The padded batch alone can be too small to show that a collate_fn sorts, so the first samples are inspected too.
_FIRST_SAMPLES_INSPECTED = 128


@dataclass(slots=True)
class DrawnBatch:
    """What the sampler drew for one batch. None stands for unknown."""

    size: int | None = None
    indices: np.ndarray | None = None
    # The position of the padding among the indices, if this batch has it.
    padding: int | None = None
    collate_findings: CollateFindings | None = None
    # The batch itself, where the recorder keeps it.
    batch: Any = None
    # Of the padded batch and the first one, as the loader delivered them.
    tensors: list[TensorCopy] | None = None
    # Keys that are no integers. An object may print as its address, which stays its own only while it lives.
    keys: Any = None


class RecordedPass:
    """One pass over a loader."""

    def __init__(self, plan: LoaderPlan, keeps_batches: bool, indices_are_ids: bool) -> None:
        # In the order in which the loader delivered them.
        self.batches: list[DrawnBatch] = []
        # Whether the sampler has ended.
        self.is_complete = False
        self._plan = plan
        self._keeps_batches = keeps_batches
        self._indices_are_ids = indices_are_ids
        self._drawn: list[DrawnBatch] = []
        self._num_samples = 0
        self._looks_for_padding = plan.has_padding
        self._shard: np.ndarray | None = None
        self._members: set[Any] = set()

    @property
    def num_drawn(self) -> int:
        return len(self._drawn)

    def add(self, keys: Any) -> bool:
        """The sampler has yielded a batch. Returns whether to inspect what the collate_fn does with it."""
        plan = self._plan
        drawn = DrawnBatch()
        is_early = max(self._num_samples, len(self._drawn)) < _FIRST_SAMPLES_INSPECTED
        if _is_sequence(keys):
            drawn.indices = as_indices(keys)
        elif plan.prebatched:
            drawn.indices = as_indices([keys])
        if drawn.indices is not None:
            if drawn.indices.dtype.kind != "i":
                drawn.keys = keys
            # A `DistributedSampler` counts a ready-made batch as one sample.
            is_one_item = plan.prebatched and isinstance(plan.sampler, DistributedSampler)
            drawn.size = 1 if is_one_item else len(drawn.indices)
            self._num_samples += drawn.size
            if self._looks_for_padding:
                drawn.padding = self._find_padding(drawn.indices, drawn.size)
        self._drawn.append(drawn)
        return plan.has_padding and plan.has_custom_collate and (is_early or drawn.padding is not None)

    def deliver(self, number: int, batch: Any, findings: CollateFindings | None) -> None:
        """The loader hands out the batch that was drawn as this number. -1 is the last one drawn."""
        drawn = self._drawn[number]
        # A dataset's `__getitems__` need not give the collate_fn one item for each index.
        if findings is not None and len(findings.list_order) == drawn.size:
            drawn.collate_findings = findings
        # The first batch shows whether the caller reorders rows, or the second if the first has the padding.
        is_first = all(earlier.padding is not None for earlier in self.batches[:2])
        if self._keeps_batches and (is_first or drawn.padding is not None):
            drawn.batch = batch
        if drawn.size is not None and (drawn.padding is not None or (is_first and self._indices_are_ids)):
            with suppress(Exception):  # Batches can hold anything.
                drawn.tensors = copy_tensors(batch, drawn.size)
        self.batches.append(drawn)

    def _find_padding(self, indices: np.ndarray, size: int) -> int | None:
        sampler = self._plan.sampler
        if self._plan.batches_follow_sampler:
            return size - 1 if self._num_samples == len(sampler) else None
        if self._shard is None:
            self._shard = _shard_indices(sampler)
            self._members = set(self._shard.tolist())
        if not self._members or not self._members.issuperset(indices.tolist()):
            # The batch sampler does not take its indices from this sampler.
            self._looks_for_padding = False
            return None
        positions = np.flatnonzero(indices == self._shard[-1])
        if not len(positions):
            return None
        self._looks_for_padding = False
        return int(positions[0])


class LoaderRecorder:
    """Serves all that follow one loader. `internals/data_loaders.py` calls it."""

    def __init__(self, plan: LoaderPlan) -> None:
        self.plan = plan
        self.inspect_collate = inspect_collate if plan.has_padding and plan.has_custom_collate else None
        self.keeps_batches = False
        self.indices_are_ids = plan.has_custom_sampler
        # The pass that delivered a batch last.
        self.latest_pass: RecordedPass | None = None
        self.owners: set[int] = set()

    def new_pass(self) -> RecordedPass:
        return RecordedPass(self.plan, self.keeps_batches, self.indices_are_ids)


def start_recording(loader: Any, owner: Any, *, needs_indices: bool = False, needs_batches: bool = False) -> None:
    """Record the loader's coming passes for as long as `owner` lives, unless its plan already says all.

    Args:
        loader: Any iterable. Only a `DataLoader` with a sampler can be recorded.
        owner: The object to give to `stop_recording`.
        needs_indices: Record also torch's own samplers.
        needs_batches: Keep the first batch and the padded one, for a caller that does not see them.
    """
    loader = data_loaders.recordable_loader(loader)
    if loader is None:
        return
    plan = plan_of(loader)
    is_needed = needs_indices or plan.has_padding or plan.has_custom_sampler or plan.sizes is None
    if not (plan.has_sampler and is_needed):
        return
    recorder = data_loaders.recorders.get(loader) or LoaderRecorder(plan)
    recorder.keeps_batches |= needs_batches
    recorder.indices_are_ids |= needs_indices
    if id(owner) not in recorder.owners:
        recorder.owners.add(id(owner))
        weakref.finalize(owner, data_loaders.remove_owner, id(owner))
    data_loaders.add_recorder(loader, recorder)


def stop_recording(owner: Any) -> None:
    data_loaders.remove_owner(id(owner))


def latest_pass(loader: Any) -> RecordedPass | None:
    """The recorded pass that the loader's last batch came from."""
    loader = data_loaders.recordable_loader(loader)
    recorder = None if loader is None else data_loaders.recorders.get(loader)
    return None if recorder is None else recorder.latest_pass


def as_indices(keys: Any) -> np.ndarray:
    """A copy, as integers. A dataset may take keys of any type, and those become text."""
    try:
        return np.fromiter(map(operator.index, keys), np.int64)
    except (TypeError, OverflowError):
        return np.array([str(key.tolist() if isinstance(key, Tensor | np.ndarray) else key) for key in keys])


def _is_sequence(keys: Any) -> bool:
    """Anything else may be used up by reading it."""
    if isinstance(keys, Tensor | np.ndarray):
        return keys.ndim > 0
    return isinstance(keys, list | tuple | range)


def _shard_indices(sampler: Any) -> np.ndarray:
    """This rank's indices by torch's formula, which touches no random stream. The caller verifies them."""
    try:
        positions = list(DistributedSampler.__iter__(sampler))
    except (AttributeError, AssertionError, TypeError):  # A subclass need not have what the formula uses.
        return as_indices([])
    wrapped = wrapped_sampler_indices(sampler.dataset)
    if len(wrapped) > max(positions):
        return as_indices([wrapped[position] for position in positions])
    return as_indices(positions)
