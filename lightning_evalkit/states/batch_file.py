"""A temporary file of batches. It has no name, so it goes with its process, however that ends."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import IO

from lightning_evalkit.inputs.batch import Batch

# Of the disk's free space at the start. The rest is left for checkpoints and other programs.
_SHARE_TO_LEAVE = 0.5


class BatchFile:
    """For batches on the CPU. Making one raises an `OSError` if no temporary folder can be written to."""

    def __init__(self) -> None:
        self._folder = tempfile.gettempdir()
        self._bytes_to_leave = shutil.disk_usage(self._folder).free * _SHARE_TO_LEAVE
        # Without a buffer, which after a failed write would try again at every read.
        self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        self._process = os.getpid()
        self._bounds = [0]
        weakref.finalize(self, _discard, self._file, self._process)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[Batch]:
        for start, stop in pairwise(self._bounds):
            self._seek(start)
            yield pickle.loads(self._read(stop - start))

    def append(self, batch: Batch) -> None:
        """If this raises an `OSError`, the earlier batches can still be read."""
        if shutil.disk_usage(self._folder).free - batch.nbytes < self._bytes_to_leave:
            raise OSError(f"{self._folder} has too little free space")
        self._seek(self._bounds[-1])
        unwritten = memoryview(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        self._bounds.append(self._file.tell())

    def _read(self, size: int) -> bytes:
        """One call reads at most 2 GB."""
        content = b""
        while len(content) < size and (part := self._file.read(size - len(content))):
            content += part
        return content

    def _seek(self, position: int) -> None:
        # Forked processes share the position in the file.
        if os.getpid() != self._process:
            raise OSError("These predictions are in a temporary file of another process. Call reset() after a fork.")
        self._file.seek(position)


def _discard(file: IO[bytes], process: int) -> None:
    with suppress(OSError), file:
        # A DataLoader's forked workers keep the file open, and its space would stay taken.
        if os.getpid() == process:
            file.truncate(0)
