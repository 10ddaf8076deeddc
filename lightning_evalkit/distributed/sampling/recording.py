"""Records the indices that a loader really yields, and which of them is the sampler's padding."""

import operator
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_evalkit.batches.sample_lookup import FieldCopy, copy_items, copy_rows
from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan, plan_of
from lightning_evalkit.internals import data_loaders
from lightning_evalkit.internals.samplers import noting_shard, wrapped_sampler_indices

# The padded batch alone can be too small to show that rows move, so the first samples of a pass are copied too.
_FIRST_SAMPLES_COPIED = 128
_FIRST_BATCHES_COPIED = 8
_FIRST_BATCHES_OF_CUSTOM_COLLATE = 32


@dataclass(slots=True)
class DrawnBatch:
    """What the sampler drew for one batch. None stands for unknown."""

    size: int | None = None
    indices: np.ndarray | None = None
    # The position of the padding among the indices, if this batch has it.
    padding: int | None = None
    # Set where the sampler's own code may have put the padding anywhere, and the last sample is taken for it.
    padding_is_guess: bool = False
    # Set where the batch was missed, and a copy of the sampler has yielded this in its place.
    is_redrawn: bool = False
    # Some values of each sample, by field, from before anything could reorder them.
    needs_copies: bool = False
    copies: dict[str, FieldCopy] | None = None
    # If those are of a custom collate_fn's items: the position at which each was drawn. It may sort its list in place.
    item_order: list[int] | None = None
    # The batch itself, where the recorder keeps it.
    batch: Any = None
    # Keys that are no integers. An object may print as its address, which stays its own only while it lives.
    keys: Any = None


class RecordedPass:
    """One pass over a loader. `shard` is what its `DistributedSampler` subclass gave the batch sampler, if known."""

    def __init__(
        self, plan: LoaderPlan, shard: Sequence[Any] = (), keeps_batches: bool = False, needs_indices: bool = False
    ) -> None:
        # In the order in which the loader delivered them.
        self.batches: list[DrawnBatch] = []
        # Whether the sampler has ended.
        self.is_complete = False
        self._plan = plan
        self._keeps_batches = keeps_batches
        indices_are_ids = needs_indices or (plan.has_custom_sampler and plan.indices_can_be_ids)
        self._copies_first_batches = plan.has_padding or indices_are_ids
        self._drawn: list[DrawnBatch] = []
        self._num_samples = 0
        self._looks_for_padding = plan.has_padding
        # This rank's indices, of which the last is the padding. None once the sampler has yielded others.
        self._shard: set[Any] | None = None
        self._padding_index: Any = None
        self._has_own_shard = False
        if plan.has_padding and not plan.is_sharded:
            by_formula = _shard_indices(plan).tolist()
            observed = [] if plan.batches_follow_sampler else as_indices(shard).tolist()
            self._has_own_shard = bool(observed) and set(observed) != set(by_formula)
            indices = observed if self._has_own_shard else by_formula
            self._shard = set(indices)
            self._padding_index = indices[-1] if indices else None

    @property
    def num_drawn(self) -> int:
        return len(self._drawn)

    def add(self, keys: Any) -> bool:
        """The sampler has yielded a batch. Returns whether to copy the items that the collate_fn gets for it."""
        plan = self._plan
        drawn = DrawnBatch()
        max_batches = _FIRST_BATCHES_OF_CUSTOM_COLLATE if plan.has_custom_collate else _FIRST_BATCHES_COPIED
        is_early = self._num_samples < _FIRST_SAMPLES_COPIED and len(self._drawn) < max_batches
        self._drawn.append(drawn)
        if not (is_sequence(keys) or plan.prebatched):
            return False
        drawn.indices = as_indices(keys if is_sequence(keys) else [keys])
        if drawn.indices.dtype.kind != "i":
            drawn.keys = keys
        # A `DistributedSampler` counts a ready-made batch as one sample.
        is_one_item = plan.prebatched and isinstance(plan.sampler, DistributedSampler)
        drawn.size = 1 if is_one_item else len(drawn.indices)
        self._num_samples += drawn.size
        if self._looks_for_padding:
            self._mark_padding(drawn)
        drawn.needs_copies = drawn.size > 1 and (drawn.padding is not None or (is_early and self._copies_first_batches))
        return drawn.needs_copies and plan.has_custom_collate

    def deliver(self, number: int, batch: Any, items: "_ItemCopies | None") -> None:
        """The loader hands out the batch that was drawn as this number. -1 is the last one drawn."""
        drawn = self._drawn[number]
        # A dataset's `__getitems__` need not give the collate_fn one item for each index.
        if items is not None and items.fields and len(items.order) == drawn.size:
            drawn.copies = items.fields
            drawn.item_order = items.order
        elif drawn.needs_copies and drawn.size:
            with suppress(Exception):  # Batches can hold anything.
                drawn.copies = copy_rows(batch, drawn.size)
        if self._keeps_batches and (drawn.needs_copies or not self.batches):
            drawn.batch = batch
        self.batches.append(drawn)
        # By now the caller is done with that batch, unless it prefetches.
        if len(self.batches) > 2 and self.batches[-3].padding is None:
            self.batches[-3].batch = None

    def _check_shard(self, indices: list[Any]) -> None:
        if self._shard is not None and not self._shard.issuperset(indices):
            self._shard = None

    def _mark_padding(self, drawn: DrawnBatch) -> None:
        assert drawn.indices is not None and drawn.size is not None
        indices = drawn.indices.tolist()
        self._check_shard(indices)
        if self._shard is not None:
            # The sampler or the batch sampler has its own order of the shard.
            if self._padding_index in indices:
                drawn.padding = min(indices.index(self._padding_index), drawn.size - 1)
                drawn.padding_is_guess = self._has_own_shard
        elif self._plan.batches_follow_sampler and self._num_samples == self._plan.sampler_length:
            drawn.padding_is_guess = self._plan.may_pad_anywhere
            if not (drawn.padding_is_guess and self._indices_ascend()):
                drawn.padding = drawn.size - 1
        self._looks_for_padding = drawn.padding is None

    def _indices_ascend(self) -> bool:
        """Then the last is no padding, which would start over."""
        indices = np.concatenate([drawn.indices for drawn in self._drawn if drawn.indices is not None])
        return len(indices) > 2 and bool((indices[1:] > indices[:-1]).all())


