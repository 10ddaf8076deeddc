"""A dict with tensors or storages as keys, which does not keep them alive.

Iterating over torch's `WeakIdKeyDictionary` dereferences its weak references. On torch 2.4 that frees a tensor twice if
another thread is freeing it just then, as gloo's does after `all_gather`. So this class never dereferences a key.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any


class WeakNotes:
    def __init__(self) -> None:
        # By the key's id. The reference only tells us when the key is gone, which is before its id is used again.
        self._entries: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __getitem__(self, key: object) -> Any:
        return self._entries[id(key)][1]

    def __setitem__(self, key: object, note: Any) -> None:
        forget = partial(_forget, weakref.ref(self), id(key))
        self._entries[id(key)] = weakref.ref(key, forget), note

    def get(self, key: object, default: Any = None) -> Any:
        entry = self._entries.get(id(key))
        return default if entry is None else entry[1]

    def discard(self, key: object) -> None:
        self._entries.pop(id(key), None)

    def pop_all(self, is_chosen: Callable[[Any], bool]) -> list[Any]:
        """Remove the chosen notes, and return them."""
        # A copy, because any thread can free a key.
        chosen = {key_id: note for key_id, (_, note) in self._entries.copy().items() if is_chosen(note)}
        return [note for key_id, note in chosen.items() if self._entries.pop(key_id, None)]


def _forget(notes: weakref.ref[WeakNotes], key_id: int, _: object) -> None:
    living = notes()
    if living is not None:
        living._entries.pop(key_id, None)
