"""The batches that are kept whole until the pass ends, and the two ways to free their memory without waiting."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.states.batch_file import BatchFile
from lightning_evalkit.states.host_copy import HostCopy
from lightning_evalkit.states.sample_ids import CountedIds, SampleIds
from lightning_evalkit.states.slices import distinct_values


class _Leaving(NamedTuple):
    """A batch on its way from its device to the file."""

    fields: HostCopy
    nbytes: int


class HeldBatches:
    """In the order of their arrival: first those on disk, then those on their way there, then those in memory."""

    def __init__(self) -> None:
        # The size of those that are not on disk.
        self.bytes_in_memory = 0
        self.bytes_on_disk = 0
        self.score_bytes_on_disk = 0
        self._batches: deque[Batch] = deque()
        # For the first of `_batches`, what it takes to count them: their ids and groups on the host.
        self._ids_and_groups: deque[HostCopy] = deque()
        self._leaving: deque[_Leaving] = deque()
        self._file: BatchFile | None = None
        self._disk_has_failed = False
        # Where batches from the file go. Their ids and groups are kept here, so that the file is read only once.
        self._device = arrays.CPU
        self._ids_on_disk: list[SampleIds] = []
        self._group_values_on_disk: dict[str, set[str]] = defaultdict(set)

    def __len__(self) -> int:
        return len(self._file or ()) + len(self._leaving) + len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        """This waits for batches on their way to the disk."""
        for batch in self._file or ():
            yield batch.to(self._device)
        yield from self.in_memory()

    def __getstate__(self) -> dict[str, Any]:
        """A file cannot be pickled, so a copy starts with all batches in memory."""
        in_memory = HeldBatches()
        for batch in self._file or ():
            in_memory.append(batch)
        for batch in self.in_memory():
            in_memory.append(batch)
        return vars(in_memory)

    def append(self, batch: Batch) -> None:
        self._batches.append(batch)
        self.bytes_in_memory += batch.nbytes

    def in_memory(self) -> Iterator[Batch]:
        for leaving in self._leaving:
            yield Batch(**leaving.fields.result())
        yield from self._batches

    def sample_ids(self) -> list[SampleIds]:
        """For batches with ids."""
        return [*self._ids_on_disk, *map(SampleIds.of, self.in_memory())]

    def group_values(self, name: str) -> set[str]:
        """The distinct values of a group. This waits for the device."""
        in_memory = (distinct_values(arrays.to_numpy(batch.groups[name])) for batch in self.in_memory())
        return self._group_values_on_disk[name].union(*in_memory)

    def move(self, device: torch.device) -> None:
        self._device = device
        self._hold_anew([batch.to(device) for batch in self.in_memory()])

    def wait_for_copies(self) -> None:
        """Afterwards `write_to_disk` and `pop_for_counting` take all batches that they have begun to copy."""
        for copy in (*self._ids_and_groups, *(leaving.fields for leaving in self._leaving)):
            copy.result()

    def write_to_disk(self) -> bool:
        """Write those that have reached the host, and begin to copy the others. False if the disk takes no more."""
        if self._disk_has_failed:
            return False
        self._ids_and_groups.clear()
        while self._batches:
            batch = self._batches[0]
            self._device = arrays.device_of(batch.target)
            self._leaving.append(_Leaving(HostCopy(vars(batch)), batch.nbytes))
            self._batches.popleft()
        try:
            while self._leaving and self._leaving[0].fields.is_done():
                self._write(Batch(**self._leaving[0].fields.result()))
                self.bytes_in_memory -= self._leaving.popleft().nbytes
        except OSError:
            self._disk_has_failed = True
            self._hold_anew(list(self.in_memory()))
        return not self._disk_has_failed

    def pop_for_counting(self, counted_ids: CountedIds) -> Iterator[Batch]:
        """Take out those whose ids and groups have reached the host, and begin to copy those of the others.

        They come with their groups on the host, and without the samples whose id this rank has counted before.
        """
        if self._leaving:
            self._hold_anew(list(self.in_memory()))
        for batch in islice(self._batches, len(self._ids_and_groups), None):
            ids = {} if batch.ids is None else SampleIds.of(batch)._asdict()
            self._ids_and_groups.append(HostCopy({"ids": ids, "groups": batch.groups}))
        arrived = [copy.result() for copy in takewhile(HostCopy.is_done, self._ids_and_groups)]
        sample_ids = [SampleIds(**values["ids"]) for values in arrived if values["ids"]]
        is_new = counted_ids.add(SampleIds.concatenate(sample_ids)) if sample_ids else None

        start = 0
        for values in arrived:
            self._ids_and_groups.popleft()
            self.bytes_in_memory -= self._batches[0].nbytes
            batch = replace(self._batches.popleft(), groups=values["groups"])
            keep = None if is_new is None else is_new[start : start + batch.num_samples]
            start += batch.num_samples
            if keep is None or keep.all():
                yield batch
            elif keep.any():
                yield batch.take(np.flatnonzero(keep))

    def _write(self, batch: Batch) -> None:
        if self._file is None:
            self._file = BatchFile()
        self._file.append(batch)
        self.bytes_on_disk += batch.nbytes
        self.score_bytes_on_disk += 0 if batch.scores is None else batch.scores.nbytes
        if batch.ids is not None:
            self._ids_on_disk.append(SampleIds.of(batch))
        for name, values in batch.groups.items():
            self._group_values_on_disk[name] |= distinct_values(values)

    def _hold_anew(self, batches: list[Batch]) -> None:
        """They take the place of all that are not on disk."""
        self._leaving.clear()
        self._ids_and_groups.clear()
        self._batches = deque(batches)
        self.bytes_in_memory = sum(batch.nbytes for batch in batches)
