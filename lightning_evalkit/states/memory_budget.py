"""Keeps several evaluations within one `max_score_bytes`, such as those of a rank's loaders."""

from __future__ import annotations

import weakref
from typing import Any, Protocol


class MemoryUser(Protocol):
    @property
    def stored_bytes(self) -> int: ...

    def free_memory(self) -> None: ...


class MemoryBudget:
    """It learns of its users as they call `enforce`, and does not keep them alive."""

    def __init__(self) -> None:
        self._users: list[weakref.ref[MemoryUser]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryBudget, ()

    def enforce(self, user: MemoryUser, max_bytes: int) -> None:
        """Call this after `user` has grown. While all together take more than `max_bytes`, the largest frees memory."""
        users = [known for reference in self._users if (known := reference()) is not None]
        if user not in users:
            users.append(user)
            self._users = [weakref.ref(known) for known in users]
        # Three steps empty a user: its scores go into histograms, its held batches are counted, and theirs go too.
        # One that fails frees nothing, so the loop needs this end.
        for _ in range(3 * len(users)):
            sizes = [known.stored_bytes for known in users]
            if sum(sizes) <= max_bytes:
                return
            users[sizes.index(max(sizes))].free_memory()