@dataclass(frozen=True)
class _ItemCopies:
    fields: dict[str, FieldCopy]
    order: list[int]


def _copy_and_collate(collate_fn: Callable[[Any], Any], items: Any) -> tuple[Any, _ItemCopies | None]:
    """Calls `collate_fn` once, on the items as they are. Items can be anything, so the copying may fail."""
    before = list(items) if type(items) is list else []
    fields = {}
    with suppress(Exception):
        fields = copy_items(before)
    batch = collate_fn(items)
    order = list(range(len(before)))
    if before and sorted(map(id, before)) == sorted(map(id, items)):
        positions: dict[int, list[int]] = {}
        for position, item in enumerate(before):
            positions.setdefault(id(item), []).append(position)
        order = [positions[id(item)].pop(0) for item in items]
    return batch, _ItemCopies({path: field.in_order(order) for path, field in fields.items()}, order)


class LoaderRecorder:
    """Serves all that follow one loader. `internals/data_loaders.py` calls it."""

    def __init__(self, loader: Any, plan: LoaderPlan) -> None:
        self._loader = weakref.ref(loader)
        # Lightning's wrapper shows whether it pads only once it is iterated.
        may_pad = plan.has_padding or (plan.has_custom_sampler and isinstance(plan.sampler, DistributedSampler))
        self.inspect_collate = _copy_and_collate if may_pad and plan.has_custom_collate else None
        self._hidden_sampler = plan.sampler if plan.may_pad_anywhere and not plan.batches_follow_sampler else None
        self._shard: list[Any] = []
        self.keeps_batches = False
        self.needs_indices = False
        # The pass that delivered a batch last.
        self.latest_pass: RecordedPass | None = None
        self.owners: set[int] = set()

    def starting_pass(self) -> AbstractContextManager[None]:
        """Around the calls in which a batch sampler may begin to iterate its sampler."""
        return nullcontext() if self._hidden_sampler is None else noting_shard(self._hidden_sampler, self._shard)

    def new_pass(self) -> RecordedPass:
        return RecordedPass(plan_of(self._loader()), self._shard, self.keeps_batches, self.needs_indices)


def start_recording(loader: Any, owner: Any, *, needs_indices: bool = False, needs_batches: bool = False) -> None:
    """Record the loader's coming passes for as long as `owner` lives, unless its plan already says all.

    Args:
        loader: Any iterable. Only a `DataLoader` with a sampler can be recorded.
        owner: The object to give to `stop_recording`.
        needs_indices: Record also torch's own samplers.
        needs_batches: Keep the first batches and the padded one, for a caller that does not see them.
    """
    loader = data_loaders.recordable_loader(loader)
    if loader is None:
        return
    plan = plan_of(loader)
    is_needed = needs_indices or plan.has_padding or plan.has_custom_sampler or plan.sizes is None
    is_needed |= needs_batches and plan.may_reorder_unseen  # The first batch confirms another rank's padding.
    if not (plan.has_sampler and is_needed):
        return
    recorder = data_loaders.recorders.get(loader) or LoaderRecorder(loader, plan)
    recorder.keeps_batches |= needs_batches
    recorder.needs_indices |= needs_indices
    if needs_indices and plan.has_custom_collate:  # The indices name the rows only if it keeps their order.
        recorder.inspect_collate = _copy_and_collate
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


def planned_batches(plan: LoaderPlan) -> list[DrawnBatch]:
    """The sizes and the padding by torch's formula, for a pass that is not recorded. Empty if they are unknown."""
    sizes = plan.sizes or []
    batches = [DrawnBatch(size) for size in sizes]
    if plan.has_padding and sum(sizes) == plan.sampler_length:
        batches[-1].padding = sizes[-1] - 1
    return batches


def as_indices(keys: Any) -> np.ndarray:
    """A copy, as integers. A dataset may take keys of any type, and those become text."""
    try:
        return np.fromiter(map(operator.index, keys), np.int64)
    except (TypeError, OverflowError):
        return np.array([str(key.tolist() if isinstance(key, Tensor | np.ndarray) else key) for key in keys])


def is_sequence(keys: Any) -> bool:
    """Anything else may be used up by reading it."""
    if isinstance(keys, Tensor | np.ndarray):
        return keys.ndim > 0
    return isinstance(keys, list | tuple | range)


def _shard_indices(plan: LoaderPlan) -> np.ndarray:
    """This rank's indices by torch's formula. The user's sampler is not called, and no random stream is touched."""
    sampler = plan.sampler
    try:
        options = {name: getattr(sampler, name) for name in ("num_replicas", "rank", "shuffle", "seed", "drop_last")}
        stock: Any = DistributedSampler(range(plan.expected_samples or 0), **options)  # type: ignore[arg-type]
        stock.set_epoch(sampler.epoch)
        positions = list(stock)
    except (AttributeError, TypeError, ValueError):  # A subclass need not have what the formula uses.
        return as_indices([])
    wrapped = wrapped_sampler_indices(sampler.dataset)
    if len(wrapped) > max(positions):
        return as_indices([wrapped[position] for position in positions])
    return as_indices(positions)
