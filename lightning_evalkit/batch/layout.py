"""What the shapes of `preds` and `target` say about the task, and how they become rows."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from lightning_evalkit.options import Options

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """What all batches of an evaluation have in common, on all ranks."""

    task: str
    # Labels for multilabel, and 2 for binary.
    num_classes: int
    # Scores in a row; 0 where the predictions are labels.
    columns: int
    ignore_index: int | None = None
    scores: str | None = None
    class_names: tuple[str, ...] | None = None
    weighted: bool = False
    has_ids: bool = False
    groups: tuple[str, ...] = ()
    # Integers taken for scores, unless all prove to be 0 or 1.
    whole_scores: bool = False

    @property
    def width(self) -> int:
        """The number of columns that are ranked, each against the rest."""
        return 1 if self.task == "binary" else self.num_classes

    @property
    def ignored_class(self) -> int | None:
        index = self.ignore_index
        return index if index is not None and self.task != "multilabel" and 0 <= index < self.num_classes else None

    def names(self) -> list[str]:
        if self.class_names is None:
            return list(_numbered(self.num_classes))
        if len(self.class_names) < self.num_classes:
            return [f"not {self.class_names[0]}", self.class_names[0]]
        return list(self.class_names)

    def __str__(self) -> str:
        form = f"{self.columns} scores a row" if self.columns else "labels"
        extras = ["weights"] * self.weighted + ["ids"] * self.has_ids + [f"group {g!r}" for g in self.groups]
        unit = "labels" if self.task == "multilabel" else "classes"
        return f"{self.task} with {self.num_classes} {unit} ({', '.join([form, *extras])})"


@lru_cache(4)
def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


class Reading(NamedTuple):
    task: str
    num_classes: int
    # Entries of `preds` in a row, and their axis; None where each entry is its own row.
    columns: int
    axis: int | None


def read_shapes(preds: Shape, target: Shape, are_labels: bool, options: Options, known_axis: int | None) -> Reading:
    """`known_axis` is the class axis of earlier batches, which settles a batch that fits both ways."""
    seen = f"preds has shape {preds} and target has shape {target}"
    task = options.task or ("multilabel" if options.num_labels else None)
    count = options.num_labels or options.num_classes
    if len(preds) > 2:
        known_axis = options.class_dim or known_axis
    if task != "multilabel" and (axes := _class_axes(preds, target)):
        if len(axes) > 1 and count and sum(preds[axis] == count for axis in axes) == 1:
            axes = [axis for axis in axes if preds[axis] == count]
        if len(preds) > 2 and options.class_dim not in (None, *axes):
            raise ValueError(f"{seen}, which does not fit class_dim={options.class_dim}. Change or remove it.")
        axis = _one_axis(axes, known_axis, seen)
        return _with_class_axis(preds[axis], axis, task, count, options, seen)
    if _squeezed(preds) != _squeezed(target) or preds[0] != target[0]:
        raise ValueError(
            f"{seen}. They need the same shape, or for a multiclass task one more dimension in preds, as in "
            "(N, C) and (N,), (N, C, H, W) and (N, H, W), or (B, T, C) and (B, T). Are they swapped?"
        )
    if task is None:
        task = _task_of_equal_shapes(preds, target, are_labels, count, options, seen)
        count = count or (len(options.class_names) if options.class_names and task == "multiclass" else None)
    if task == "binary":
        return Reading(task, 2, 1, None)
    if task == "multiclass":
        return _class_labels(preds, are_labels, count or len(options.class_names or ()), seen)
    return _multilabel(preds, count, options.class_dim, known_axis, seen)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape[1:] if size != 1)


def _class_axes(preds: Shape, target: Shape) -> list[int]:
    """The axes of `preds` that could hold several classes; `target` lacks that axis or has 1 there."""
    axes = []
    for axis in (1, -1)[: len(preds) - 1]:
        before, after = preds[:axis], preds[axis:][1:]
        if preds[axis] > 1 and target in ((*before, *after), (*before, 1, *after)):
            axes.append(axis)
    return axes


def _one_axis(axes: list[int], known_axis: int | None, seen: str) -> int:
    if len(axes) == 1:
        return axes[0]
    if known_axis is None:
        raise ValueError(
            f"{seen}, so the classes could be in dimension 1 or in the last. Set class_dim=1 for (N, C, H, W) "
            "or class_dim=-1 for (B, T, C)."
        )
    return known_axis


def _with_class_axis(
    columns: int, axis: int, task: str | None, count: int | None, options: Options, seen: str
) -> Reading:
    if task == "binary" or (task is None and columns == 2 and options.threshold is not None):
        if columns > 2:
            raise ValueError(f"{seen}: {columns} scores a row, but task='binary' takes 1 or 2. Use task='multiclass'.")
        return Reading("binary", 2, columns, axis)
    if count not in (None, columns):
        raise ValueError(f"{seen}: {columns} scores a row, but num_classes={count}. Correct one of them.")
    return Reading("multiclass", columns, columns, axis)


def _task_of_equal_shapes(
    preds: Shape, target: Shape, are_labels: bool, count: int | None, options: Options, seen: str
) -> str:
    one_column = prod(preds[1:]) == 1 or (len(preds) > 2 and preds[1] == 1 and options.class_dim != -1)
    if count is not None:
        return "binary" if count == 1 or (count == 2 and one_column and not are_labels) else "multiclass"
    if one_column:
        return "multiclass" if are_labels and len(options.class_names or ()) > 2 else "binary"
    if len(preds) == len(target) == 2:
        return "multilabel"
    raise ValueError(
        f"{seen}, which fits several tasks. Set task='binary', task='multilabel' with num_labels, or for "
        "predicted classes task='multiclass' with num_classes."
    )


def _class_labels(preds: Shape, are_labels: bool, count: int, seen: str) -> Reading:
    if not are_labels and len(preds) > 1 and preds[-1] > 1 and (count in (preds[1], preds[-1]) or not count):
        raise ValueError(
            f"{seen}, but a multiclass target holds one class index a row, not one-hot or soft values. Pass "
            "target.argmax(dim=1), or set task='multilabel' if a row can have several classes."
        )
    if not count:
        raise ValueError(
            f"{seen}, so preds holds labels, which do not tell how many classes there are. Set num_classes."
        )
    return Reading("multiclass", count, 1, None)


def _multilabel(preds: Shape, count: int | None, class_dim: int | None, known_axis: int | None, seen: str) -> Reading:
    if len(preds) == 1 and count in (None, 1):
        return Reading("multilabel", 1, 1, None)
    axes = [class_dim] if class_dim and len(preds) > 2 else [1, -1][: len(preds) - 1]
    axes = [axis for axis in axes if count in (None, preds[axis])]
    if not axes:
        raise ValueError(f"{seen}, but num_labels={count}. Both need the shape (N, {count}).")
    axis = _one_axis(axes, known_axis, seen)
    return Reading("multilabel", preds[axis], preds[axis], axis)
