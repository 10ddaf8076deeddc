"""Runs writing jobs outside the training thread, in order and one at a time.

Each job gets its own thread, which first waits for the thread before it. So no thread is left when the work is done,
Python waits for the work when it exits, and a forked process inherits no locked queue.
"""

import threading
from collections.abc import Callable

# Each unfinished job holds a report in memory.
_MAX_UNFINISHED_JOBS = 4

# Each training thread has its own list of jobs, which its publishers share.
_thread_state = threading.local()


def _unfinished_threads() -> list[threading.Thread]:
    threads = vars(_thread_state).setdefault("threads", [])
    threads[:] = [thread for thread in threads if thread.is_alive()]
    return threads


def submit(job: Callable[[], None]) -> None:
    """Run `job` after the earlier jobs. This returns at once, unless too many are unfinished."""
    threads = _unfinished_threads()
    if len(threads) >= _MAX_UNFINISHED_JOBS:
        threads[0].join()
    previous = threads[-1:]

    def run() -> None:
        # Remove the reference, or the newest thread would keep all earlier ones in memory.
        while previous:
            previous.pop().join()
        job()

    thread = threading.Thread(target=run, name="evalkit-writer", daemon=False)
    try:
        thread.start()
    except RuntimeError:
        # Python is shutting down, or the system has no thread to spare.
        run()
    else:
        threads.append(thread)


def wait() -> None:
    """Return when all jobs are done."""
    for thread in _unfinished_threads():
        thread.join()
