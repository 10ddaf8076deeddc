"""`nn.Module._apply` is the only place where a module learns that a parent's `to()` moves it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class MovableModule(nn.Module):
    """A module whose states are not buffers, yet follow `to()`, `cuda()` and `cpu()`. Their dtypes stay."""

    def _state_device(self) -> torch.device:
        raise NotImplementedError

    def _move_states(self, device: torch.device) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MovableModule":
        probe = torch.empty(0, dtype=torch.int64, device=self._state_device())
        self._move_states(fn(probe).device)
        return super()._apply(fn, recurse)
