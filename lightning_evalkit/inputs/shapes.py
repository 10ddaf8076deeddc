"""Infers the task and the class axis from the shapes of `preds` and `target`."""

from math import prod
from typing import NamedTuple

from lightning_evalkit.inputs.tasks import Binary, Multiclass, Multilabel, Task
from lightning_evalkit.options import Options

Shape = tuple[int, ...]


class InferredTask(NamedTuple):
    task: Task
    # The entries of `preds` in a row, and their axis. The axis is None if each entry is its own row.
    columns: int = 1
    class_axis: int | None = None


def infer_task(preds: Shape, target: Shape, are_labels: bool, options: Options, known_axis: int | None) -> InferredTask:
    """`known_axis` is the class axis of earlier batches, which decides for a batch that fits both ways."""
    return _ShapeRules(preds, target, are_labels, options, known_axis).infer()


class _ShapeRules:
    def __init__(self, preds: Shape, target: Shape, are_labels: bool, options: Options, known_axis: int | None) -> None:
        self.preds = preds
        self.target = target
        self.are_labels = are_labels
        self.options = options
        self.task = options.task or ("multilabel" if options.num_labels else None)
        self.num_classes = options.num_labels or options.num_classes
        # With two dimensions, 1 and -1 are the same axis.
        self.class_dim = options.class_dim if len(preds) > 2 else None
        self.known_axis = self.class_dim or known_axis

    def infer(self) -> InferredTask:
        if self.task != "multilabel":
            axes = self._axes_that_target_lacks()
            if axes:
                return self._one_score_per_class(axes)
        if self.preds[0] != self.target[0]:
            raise self._error(
                f", so they have {self.preds[0]} and {self.target[0]} samples. Take both from the same batch, with the "
                "samples in dimension 0."
            )
        if squeezed_sample_shape(self.preds) != squeezed_sample_shape(self.target):
            raise self._error(
                ". They need the same shape, or for a multiclass task one more dimension in preds, as in "
                "(N, C) and (N,), (N, C, H, W) and (N, H, W), or (B, T, C) and (B, T). Are they swapped? For a "
                "one-hot target, pass target.argmax(dim=1)."
            )
        task = self.task or self._task_of_equal_shapes()
        if task == "binary":
            return InferredTask(Binary())
        if task == "multiclass":
            return self._predicted_classes()
        return self._multilabel()

    def _error(self, rest: str) -> ValueError:
        return ValueError(f"preds has shape {self.preds} and target has shape {self.target}{rest}")

    def _axes_that_target_lacks(self) -> list[int]:
        """The axes of `preds` that could hold several classes: `target` lacks that axis, or has size 1 there."""
        axes = []
        for axis in self._possible_axes():
            before = self.preds[:axis]
            after = self.preds[axis:][1:]
            if self.preds[axis] > 1 and self.target in ((*before, *after), (*before, 1, *after)):
                axes.append(axis)
        return axes

    def _possible_axes(self) -> list[int]:
        return [1, -1][: len(self.preds) - 1]

    def _choose_axis(self, axes: list[int]) -> int:
        if len(axes) == 1:
            return axes[0]
        if self.known_axis is None:
            raise self._error(
                ", so the classes could be in dimension 1 or in the last. Set class_dim=1 for (N, C, H, W) "
                "or class_dim=-1 for (B, T, C)."
            )
        return self.known_axis

    def _one_score_per_class(self, axes: list[int]) -> InferredTask:
        matching = [axis for axis in axes if self.preds[axis] == self.num_classes]
        if len(matching) == 1:
            axes = matching
        if self.class_dim not in (None, *axes):
            raise self._error(f", which does not fit class_dim={self.class_dim}. Change or remove it.")
        axis = self._choose_axis(axes)
        columns = self.preds[axis]
        threshold_means_binary = self.task is None and columns == 2 and self.options.threshold is not None
        if self.task == "binary" or threshold_means_binary:
            if columns > 2:
                raise self._error(f": {columns} scores a row, but task='binary' takes 1 or 2. Use task='multiclass'.")
            return InferredTask(Binary(), columns, axis)
        if self.num_classes not in (None, columns):
            raise self._error(f": {columns} scores a row, but num_classes={self.num_classes}. Correct one of them.")
        return InferredTask(Multiclass(columns), columns, axis)

    def _task_of_equal_shapes(self) -> str:
        one_channel = len(self.preds) > 2 and self.preds[1] == 1 and self.class_dim != -1
        one_column = prod(self.preds[1:]) == 1 or one_channel
        if self.num_classes is not None:
            one_score_for_two_classes = self.num_classes == 2 and one_column and not self.are_labels
            return "binary" if self.num_classes == 1 or one_score_for_two_classes else "multiclass"
        if one_column:
            names_many_classes = len(self.options.class_names or ()) > 2
            return "multiclass" if self.are_labels and names_many_classes else "binary"
        if len(self.preds) == len(self.target) == 2:
            return "multilabel"
        raise self._error(
            ", which fits several tasks. Set task='binary', task='multilabel' with num_labels, or for "
            "predicted classes task='multiclass' with num_classes. If the target is one-hot, pass target.argmax(dim=1)."
        )

    def _predicted_classes(self) -> InferredTask:
        num_classes = self.num_classes or len(self.options.class_names or ())
        has_columns = not self.are_labels and len(self.preds) > 1 and self.preds[-1] > 1
        if has_columns and num_classes in (0, self.preds[1], self.preds[-1]):
            class_dim = self.class_dim or (1 if num_classes in (0, self.preds[1]) else -1)
            raise self._error(
                ", but a multiclass target holds one class index a row, not one-hot or soft values. Pass "
                f"target.argmax(dim={class_dim}), or set task='multilabel' if a row can have several classes."
            )
        if not num_classes:
            raise self._error(", so preds holds labels, which do not tell how many classes there are. Set num_classes.")
        return InferredTask(Multiclass(num_classes))

    def _multilabel(self) -> InferredTask:
        num_labels = self.num_classes
        if len(self.preds) == 1 and num_labels in (None, 1):
            return InferredTask(Multilabel(1))
        candidates = [self.class_dim] if self.class_dim else self._possible_axes()
        axes = [axis for axis in candidates if num_labels in (None, self.preds[axis])]
        if not axes:
            raise self._error(f", but num_labels={num_labels}. Both need the shape (N, {num_labels}).")
        axis = self._choose_axis(axes)
        return InferredTask(Multilabel(self.preds[axis]), self.preds[axis], axis)


def squeezed_sample_shape(shape: Shape) -> Shape:
    """The sizes after the first that are not 1."""
    return tuple(size for size in shape[1:] if size != 1)
