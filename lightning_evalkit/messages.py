"""What warnings and errors have in common."""

import warnings
from collections.abc import Iterable


class EvalWarning(UserWarning):
    """A number is undefined, approximate or covers only part of the data, or an output was not written."""


def warn(text: str) -> None:
    warnings.warn(text, EvalWarning, stacklevel=3)


def listed(names: Iterable[object], most: int = 5) -> str:
    """`'a', 'b' and 3 more`: short even at 1,000 classes."""
    everything = list(names)
    rest = f" and {len(everything) - most:,} more" if len(everything) > most else ""
    return ", ".join(map(repr, everything[:most])) + rest


def counted(count: int, noun: str) -> str:
    """`1 sample`, `1,200 samples`."""
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"
