"""Runs writing jobs outside the training thread, in order and one at a time.

Each job gets its own thread, which first waits for the job before it. So no thread is left when the work is done,
Python waits for the work when it exits, and a forked process inherits no locked queue.
"""

import os
import threading
from collections.abc import Callable

# Each unfinished job holds a report in memory.
_MAX_UNFINISHED_JOBS = 4


class _Job:
    """A function that runs in its own thread, after the previous job."""

    def __init__(self, function: Callable[[], None], previous: "_Job | None") -> None:
        self._function: Callable[[], None] | None = function
        self._previous = previous
        self._process_id = os.getpid()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evalkit-writer", daemon=False)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:
            # Python is shutting down, or the system has no thread to spare.
            self._run()

    def is_unfinished(self) -> bool:
        """A job that a forked process has inherited does not run there, so it does not count."""
        return self._process_id == os.getpid() and not self._done.is_set()

    def wait(self) -> None:
        if self._process_id != os.getpid():
            return
        # `join` alone is not enough. When Ctrl-C interrupts it, Python before 3.13 marks the thread as ended, and
        # then exits in the middle of the thread's work.
        self._done.wait()
        if self._thread.ident is not None:
            self._thread.join()

    def _run(self) -> None:
        try:
            if self._previous is not None:
                self._previous.wait()
            if self._function is not None:
                self._function()
        finally:
            # Or the newest job would keep all earlier jobs and their reports in memory.
            self._previous = None
            self._function = None
            self._done.set()


class JobQueue:
    """The jobs that one training thread has submitted."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []

    def submit(self, function: Callable[[], None]) -> None:
        """Run `function` after the earlier jobs. This returns at once, unless too many are unfinished."""
        unfinished = [job for job in self._jobs if job.is_unfinished()]
        job = _Job(function, previous=unfinished[-1] if unfinished else None)
        job.start()
        self._jobs = [*unfinished, job]
        # Wait only now, so that Ctrl-C during the wait does not lose this job.
        if len(self._jobs) > _MAX_UNFINISHED_JOBS:
            self._jobs[0].wait()

    def wait(self) -> None:
        """Return when all jobs are done. If Ctrl-C interrupts this, the jobs go on and it can be called again."""
        for job in self._jobs:
            job.wait()


_thread_state = threading.local()


def current_queue() -> JobQueue:
    """The queue of the calling thread. All its publishers share it, so they never write at the same time."""
    if not hasattr(_thread_state, "queue"):
        _thread_state.queue = JobQueue()
    return _thread_state.queue
