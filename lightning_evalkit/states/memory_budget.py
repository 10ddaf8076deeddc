"""Keeps several evaluations within one `max_score_bytes`, such as those of a rank's loaders."""

from __future__ import annotations

import weakref
from typing import Any, Protocol


class MemoryUser(Protocol):
    # Whether its results matter less than the others', as those of training do.
    frees_memory_first: bool

    @property
    def stored_bytes(self) -> int: ...

    def free_memory(self, excess_bytes: int) -> None: ...


class MemoryBudget:
    """It learns of its users as they call `enforce`, and does not keep them alive."""

    def __init__(self) -> None:
        self._users: list[weakref.ref[MemoryUser]] = []
        # These have lost their intervals or their exact ranks already, so the others should keep theirs.
        self._have_freed: weakref.WeakSet[MemoryUser] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryBudget, ()

    def enforce(self, user: MemoryUser, max_bytes: int) -> None:
        """Call this after `user` has grown. While all together take more than `max_bytes`, one of them frees memory."""
        users = self._living_users()
        if user not in users:
            users.append(user)
            self._users = [weakref.ref(known) for known in users]
        # Three steps empty a user: its scores go into histograms, its held batches are counted, and theirs go too.
        # One that fails, or whose copy to the host is still under way, frees nothing, so the loop needs this end.
        for _ in range(3 * len(users)):
            sizes = {known: known.stored_bytes for known in users}
            excess_bytes = sum(sizes.values()) - max_bytes
            if excess_bytes <= 0:
                return
            chosen = self._choose(sizes, max_bytes)
            self._have_freed.add(chosen)
            chosen.free_memory(excess_bytes)

    def bytes_of_others(self, user: MemoryUser) -> int:
        return sum(known.stored_bytes for known in self._living_users() if known is not user)

    def _living_users(self) -> list[MemoryUser]:
        return [known for reference in self._users if (known := reference()) is not None]

    def _choose(self, sizes: dict[MemoryUser, int], max_bytes: int) -> MemoryUser:
        """The one that loses least."""

        def priority(user: MemoryUser) -> tuple[bool, bool, bool, int]:
            return sizes[user] > max_bytes, user.frees_memory_first, user in self._have_freed, sizes[user]

        return max((user for user in sizes if sizes[user]), key=priority)
