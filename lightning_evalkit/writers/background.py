"""Writing off the training thread, in order, one job at a time."""

import threading
from collections.abc import Callable

# Each waiting job holds a report in memory.
_MOST_WAITING = 4

# A thread for each job, which waits for the one before. So no thread is left when the work is done,
# Python waits for the work at exit, and a forked process sees finished threads and no held lock.
# Each training thread has its own chain, which its publishers share.
_local = threading.local()


def _chain() -> list[threading.Thread]:
    threads = vars(_local).setdefault("threads", [])
    threads[:] = [thread for thread in threads if thread.is_alive()]
    return threads


def submit(job: Callable[[], None]) -> None:
    """Returns at once, unless the writing has fallen behind."""
    threads = _chain()
    if len(threads) >= _MOST_WAITING:
        threads[0].join()
    previous = threads[-1:]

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
        threads.append(thread)


def wait() -> None:
    for thread in _chain():
        thread.join()
