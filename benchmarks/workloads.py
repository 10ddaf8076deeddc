"""The benchmark's seeded data."""

from dataclasses import dataclass

import torch

FIVE = ("accuracy", "precision", "recall", "f1", "auroc")


@dataclass(frozen=True)
class Workload:
    title: str
    task: str
    rows: int
    columns: int
    batch: int
    positive_share: float = 0.03
    # Scores are rounded to multiples of this.
    step: float | None = None
    metrics: tuple[str, ...] = FIVE

    def data(self, seed=0):
        """Normal logits, +2.5 on the true class; or `randn + 2y - 1.5` for binary and multilabel."""
        torch.manual_seed(seed)
        shape = (self.rows,) if self.task == "binary" else (self.rows, self.columns)
        scores = torch.randn(shape)
        if self.task == "multiclass":
            target = torch.randint(self.columns, (self.rows,))
            scores[torch.arange(self.rows), target] += 2.5
        else:
            target = (torch.rand(shape) < self.positive_share).long()
            scores += 2 * target - 1.5
        # The offset keeps tied scores off the threshold, where libraries differ by convention.
        return (scores if self.step is None else ((scores / self.step).floor() + 0.5) * self.step), target


WORKLOADS = {
    "classes-10": Workload("50,000 x 10 classes", "multiclass", 50_000, 10, 128),
    "classes-1000": Workload("50,000 x 1,000 classes", "multiclass", 50_000, 1000, 256),
    "binary": Workload("10 million binary", "binary", 10**7, 1, 8192),
    "labels-527": Workload("20,000 x 527 labels", "multilabel", 20_000, 527, 256),
    "vocabulary": Workload(
        "4,096 x 32,000 classes, accuracy and F1", "multiclass", 4096, 32_000, 256, metrics=("accuracy", "f1")
    ),
    "balanced": Workload("10 million binary, balanced", "binary", 10**7, 1, 8192, positive_share=0.5),
    "tied": Workload("10 million binary, 30% positive, heavily tied", "binary", 10**7, 1, 8192, 0.3, step=0.125),
}
