"""The state behind every ranking metric: all scores, or past a memory limit their histograms."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import ClassVar

import torch

from lightning_evalkit import arrays
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.progress import progress
from lightning_evalkit.states import keys
from lightning_evalkit.states.histograms import Histogram, fold
from lightning_evalkit.states.runs import Arena, Run, make_run


@dataclass(frozen=True)
class Ranking:
    """Asks for a list of rank tables. All views share one `Scores`.

    "classes" has one table per class, "pooled" one for all cells, and "balanced" one per class in which
    every other class weighs the same.
    """

    view: str = "classes"
    needs_scores: ClassVar[bool] = True


class Scores:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.nbytes = 0
        # Batches stay on their device as they came until the epoch ends.
        self.waiting: list[Batch] = []
        self.runs: list[Run] = []
        self.histograms: list[Histogram] | None = None
        self.folded_as: set[str] = set()
        self._arena = Arena()

    def add(self, batch: Batch, kinds: tuple[str, ...]) -> None:
        # A run made of one of two columns could not be turned back, should the scores prove to be logits.
        undecided = len(kinds) > 1 and self.layout.columns > self.layout.width
        part: Batch | Run
        if arrays.on_host(batch.target) and not undecided:
            self.runs.append(part := make_run(batch, self.layout, kinds[0], self._arena))
        else:
            part = Batch(batch.target, batch.scores, batch.predicted, batch.valid, batch.weights).copy()
            self.waiting.append(part)
        self.nbytes += part.nbytes

    def fork(self) -> Scores:
        """A state with the same content, whose changes do not reach this one."""
        twin = copy.copy(self)
        twin.waiting, twin.runs, twin.folded_as = list(self.waiting), list(self.runs), set(self.folded_as)
        twin._arena = Arena()
        return twin

    def move(self, device: torch.device) -> None:
        """Runs are already where the epoch's end needs them."""
        self.waiting = [batch.to(device) for batch in self.waiting]

    def settle(self, kind: str) -> None:
        """Turn all that is held into runs of this kind."""
        if self.folded_as - {kind} and keys.depends_on_kind(self.layout):
            raise ValueError(
                "The scores looked like probabilities when they were folded at max_score_bytes, and later proved "
                "to be logits. Set scores='logits'."
            )
        if self.layout.task == "multiclass":
            for index, run in enumerate(self.runs):
                if run.kind != kind:
                    self.runs[index] = make_run(run.as_batch(), self.layout, kind, self._arena)
        for _ in progress(range(len(self.waiting)), len(self.waiting), "Collecting scores"):
            self.runs.append(make_run(self.waiting.pop().to(arrays.CPU), self.layout, kind, self._arena))

    def fold(self, kind: str) -> None:
        if self.folded_as - {kind} and keys.depends_on_kind(self.layout):
            # The error belongs to the epoch's end, where all ranks raise it together.
            self.waiting, self.runs = [], []
        else:
            self.settle(kind)
            self.histograms = fold(self.histograms, self.runs, self.layout.width)
        self.folded_as.add(kind)
        self.runs, self.nbytes, self._arena = [], 0, Arena()
