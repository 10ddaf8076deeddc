"""Output that cannot be written must not end a run."""

from collections.abc import Callable

from lightning_evalkit.messages import warn


class Failures:
    """Warns once about each kind of output, and tries again the next time."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def attempt(self, what: str, write: Callable[[], object]) -> None:
        try:
            write()
        except Exception as error:
            if what not in self._reported:
                self._reported.add(what)
                warn(
                    f"Could not write {what} ({type(error).__name__}: {error}). The run and its scalars go "
                    "on, and this is not reported again."
                )
