"""Turns a failed write into a warning, because output that cannot be written must not end a run."""

from collections.abc import Callable

from lightning_evalkit.messages import warn


class Failures:
    """Warns once about each output that fails."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def attempt(self, what: str, write: Callable[[], object]) -> None:
        """Call `write`. `what` names the output, and completes the sentence "Could not write ..."."""
        try:
            write()
        except Exception as error:
            if what in self._reported:
                return
            self._reported.add(what)
            warn(
                f"Could not write {what} ({type(error).__name__}: {error}). The run goes on, and its metrics are "
                "still logged. If the error is about a file, check the log folder's permissions and free space. "
                "This warning is shown only once."
            )
