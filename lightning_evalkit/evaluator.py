"""Several metrics at once, in plain PyTorch or Fabric."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import LoaderTracker
from lightning_evalkit.messages import warn
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.plan import NO_SAMPLES
from lightning_evalkit.metrics.registry import Metrics
from lightning_evalkit.options import DEFAULT, Options
from lightning_evalkit.report import Report


class Evaluator:
    """Accumulates the states of `metrics`, each once, and turns them into a `Report`.

    Under a process group, pass the `loader` that the batches come from, or `ids` with each batch, so
    that the samples that `DistributedSampler` repeats count once.
    """

    def __init__(
        self,
        metrics: Metrics | None = None,
        *,
        task: str | None = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        threshold: float | Sequence[float] | None = None,
        average: str | None = DEFAULT,
        ignore_index: int | None = None,
        zero_division: float | str = "warn",
        scores: str = "auto",
        class_names: Sequence[str] | None = None,
        class_dim: int | None = None,
        intervals: float | None = None,
        tune_threshold: str | None = None,
        save_predictions: bool = False,
        max_score_bytes: int = Options.max_score_bytes,
        seed: int = 0,
        loader: Any = None,
        process_group: Any = None,
    ) -> None:
        given = locals()
        self._evaluation = MetricCollection(metrics, Options.from_arguments(given))
        self._loader, self._process_group = loader, process_group
        self._coverage: LoaderTracker | None = None

    def update(
        self, preds: Any, target: Any, weights: Any = None, ids: Any = None, groups: Mapping[str, Any] | None = None
    ) -> None:
        """Add a batch. `weights`, `ids` and each of `groups` have one value per sample."""
        try:
            if self._loader is None:
                self._evaluation.update(preds, target, weights, ids, groups)
            else:
                self._update_without_padding(preds, target, weights, ids, groups)
        except ValueError as error:
            self._evaluation.raise_or_defer(error, self._ranks().size)

    def _update_without_padding(self, preds: Any, target: Any, weights: Any, ids: Any, groups: Any) -> None:
        coverage = self._census()
        rows = len(target) if isinstance(target, Sized) and getattr(target, "shape", None) != () else 1
        keep = coverage.keep(rows, ids is not None, target=target, preds=preds)
        try:
            self._evaluation.update(preds, target, weights, ids, groups, keep)
        except ValueError:
            coverage.undo()
            raise

    def compute(self) -> Report:
        """The report of all batches since the last reset. Under a process group every rank must call it."""
        report = self._evaluation.compute(self._ranks(), None if self._loader is None else self._census())
        if report is None:
            raise ValueError(NO_SAMPLES)
        for text in report.notes.values():
            warn(text)
        return report

    def reset(self) -> None:
        self._evaluation.reset()
        self._coverage = None

    def to(self, device: torch.device | str | int) -> Evaluator:
        """Move the states. They also follow the data by themselves."""
        self._evaluation.move(torch.device(device))
        return self

    def _ranks(self) -> Ranks:
        return Ranks(self._process_group, self._evaluation.device)

    def _census(self) -> LoaderTracker:
        if self._coverage is None:
            self._coverage = LoaderTracker(self._loader, self._ranks())
        return self._coverage
