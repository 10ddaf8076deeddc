"""Writing off the training thread, in order, one job at a time for the whole process."""

import threading
from collections.abc import Callable

# Each waiting job holds a report in memory.
_MOST_WAITING = 4

# A thread for each job, which waits for the one before. So no thread is left when the work is done,
# Python waits for the work at exit, and a forked process sees finished threads and no held lock.
_threads: list[threading.Thread] = []


def submit(job: Callable[[], None]) -> None:
    """Returns at once, unless the writing has fallen behind."""
    _threads[:] = [thread for thread in _threads if thread.is_alive()]
    if len(_threads) >= _MOST_WAITING:
        _threads[0].join()
    previous = _threads[-1:]

    def run() -> None:
        # Popped, or the newest thread would keep all earlier ones alive.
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
        _threads.append(thread)


def wait() -> None:
    for thread in list(_threads):
        thread.join()
