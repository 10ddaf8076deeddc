"""The only caller of `torch.distributed`."""

from __future__ import annotations

import pickle
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    """The processes that evaluate together: `group`, or else the world if a process group is up."""

    def __init__(self, group: Any = None, device: torch.device | None = None) -> None:
        self._group, self._device = group, device
        self.rank, self.size = 0, 1
        if self.connected():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError("This process is not in process_group. Evaluate on the group's members only.")

    @classmethod
    def alone(cls) -> Ranks:
        ranks = cls()
        ranks.rank, ranks.size = 0, 1
        return ranks

    @staticmethod
    def connected() -> bool:
        """Whether a process group is up."""
        return dist.is_available() and dist.is_initialized()

    def gather(self, item: T) -> list[T]:
        """Every rank's item, in rank order, in two collectives."""
        if self.size == 1:
            return [item]
        content = np.frombuffer(pickle.dumps(item, pickle.HIGHEST_PROTOCOL), np.uint8)
        sizes = self._gather_equal(np.array([len(content)], np.int64)).ravel()
        # gloo aborts on an uneven all_gather.
        contents = self._gather_equal(np.pad(content, (0, sizes.max() - len(content))))
        return [pickle.loads(row[:size].data) for row, size in zip(contents, sizes, strict=True)]

    def sum(self, array: np.ndarray) -> np.ndarray:
        """The sum over ranks of an int32, int64 or float64 array: types that gloo and NCCL both have."""
        if self.size == 1:
            return array
        with torch.inference_mode(False):
            total = torch.from_numpy(array).to(self._transport(), copy=True)
            dist.all_reduce(total, group=self._group)
            return total.cpu().numpy()

    def _gather_equal(self, array: np.ndarray) -> np.ndarray:
        with torch.inference_mode(False):
            own = torch.from_numpy(array).to(self._transport())
            everyone = own.new_empty((self.size, len(own)))
            dist.all_gather(list(everyone), own, group=self._group)
            return everyone.cpu().numpy()

    def _transport(self) -> torch.device:
        """The CPU where the backend can use it, else this rank's own accelerator."""
        backend = str(dist.get_backend_config(self._group))
        kinds = [entry.split(":")[0] for entry in backend.split(",")]
        if "cpu" in kinds:
            return torch.device("cpu")
        if self._device is not None and self._device.type in kinds:
            return self._device
        return torch.device(kinds[0], getattr(torch, kinds[0]).current_device())
