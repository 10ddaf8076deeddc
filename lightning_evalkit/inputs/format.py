"""What all batches of an evaluation have in common."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lightning_evalkit.inputs.tasks import Task


@dataclass(frozen=True)
class InputFormat:
    """The first batch fixes it, and it must be the same on all ranks."""

    task: Task
    # The scores in a row. 0 if the predictions are labels.
    score_columns: int
    # As in `Options`.
    ignore_index: int | str | None = None
    # "logits" or "probabilities", if the user has said so. Otherwise the values decide.
    declared_score_type: str | None = None
    declared_class_names: tuple[str, ...] | None = None
    has_weights: bool = False
    has_ids: bool = False
    groups: tuple[str, ...] = ()
    # Integers that are taken for scores, unless all of them prove to be 0 or 1.
    integer_scores: bool = False
    has_units: bool = False

    @property
    def has_scores(self) -> bool:
        return self.score_columns > 0

    @property
    def needs_threshold(self) -> bool:
        return self.task.uses_threshold and self.has_scores

    @property
    def is_two_column_binary(self) -> bool:
        return self.score_columns > self.task.num_ranked_classes

    @property
    def ranking_depends_on_score_type(self) -> bool:
        """A sigmoid keeps the order of the scores, but a softmax over several columns does not."""
        return self.is_two_column_binary or not self.task.uses_threshold

    @property
    def ignored_class(self) -> int | None:
        return self.task.ignored_class(self.ignore_index)

    def counted_classes(self) -> np.ndarray:
        """A mask of the classes that are not `ignore_index`."""
        mask = np.ones(self.task.num_classes, bool)
        if self.ignored_class is not None:
            mask[self.ignored_class] = False
        return mask

    def class_names(self) -> list[str]:
        names = self.declared_class_names
        if names is None:
            return list(_numbered_names(self.task.num_classes))
        if len(names) < self.task.num_classes:
            # A binary task may name its positive class only.
            return [f"not {names[0]}", names[0]]
        return list(names)

    def ranked_class_names(self) -> list[str]:
        return self.class_names()[-self.task.num_ranked_classes :]

    def __str__(self) -> str:
        details = [f"{self.score_columns} scores a row" if self.has_scores else "labels"]
        if self.has_weights:
            details.append("weights")
        if self.has_ids:
            details.append("ids")
        if self.has_units:
            details.append("unit")
        details += [f"group {name!r}" for name in self.groups]
        task = self.task
        return f"{task.name} with {task.num_classes} {task.class_noun_plural} ({', '.join(details)})"


@lru_cache(4)
def _numbered_names(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
