"""Shows a recorder what the iterators of a `DataLoader` draw, collate and deliver.

The loader and its samplers stay as they are. While any loader has a recorder, `DataLoader._get_iterator` is replaced,
and gives the new iterators of those loaders a wrapper around the sampler.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

# A recorder has `new_pass()`, `latest_pass`, `inspect_collate` and `owners`, as in `distributed/sampling/recording.py`.
recorders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_torch_get_iterator = DataLoader._get_iterator
# Set in the process that is about to collate a batch which the recorder wants to inspect.
_inspect_next_batch = False


def recordable_loader(loader: Any) -> Any:
    """The `DataLoader` that makes the batches, also inside Fabric's or Accelerate's. None if it iterates otherwise."""
    attributes = getattr(loader, "__dict__", {})
    loader = attributes.get("_dataloader", attributes.get("base_dataloader", loader))
    get_iterator = getattr(type(loader), "_get_iterator", None)
    if get_iterator in (_torch_get_iterator, _get_recorded_iterator) and type(loader).__hash__ is not None:
        return loader
    return None


def add_recorder(loader: Any, recorder: Any) -> None:
    """From its next pass on, the loader reports to `recorder`."""
    recorders[loader] = recorder
    DataLoader._get_iterator = _get_recorded_iterator  # type: ignore[method-assign, assignment]
    iterator = loader._iterator
    if iterator is not None and not isinstance(iterator._index_sampler, _RecordedSampler):
        # Persistent workers are running already, and keep the collate_fn that they have.
        iterator._index_sampler = _RecordedSampler(loader)
        _report_deliveries(iterator)


def remove_owner(owner_id: int) -> None:
    """Remove the recorders that only this owner needed. After the last one, `DataLoader` is torch's again."""
    for loader, recorder in list(recorders.items()):
        recorder.owners.discard(owner_id)
        if not recorder.owners:
            recorders.pop(loader, None)
    if not recorders and DataLoader._get_iterator is _get_recorded_iterator:
        DataLoader._get_iterator = _torch_get_iterator  # type: ignore[method-assign]


def _get_recorded_iterator(loader: Any) -> Any:
    recorder = recorders.get(loader) if type(loader).__hash__ is not None else None
    if recorder is None:
        return _torch_get_iterator(loader)
    sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    wrappers: dict[str, Any] = {sampler_name: _RecordedSampler(loader)}
    if recorder.inspect_collate is not None:
        wrappers["collate_fn"] = partial(_collate, loader.collate_fn, recorder.inspect_collate)
    originals = {name: vars(loader)[name] for name in wrappers}
    # An iterator takes both from the loader when it is made, and never looks again.
    vars(loader).update(wrappers)
    try:
        iterator = _torch_get_iterator(loader)
    finally:
        vars(loader).update(originals)
    _report_deliveries(iterator)
    return iterator


class _RecordedSampler:
    """Yields what the loader's sampler yields, at the same moments."""

    def __init__(self, loader: Any) -> None:
        self._sampler = loader._index_sampler
        self._has_workers = loader.num_workers > 0
        # Weak, because a cycle would keep the workers running.
        self._loader = weakref.ref(loader)
        self.recorded_pass: Any = None

    def recorder(self) -> Any:
        loader = self._loader()
        return None if loader is None else recorders.get(loader)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._sampler)
        recorder = self.recorder()
        if recorder is None:
            self.recorded_pass = None
            return batches
        self.recorded_pass = recorder.new_pass()
        return _recorded_batches(batches, self.recorded_pass, self._has_workers)


def _recorded_batches(batches: Iterator[Any], recorded_pass: Any, has_workers: bool) -> Iterator[Any]:
    while True:
        try:
            indices = next(batches)
        except StopIteration:
            recorded_pass.is_complete = True
            return
        wants_inspection = recorded_pass.add(indices)
        if not wants_inspection:
            yield indices
        elif has_workers:
            yield _InspectionRequest(indices)
        else:
            yield _request_inspection(indices)


def _request_inspection(indices: Any) -> Any:
    global _inspect_next_batch
    _inspect_next_batch = True
    return indices


class _InspectionRequest:
    """A worker unpickles this as the plain indices, just before it fetches and collates them."""

    def __init__(self, indices: Any) -> None:
        self._indices = indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _request_inspection, (self._indices,)


class _InspectedBatch(NamedTuple):
    """A named tuple, so that `pin_memory` reaches the batch."""

    batch: Any
    findings: Any


def _collate(collate_fn: Callable[[Any], Any], inspect: Callable[..., tuple[Any, Any]], items: Any) -> Any:
    global _inspect_next_batch
    if not _inspect_next_batch:
        return collate_fn(items)
    _inspect_next_batch = False
    return _InspectedBatch(*inspect(collate_fn, items))


def _report_deliveries(iterator: Any) -> None:
    iterator._next_data = partial(_deliver, weakref.ref(iterator))


def _deliver(iterator_ref: Callable[[], Any]) -> Any:
    iterator = iterator_ref()
    # With `in_order=False`, only the workers' list of open tasks shows which batch has arrived.
    open_tasks = set(getattr(iterator, "_task_info", ()))
    batch = type(iterator)._next_data(iterator)
    findings = None
    if isinstance(batch, _InspectedBatch):
        batch, findings = batch
    sampler = iterator._index_sampler
    recorder = sampler.recorder()
    if recorder is not None and sampler.recorded_pass is not None:
        finished_tasks = open_tasks.difference(getattr(iterator, "_task_info", ()))
        sampler.recorded_pass.deliver(min(finished_tasks, default=-1), batch, findings)
        recorder.latest_pass = sampler.recorded_pass
    return batch
