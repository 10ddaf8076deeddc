"""Shows a recorder what the iterators of a `DataLoader` draw, collate and deliver.

The loader and its samplers stay as they are. While any loader has a recorder, the constructor of torch's iterators is
replaced, and hooks the new iterators of those loaders. torchdata's `StatefulDataLoader` builds on the same class.
"""

import gc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_evalkit.internals.samplers import instances_among

# A recorder is a `LoaderRecorder` of `distributed/sampling/recording.py`.
recorders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_torch_init = _BaseDataLoaderIter.__init__
# Set in the process that is about to collate a batch which the recorder wants to inspect.
_inspect_next_batch = False


def recordable_loader(loader: Any) -> Any:
    """The `DataLoader` that makes the batches, also inside Fabric's or Accelerate's. None if there is none."""
    attributes = getattr(loader, "__dict__", {})
    loader = attributes.get("_dataloader", attributes.get("base_dataloader", loader))
    return loader if isinstance(loader, DataLoader) and type(loader).__hash__ is not None else None


def add_recorder(loader: Any, recorder: Any) -> None:
    """From its next pass on, the loader reports to `recorder`."""
    recorders[loader] = recorder
    _BaseDataLoaderIter.__init__ = _init_and_hook  # type: ignore[method-assign, assignment]
    if loader._iterator is not None:
        # Persistent workers are running already, and keep the collate_fn that they have.
        _IteratorHooks.of(loader._iterator, loader)


def remove_owner(owner_id: int) -> None:
    """Remove the recorders that only this owner needed. After the last one, the iterators are torch's again."""
    for loader, recorder in list(recorders.items()):
        recorder.owners.discard(owner_id)
        if not recorder.owners:
            recorders.pop(loader, None)
    if not recorders and _BaseDataLoaderIter.__init__ is _init_and_hook:
        _BaseDataLoaderIter.__init__ = _torch_init  # type: ignore[method-assign]


def _init_and_hook(iterator: Any, loader: Any) -> None:
    recorder = recorders.get(loader) if type(loader).__hash__ is not None else None
    with _starting_pass(recorder):
        _torch_init(iterator, loader)
    if recorder is not None:
        _IteratorHooks.of(iterator, loader).is_at_start = True
        _hook_collate(iterator, recorder)


def _hook_collate(iterator: Any, recorder: Any) -> None:
    if recorder.inspect_collate is not None and not _has_collate_hook(iterator):
        iterator._collate_fn = partial(_collate, iterator._collate_fn, recorder.inspect_collate)


def _has_collate_hook(iterator: Any) -> bool:
    return getattr(iterator._collate_fn, "func", None) is _collate


class RunningPass(NamedTuple):
    """An iterator that was made before its loader had a recorder."""

    iterator: Any
    loader: Any
    num_drawn: int
    num_delivered: int

    def report_to(self, recorded_pass: Any) -> None:
        """Record the rest of the pass."""
        iterator = self.iterator
        recorder = recorders[self.loader]
        _IteratorHooks.of(iterator, self.loader).recorded_pass = recorded_pass
        recorder.latest_pass = recorded_pass
        if hasattr(iterator, "_dataset_fetcher"):  # Workers keep the collate_fn that they have.
            _hook_collate(iterator, recorder)
            iterator._dataset_fetcher.collate_fn = iterator._collate_fn


def running_pass(loader: Any) -> RunningPass | None:
    """None unless the loader has a recorder, and exactly one of its iterators has delivered a batch."""
    loader = recordable_loader(loader)
    if loader is None or loader not in recorders:
        return None
    # A loader keeps no reference to its iterators.
    iterators = instances_among(gc.get_objects(), _BaseDataLoaderIter)
    of_loader = [value for value in iterators if getattr(value, "_index_sampler", None) is loader._index_sampler]
    running = [iterator for iterator in of_loader if getattr(iterator, "_num_yielded", 0)]
    if len(running) != 1:
        return None
    (iterator,) = running
    return RunningPass(iterator, loader, getattr(iterator, "_send_idx", iterator._num_yielded), iterator._num_yielded)


def _starting_pass(recorder: Any) -> AbstractContextManager[None]:
    return nullcontext() if recorder is None else recorder.starting_pass()


class _IteratorHooks:
    """Stands in for three methods of one iterator, and calls each exactly when the iterator would."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        # Weak, because a cycle would keep the workers running.
        self._iterator: Callable[[], Any] = weakref.ref(iterator)
        self._loader = weakref.ref(loader)
        self.is_at_start = False
        self.recorded_pass: Any = None
        iterator._reset = self.reset
        iterator._next_index = self.next_index
        iterator._next_data = self.next_data

    @classmethod
    def of(cls, iterator: Any, loader: Any) -> "_IteratorHooks":
        hooks = getattr(iterator._next_data, "__self__", None)
        return hooks if isinstance(hooks, cls) else cls(iterator, loader)

    def reset(self, *args: Any, **kwargs: Any) -> None:
        self.is_at_start = True
        self.recorded_pass = None
        iterator = self._iterator()
        with _starting_pass(self._recorder()):
            type(iterator)._reset(iterator, *args, **kwargs)

    def next_index(self) -> Any:
        iterator = self._iterator()
        recorder = self._recorder() if self.is_at_start else None
        try:
            with _starting_pass(recorder):
                indices = type(iterator)._next_index(iterator)
        except StopIteration:
            if self.recorded_pass is not None:
                self.recorded_pass.is_complete = True
            raise
        if recorder is not None:
            self.recorded_pass = recorder.new_pass()
        self.is_at_start = False
        wants_inspection = self.recorded_pass is not None and self.recorded_pass.add(indices)
        if not wants_inspection or not _has_collate_hook(iterator):
            return indices
        return _InspectionRequest(indices) if iterator._num_workers else _request_inspection(indices)

    def next_data(self) -> Any:
        iterator = self._iterator()
        # With `in_order=False`, only the workers' list of open tasks shows which batch has arrived.
        open_tasks = set(getattr(iterator, "_task_info", ()))
        batch = type(iterator)._next_data(iterator)
        findings = None
        if isinstance(batch, _InspectedBatch):
            batch, findings = batch
        recorder = self._recorder()
        if recorder is not None and self.recorded_pass is not None:
            finished_tasks = open_tasks.difference(getattr(iterator, "_task_info", ()))
            self.recorded_pass.deliver(min(finished_tasks, default=-1), batch, findings)
            recorder.latest_pass = self.recorded_pass
        return batch

    def _recorder(self) -> Any:
        loader = self._loader()
        return None if loader is None else recorders.get(loader)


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
