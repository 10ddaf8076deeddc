"""The collectives. This is the only caller of `torch.distributed`."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")

# The largest result of one collective. NCCL needs it on the GPU, beside the model, so more data goes in pieces.
MAX_COLLECTIVE_BYTES = 2**24


class Ranks:
    """The processes that evaluate together: `group`, or else the world if a process group is up."""

    def __init__(self, group: Any = None, device: torch.device | None = None) -> None:
        self._group = group
        self._device = device
        self.rank = dist.get_rank(group) if self.connected() else 0
        self.size = dist.get_world_size(group) if self.connected() else 1
        if self.rank < 0:
            raise ValueError("This process is not in process_group. Evaluate on the group's members only.")

    @classmethod
    def alone(cls) -> Ranks:
        """This process by itself, also under a process group."""
        ranks = cls()
        ranks.rank = 0
        ranks.size = 1
        return ranks

    @staticmethod
    def connected() -> bool:
        """Whether a process group is up."""
        return dist.is_available() and dist.is_initialized()

    def gather(self, item: T) -> list[T]:
        """Every rank's item, in rank order. Up to `MAX_COLLECTIVE_BYTES` in all, that takes three collectives."""
        if self.size == 1:
            return [item]
        content = np.frombuffer(pickle.dumps(item, pickle.HIGHEST_PROTOCOL), np.uint8)
        sizes = self._all_gather(np.array([len(content)], np.int64)).ravel()
        # An all_gather needs equal sizes, so it takes as much as every rank has.
        common_size = int(sizes.min())
        heads = self._gather_equal(content[:common_size])
        tails = self._gather_unequal(content[common_size:], sizes - common_size)
        return [pickle.loads(np.concatenate(parts).data) for parts in zip(heads, tails, strict=True)]

    def sum(self, array: np.ndarray) -> np.ndarray:
        """The sum over ranks of an int32, int64 or float64 array: types that gloo and NCCL both have."""
        if self.size == 1:
            return array
        total = array.copy()
        self._sum_in_place(total.reshape(-1))
        return total

    def _gather_equal(self, content: np.ndarray) -> np.ndarray:
        """`[ranks, bytes]`."""
        gathered = np.empty((self.size, len(content)), np.uint8)
        for piece in _pieces(len(content), MAX_COLLECTIVE_BYTES // self.size):
            gathered[:, piece] = self._all_gather(content[piece].copy())
        return gathered

    def _gather_unequal(self, content: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """Each rank writes its bytes into its own part of an array of zeros, and the arrays are summed."""
        joined = np.zeros(max(sizes.sum(), 1), np.uint8)
        by_rank = np.split(joined, np.cumsum(sizes))[:-1]
        by_rank[self.rank][:] = content
        self._sum_in_place(joined)
        return by_rank

    def _sum_in_place(self, flat: np.ndarray) -> None:
        with torch.inference_mode(False):
            for piece in _pieces(len(flat), MAX_COLLECTIVE_BYTES // flat.itemsize):
                on_host = torch.from_numpy(flat[piece])
                total = on_host.to(self._collective_device())
                dist.all_reduce(total, group=self._group)
                on_host.copy_(total)
                del total  # Or two pieces would be on the device at once.

    def _all_gather(self, array: np.ndarray) -> np.ndarray:
        with torch.inference_mode(False):
            local = torch.from_numpy(array).to(self._collective_device())
            gathered = local.new_empty((self.size, len(local)))
            dist.all_gather(list(gathered), local, group=self._group)
            return gathered.cpu().numpy()

    def _collective_device(self) -> torch.device:
        """The CPU where the backend can use it, else this rank's own accelerator."""
        backends = str(dist.get_backend_config(self._group))  # As in "cpu:gloo,cuda:nccl".
        device_types = [entry.split(":")[0] for entry in backends.split(",")]
        if "cpu" in device_types:
            return torch.device("cpu")
        if self._device is not None and self._device.type in device_types:
            return self._device
        return torch.device(device_types[0], getattr(torch, device_types[0]).current_device())


def _pieces(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def raise_on_all_ranks(errors: Sequence[str | None]) -> None:
    """Raise the first of the gathered errors, if there is one. `errors` has an entry for each rank."""
    failed = [rank for rank, error in enumerate(errors) if error is not None]
    if not failed:
        return
    first = failed[0]
    if len(errors) == 1:
        raise ValueError(errors[first])
    others = f" (and on {len(failed) - 1} more)" if len(failed) > 1 else ""
    raise ValueError(f"On rank {first}{others}: {errors[first]}")
