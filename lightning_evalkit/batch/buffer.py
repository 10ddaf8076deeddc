"""Collects small batches into one block: a pass over a block costs little more than one over a batch."""

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batch.reader import Rows

# Scores in a block. It stays in the CPU's cache while the checks and states pass over it.
BLOCK = 2**17


class Buffer:
    """Copies rows of one form and type, on their device."""

    def __init__(self, like: Rows) -> None:
        self.key = like.form.key
        self._form, self._capacity = like.form, BLOCK // like.preds.shape[1]
        self._preds, self._target = (arrays.empty(self._capacity, part) for part in like[:2])
        self._weights = None if like.weights is None else arrays.empty(self._capacity, like.weights)
        self._named: list[tuple[Array | None, dict[str, Array]]] = []
        self.filled = 0

    @staticmethod
    def suits(rows: Rows) -> bool:
        """A large batch is a block already, and needs no copy."""
        return 2 * rows.preds.shape[0] * rows.preds.shape[1] < BLOCK

    def add(self, rows: Rows) -> bool:
        """False if the rows do not fit."""
        start, stop = self.filled, self.filled + rows.target.shape[0]
        if stop > self._capacity or rows.form.key != self.key:
            return False
        self._preds[start:stop], self._target[start:stop] = rows.preds, rows.target
        if self._weights is not None:
            self._weights[start:stop] = rows.weights
        if rows.ids is not None or rows.groups:
            self._named.append((rows.ids, rows.groups or {}))
        self.filled = stop
        return True

    def drain(self) -> Rows:
        """Views that the next `add` overwrites."""
        filled, named, self.filled, self._named = slice(self.filled), self._named, 0, []
        layout = self._form.layout
        return Rows(
            self._preds[filled],
            self._target[filled],
            None if self._weights is None else self._weights[filled],
            _joined([ids for ids, _ in named]) if layout.has_ids else None,
            {name: _joined([groups[name] for _, groups in named]) for name in layout.groups},
            self._form,
        )


def _joined(parts: list[Array]) -> Array:
    if len({arrays.device_of(part) for part in parts}) > 1:
        parts = [arrays.to_host(part) for part in parts]
    return arrays.join_keys(parts)
