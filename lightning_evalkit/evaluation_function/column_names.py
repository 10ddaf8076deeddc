"""Matches the names of a DataFrame's columns to labels, or to the columns of another DataFrame."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from lightning_evalkit.evaluation_function.values import InputValues, Label
from lightning_evalkit.messages import listed

_WHOLE_NUMBER = re.compile(r"[-+]?\d+(\.0*)?")
_BOOLEANS = {"False": False, "True": True, "false": False, "true": True}


def column_names(values: InputValues) -> list[str]:
    """As text. Raises if two are equal."""
    names = [str(name) for name in values.names or ()]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{values.argument} has several columns called {listed(repeated)}. Keep one for each class.")
    return names


def labels_of_columns(names: Sequence[str], labels: Collection[Label]) -> list[Label] | None:
    """The label that each column stands for, if all `labels` have one. "p_cat" and "p_dog" stand for cat and dog."""
    are_text = any(isinstance(label, str) for label in labels)
    for candidate in (names, without_common_parts(names)):
        read = list(candidate) if are_text else as_numbers(candidate)
        if read is not None and set(labels) <= set(read) and len(set(read)) == len(read):
            return list(read)
    return None


def match_columns(names: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """For each of `wanted`, the position in `names` that has it. None unless they match one to one."""
    for ours in (names, without_common_parts(names)):
        for theirs in (wanted, without_common_parts(wanted)):
            if sorted(ours) == sorted(theirs):
                position_of = {name: position for position, name in enumerate(ours)}
                return [position_of[name] for name in theirs]
    plain_names, plain_wanted = ([name.strip().casefold() for name in texts] for texts in (names, wanted))
    has_changed = (plain_names, plain_wanted) != (list(names), list(wanted))
    return match_columns(plain_names, plain_wanted) if has_changed and len(set(plain_names)) == len(names) else None


def shuffled_indices(names: Sequence[str]) -> list[int] | None:
    """For columns such as 2, 0, 1: the position of 0, of 1 and so on. None unless they are indices out of order."""
    numbers = as_numbers(names) or as_numbers(without_common_parts(names)) or []
    indices = list(range(len(names)))
    return [numbers.index(index) for index in indices] if numbers != sorted(numbers) == indices else None


def words_of(name: str) -> list[str]:
    return [word for word in re.split(r"[\W_]+", name.casefold()) if word]


def as_numbers(names: Sequence[str]) -> list[Label] | None:
    """None unless all are whole numbers or booleans, as they are after a round trip through a CSV file."""
    if all(name in _BOOLEANS for name in names):
        return [_BOOLEANS[name] for name in names]
    if all(_WHOLE_NUMBER.fullmatch(name) for name in names):
        return [int(name.partition(".")[0]) for name in names]
    return None


def without_common_parts(names: Sequence[str]) -> list[str]:
    """Without the words that all begin or end with, as in "p_cat", "cat_score", "P(cat)" and "class1"."""
    if len(names) < 2:
        return list(names)
    prefix = _common_start(names)
    suffix = _common_start([name[::-1] for name in names])[::-1]
    if all(re.fullmatch(r"[^\W\d_]+\d+", name) for name in names):
        prefix = prefix.rstrip("0123456789")
    else:
        prefix = re.sub(r"[^_ .:(\[=/-]*$", "", prefix)
    suffix = re.sub(r"^[^_ .:)\]/-]*", "", suffix)
    shortened = [name.removeprefix(prefix).removesuffix(suffix) for name in names]
    return shortened if all(shortened) and len(set(shortened)) == len(names) else list(names)


def _common_start(texts: Sequence[str]) -> str:
    first = min(texts)
    last = max(texts)
    length = next((index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return first[:length]
