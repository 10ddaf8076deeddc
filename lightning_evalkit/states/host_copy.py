"""Copies tensors to the host without waiting for their device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit import arrays


class HostCopy:
    """A copy of named values that is under way. They can be tensors, dicts of them, or anything that needs no copy."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        # They tell when each device has reached the end of the copy.
        self._events: list[Any] = []
        self._values = arrays.with_fallback(lambda: self._start(values), lambda: _map_tensors(Tensor.cpu, values))

    def is_done(self) -> bool:
        """Whether `result` would return without waiting."""
        return all(event.query() for event in self._events)

    def result(self) -> dict[str, Any]:
        """The values, with NumPy arrays for tensors."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        self._events = []
        # Copied once more, because the tensors lie in pinned memory, which is scarce.
        self._values = _map_tensors(lambda tensor: arrays.to_numpy(tensor).copy(), self._values)
        return self._values

    def __getstate__(self) -> dict[str, Any]:
        """An event cannot be pickled."""
        self.result()
        return vars(self)

    def _start(self, values: Mapping[str, Any]) -> dict[str, Any]:
        devices = set()

        def start_copy(tensor: Tensor) -> Tensor:
            if not _has_events(tensor.device):
                return tensor.cpu()
            devices.add(tensor.device)
            return tensor.to(arrays.CPU, non_blocking=True)

        copies = _map_tensors(start_copy, values)
        for device in devices:
            backend = getattr(torch, device.type)
            event = backend.Event()
            event.record(backend.current_stream(device))
            self._events.append(event)
        return copies


def _has_events(device: torch.device) -> bool:
    """True for CUDA, and false for MPS, which has no streams."""
    backend = getattr(torch, device.type, None)
    return device.type not in ("cpu", "mps") and hasattr(backend, "Event") and hasattr(backend, "current_stream")


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _map_tensors(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value
