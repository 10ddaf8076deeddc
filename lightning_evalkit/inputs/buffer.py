"""Joins small batches into one large batch, which costs little more to check and count than a small one."""

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.reader import RawBatch

# This many scores stay in the CPU's cache while the checks and states pass over them.
BUFFER_SIZE = 2**17
# On a device the cost is the number of kernels, so the buffer is larger: 8 MiB, or a share of a low memory limit.
_DEVICE_BYTES_PER_SCORE = (4, 64)
_SHARE_OF_LIMIT = 1 / 16


class BatchBuffer:
    """Copies batches of one layout, on their device."""

    def __init__(self, max_score_bytes: int) -> None:
        self._max_score_bytes = max_score_bytes
        self._storage: RawBatch | None = None
        self._capacity = 0
        self._num_rows = 0
        self._ids: list[Array] = []
        self._groups: list[dict[str, Array]] = []
        self._units: list[Array] = []

    @property
    def is_empty(self) -> bool:
        return not self._num_rows

    def add(self, batch: RawBatch) -> bool:
        """False if the batch does not fit: the buffer must be emptied first, or the batch is large by itself."""
        start = self._num_rows
        stop = start + batch.target.shape[0]
        if not start:
            self._prepare_for(batch)
        storage = self._storage
        if storage is None or stop > self._capacity or batch.layout.buffer_key != storage.layout.buffer_key:
            return False
        storage.preds[start:stop] = batch.preds
        storage.target[start:stop] = batch.target
        if storage.weights is not None:
            storage.weights[start:stop] = batch.weights
        if storage.mask is not None:
            storage.mask[start:stop] = batch.mask
        if batch.ids is not None:
            self._ids.append(batch.ids)
        if batch.groups:
            self._groups.append(batch.groups)
        if batch.units is not None:
            self._units.append(batch.units)
        self._num_rows = stop
        return True

    def take(self) -> RawBatch:
        """Empty the buffer. The result holds views that the next `add` overwrites."""
        storage = self._storage
        assert storage is not None
        filled = slice(self._num_rows)
        ids = self._ids
        groups = self._groups
        units = self._units
        self._num_rows = 0
        self._ids = []
        self._groups = []
        self._units = []
        return RawBatch(
            storage.layout,
            storage.preds[filled],
            storage.target[filled],
            None if storage.weights is None else storage.weights[filled],
            _concatenate(ids) if ids else None,
            {name: _concatenate([part[name] for part in groups]) for name in storage.layout.input_format.groups},
            None if storage.mask is None else storage.mask[filled],
            _concatenate(units) if units else None,
        )

    def _prepare_for(self, batch: RawBatch) -> None:
        num_rows, num_columns = batch.preds.shape
        size = self._size_for(batch)
        if 2 * num_rows * num_columns >= size:
            self._storage = None
        elif self._storage is None or self._storage.layout.buffer_key != batch.layout.buffer_key:
            self._capacity = size // num_columns
            self._storage = arrays.with_fallback(lambda: self._allocate(batch), lambda: None)

    def _size_for(self, batch: RawBatch) -> int:
        """In scores."""
        if arrays.is_numpy(batch.preds):
            return BUFFER_SIZE
        fewest, most = (BUFFER_SIZE * factor for factor in _DEVICE_BYTES_PER_SCORE)
        num_bytes = min(max(int(self._max_score_bytes * _SHARE_OF_LIMIT), fewest), most)
        parts = (batch.preds, batch.target, batch.weights, batch.mask)
        return num_bytes * batch.preds.numel() // sum(part.nbytes for part in parts if part is not None)

    def _allocate(self, batch: RawBatch) -> RawBatch:
        preds = arrays.empty(self._capacity, batch.preds)
        target = arrays.empty(self._capacity, batch.target)
        weights = None if batch.weights is None else arrays.empty(self._capacity, batch.weights)
        mask = None if batch.mask is None else arrays.empty(self._capacity, batch.mask)
        return RawBatch(batch.layout, preds, target, weights, None, {}, mask)


def _concatenate(parts: list[Array]) -> Array:
    def on_host() -> Array:
        return arrays.concatenate_ids([arrays.to_numpy(part) for part in parts])

    if len({arrays.device_of(part) for part in parts}) > 1:
        return on_host()
    return arrays.with_fallback(lambda: arrays.concatenate_ids(parts), on_host)
