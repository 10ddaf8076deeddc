"""Calls a sampler's code in a forked process. A copy of the sampler would still draw from a module's own generator."""

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

import torch

_TIMEOUT_SECONDS = 30
_MAX_OPEN_FILES = 2**16


def call_in_fork(function: Callable[[], Any]) -> Any:
    """Its result. None if it fails or hangs, or on a system that cannot fork."""
    reader, writer = Pipe(duplex=False)
    with reader, writer:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # Of threads, which a loader's workers fork too.
                pid = os.fork()
        except (AttributeError, OSError):
            return None
        if not pid:
            try:
                _isolate(writer.fileno())
                writer.send(function())
            finally:
                os.kill(os.getpid(), signal.SIGKILL)  # Any other way out would run the parent's clean-up.
        writer.close()
        try:
            return reader.recv() if reader.poll(_TIMEOUT_SECONDS) else None
        except EOFError:
            return None
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _isolate(own_file: int) -> None:
    """Keep this process from the parent's files, connections, finalizers and threads."""
    gc.disable()
    os.closerange(0, own_file)
    os.closerange(own_file + 1, _MAX_OPEN_FILES)
    sys.stdout = sys.stderr = io.StringIO()
    torch.set_num_threads(1)
