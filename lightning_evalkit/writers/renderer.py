"""A second process for drawing and encoding, which in a thread would take the GIL from training.

It is only ever a shortcut: while it is starting or broken, the same function runs here.
"""

import contextlib
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# Not multiprocessing: it would fork a process that has threads, or import the user's script again.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_GREETING = b"evalkit renderer ready\n"


class Renderer:
    """Serves one thread at a time. Once stopped, it stays so."""

    def __init__(self) -> None:
        self.ready = threading.Event()
        self._process: Any = None
        self._owner = os.getpid()
        self._end: Callable[[], object] | None = None

    def start(self) -> None:
        """Returns at once; the process takes some tenths of a second to get ready.

        Call it on the training thread: `Popen` can block for good if a loader forks its workers meanwhile.
        """
        if self._end is not None or getattr(sys, "frozen", False) or not sys.executable:
            return
        self._end = self.ready.clear
        with contextlib.suppress(OSError, RuntimeError):
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                # Unbuffered pipes have no lock that a fork could copy while it is held.
                bufsize=0,
            )
            self._end = weakref.finalize(self, _end, self._process, self._owner)
            threading.Thread(target=self._await_greeting, daemon=True).start()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function` must do no harm when it runs twice."""
        if self.ready.is_set() and self._owner == os.getpid():
            try:
                _send(self._process.stdin, (function, arguments))
                return _receive(self._process.stdout)
            except Exception:
                self.stop()
        return function(*arguments)

    def stop(self) -> None:
        self.ready.clear()
        if self._end is not None:
            self._end()

    def _await_greeting(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            # Start-up hooks may print before it.
            if any(line.endswith(_GREETING) for line in self._process.stdout):
                self.ready.set()


def serve() -> None:
    """Ends with its parent, or with the first error, which the parent then meets by itself."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    importlib.import_module("lightning_evalkit.writers.publisher")
    replies.write(_GREETING)
    while True:
        function, arguments = _receive(sys.stdin.buffer)
        _send(replies, function(*arguments))


def _send(pipe: Any, message: object) -> None:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    rest = memoryview(len(content).to_bytes(8, "little") + content)
    while rest:
        rest = rest[pipe.write(rest) :]


def _receive(pipe: Any) -> Any:
    return pickle.loads(_read(pipe, int.from_bytes(_read(pipe, 8), "little")))


def _read(pipe: Any, size: int) -> bytearray:
    content = bytearray()
    while len(content) < size:
        if not (part := pipe.read(size - len(content))):
            raise EOFError
        content += part
    return content


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        with process:
            process.kill()
