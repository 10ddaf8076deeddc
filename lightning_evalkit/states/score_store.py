"""What ranking metrics need of the place that keeps a rank's scores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.invalid_values import LikelyScoreType
from lightning_evalkit.states.positives import ClassThresholds, Positives


@dataclass(frozen=True, eq=False)
class RankPositives:
    """All that a rank sends of its scores."""

    positives: Positives
    # "f4" or "f8", the widest type of all its scores. It may have no positive to show that.
    dtype: str
    # With histograms: for each class, how many of its scores' last bits are lost.
    dropped_bits: np.ndarray | None


class ScoreStore(ABC):
    """Keeps all scores, or past a memory limit their histograms, and answers two questions about them.

    The questions are `positives` and `count_negatives`. Only their answers are NumPy arrays, so a store can keep
    and sort its scores on any device.
    """

    # If True, there is no room for a second copy of a batch that `is_copy`, even where one would be quicker.
    saves_memory = False

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the scores that are not in a histogram."""

    @abstractmethod
    def add(self, batch: Batch, score_types: tuple[str, ...], is_copy: bool) -> None:
        """Keep the batch's scores, which are of one of `score_types`. It must not wait for the device.

        `is_copy` says that nothing will change the batch, so that the store can keep it as it is.
        """

    @property
    @abstractmethod
    def has_histograms(self) -> bool: ...

    @abstractmethod
    def to_histogram(self, score_type: LikelyScoreType) -> None:
        """Free the memory of the scores so far, and keep only their histograms. It must not wait for the device."""

    def limit_device_histograms(self, max_bytes: int) -> None:  # noqa: B027
        """Send histograms that take more than this on a device to the host. It must not wait for the device."""

    @abstractmethod
    def finalize(self, score_type: str) -> None:
        """Prepare for the two questions, now that the type of the scores is known."""

    @abstractmethod
    def positives(self) -> RankPositives:
        """The scores of this rank's positives."""

    @abstractmethod
    def count_negatives(
        self, thresholds: ClassThresholds, view: str, dropped_bits: list[int] | None, out: np.ndarray
    ) -> None:
        """Add to `out`, `[2, thresholds]`, the negatives at or above each threshold, and those above it.

        `view` is that of a `Ranking`. With histograms, `dropped_bits` gives each class's bins on the coarsest rank.
        """

    @abstractmethod
    def copy(self) -> ScoreStore:
        """A store with the same content, whose changes do not reach this one. It need not copy the scores."""

    @abstractmethod
    def move(self, device: torch.device) -> None: ...
