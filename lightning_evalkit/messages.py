"""What warnings and errors have in common."""

import warnings
from collections.abc import Iterable


class EvalWarning(UserWarning):
    """The category of all warnings of this package.

    It says that a number is undefined, approximate or about only a part of the data, or that an output
    was not written.

    Example:
        To make such a warning an error:

        >>> import warnings
        >>> from lightning_evalkit import EvalWarning
        >>> warnings.simplefilter("error", EvalWarning)
    """


def warn(text: str) -> None:
    warnings.warn(text, EvalWarning, stacklevel=3)


def listed(names: Iterable[object], limit: int = 5) -> str:
    """`'a', 'b' and 3 more`: short even at 1,000 classes."""
    everything = list(names)
    shown = ", ".join(map(repr, everything[:limit]))
    if len(everything) > limit:
        return f"{shown} and {len(everything) - limit:,} more"
    return shown


def counted(count: int, noun: str) -> str:
    """`1 sample`, `1,200 samples`."""
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def describe_error(error: BaseException) -> str:
    """`KeyError: 'x'`."""
    return f"{type(error).__name__}: {error}"
