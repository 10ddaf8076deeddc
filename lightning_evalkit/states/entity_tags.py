"""Reads class names such as `B-PER` as the tags of entities."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lightning_evalkit.messages import listed

SCHEMES = ("IOB1", "IOB2", "IOBES")
OUTSIDE = -1
_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?", re.DOTALL)
# BILOU is IOBES with other letters.
_SAME_AS = {"L": "E", "U": "S"}
_SPECIAL_TOKEN = re.compile(r"\[.*\]|<.*>")
# The type of the bare tags B and I.
_UNNAMED_TYPE = "entity"


class Tags(NamedTuple):
    """The arrays have a value for each class, and a last one for the tokens that do not count."""

    type_names: list[str]
    # An index into `type_names`, or OUTSIDE.
    types: np.ndarray
    # "B", "I", "E", "S" or "O".
    prefixes: np.ndarray

    def has_prefix(self, letters: str) -> np.ndarray:
        return (self.prefixes[:, None] == np.array(list(letters))).any(1)

    def uses(self, letter: str) -> bool:
        return bool(self.has_prefix(letter).any())


@lru_cache(8)
def read_tags(class_names: tuple[str, ...], ignored_class: int | None) -> Tags:
    """Raises unless each name is a tag, `O`, a special token such as `[PAD]`, or the class of `ignore_index`."""
    matches = [_TAG.fullmatch(name) for name in class_names]
    if ignored_class is not None and (matches[ignored_class] or class_names[ignored_class] == "O"):
        raise ValueError(
            f"ignore_index={ignored_class} is the tag {class_names[ignored_class]!r}. Entity metrics skip ignored "
            "tokens, so they would join separate entities and miss false ones. Give padding and sub-word tokens a "
            "target of their own, such as -100, and set ignore_index to that."
        )
    unknown = [
        name
        for index, (name, match) in enumerate(zip(class_names, matches, strict=True))
        if not (match or name == "O" or _SPECIAL_TOKEN.fullmatch(name) or index == ignored_class)
    ]
    if unknown or not any(matches):
        raise ValueError(
            "Entity metrics need class_names that are tags, such as 'O', 'B-PER' and 'I-PER', but it has "
            f"{listed(unknown or class_names)}. Give the tags in the order of the classes. A name in brackets, such "
            "as '[PAD]', counts as 'O'."
        )
    type_of_class = [match and (match[2] or _UNNAMED_TYPE) for match in matches]
    type_names = list(dict.fromkeys(filter(None, type_of_class)))
    index_of_type = {name: index for index, name in enumerate(type_names)}
    types = [index_of_type[name] if name else OUTSIDE for name in type_of_class]
    prefixes = [_SAME_AS.get(match[1], match[1]) if match else "O" for match in matches]
    return Tags(type_names, np.array([*types, OUTSIDE]), np.array([*prefixes, "O"]))
