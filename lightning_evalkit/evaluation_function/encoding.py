"""Turns the user's labels into class indices, and says what the task and its classes are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_evalkit.evaluation_function.classes import PADDING, Classes, ClassFinder, similar_labels_note
from lightning_evalkit.evaluation_function.column_names import column_names, words_of
from lightning_evalkit.evaluation_function.values import InputValues, Label
from lightning_evalkit.inputs.mask import mask_for_target
from lightning_evalkit.inputs.shapes import infer_task, squeezed_sample_shape
from lightning_evalkit.messages import listed
from lightning_evalkit.options import Options
from lightning_evalkit.report import codes

MISSING_TARGET_ADVICE = "Drop these samples, or leave them out with ignore_index=float('nan')."
MISSING_PREDS_ADVICE = "Find out why the model gave nothing there, or leave these samples out with a mask."


@dataclass(frozen=True)
class Request:
    """What the options and the metrics say about the data."""

    # Those of the evaluation and of its metrics together, without `ignore_index` and `labels`.
    options: Options
    pos_label: Label | None
    # The label of `ignore_index`, and whether that is NaN instead.
    ignored: Label | None
    ignores_missing: bool
    # The labels that any `labels` option lists as classes.
    listed_labels: Sequence[Label]
    # Whether a threshold or an average needs a positive class.
    needs_positive: bool
    has_threshold_per_label: bool
    # Whether no metric could use predicted labels.
    only_ranks_scores: bool


@dataclass(frozen=True, eq=False)
class Encoded:
    """The arguments of `update`, and the options that go with them."""

    preds: np.ndarray
    target: np.ndarray
    mask: np.ndarray | None
    options: dict[str, Any]
    has_scores: bool
    # None for a multilabel task.
    classes: Classes | None = None
    notes: dict[str, str] = field(default_factory=dict)


def encode_classes(preds: InputValues, target: InputValues, mask: np.ndarray | None, request: Request) -> Encoded:
    """For a binary or multiclass task."""
    request = replace(request, ignored=_ignored_label(target, request))
    is_counted, mask = _counted_places(target, mask, request)
    _check_target(preds, target, is_counted)
    has_columns = squeezed_sample_shape(preds.array.shape) != squeezed_sample_shape(target.array.shape)
    encoder = _Encoder(target, is_counted, request)
    if has_columns or len(preds.array) != len(target.array):
        array, classes, options = encoder.with_columns(preds)
        has_scores = True
    else:
        given_shape = preds.array.shape
        shape = target.array.shape
        preds = replace(preds, array=preds.array.reshape(shape), missing=preds.missing.reshape(shape))
        preds.check_nothing_is_missing(is_counted, MISSING_PREDS_ADVICE)
        has_scores = encoder.are_scores(preds)
        array, classes, options = encoder.with_one_score(preds) if has_scores else encoder.with_labels(preds)
        array = array.reshape(given_shape)  # A channel of size 1 tells the pipeline that the task is binary.

    are_indices = classes.names == [str(index) for index in range(len(classes.names))]
    options["class_names"] = None if are_indices and not request.options.class_names else classes.names
    options["num_classes"] = len(classes.labels) if options["task"] == "multiclass" else None
    options["ignore_index"] = _ignore_index(request.ignored, classes)
    indices = _to_indices(encoder.target, is_counted, classes)
    return Encoded(array, indices, mask, options, has_scores, classes, encoder.finder.notes)


def _counted_places(
    target: InputValues, mask: np.ndarray | None, request: Request
) -> tuple[np.ndarray, np.ndarray | None]:
    """Which targets count, and the mask that says so to the pipeline. That keeps any bad value of the user's mask."""
    is_counted = target.without_padding()
    if request.ignores_missing:
        is_counted = is_counted & ~target.missing
    elif request.ignored is not None:
        is_counted = is_counted & (target.array != request.ignored)
    if mask is None:
        return is_counted, None if is_counted.all() else is_counted
    mask = mask_for_target(mask, target.array.shape)
    return is_counted & (mask != 0), mask * is_counted


def _ignored_label(target: InputValues, request: Request) -> Label | None:
    """`ignore_index` in the form of the target: `class_names` can turn a name into a number, and back."""
    if request.ignored is None or isinstance(request.ignored, str) == target.is_text:
        return request.ignored
    names = request.options.class_names or ()
    if isinstance(request.ignored, str) and request.ignored in names:
        return names.index(request.ignored)
    if isinstance(request.ignored, int) and 0 <= request.ignored < len(names):
        return names[request.ignored]
    if target.is_text and request.ignored == PADDING:
        return str(PADDING)
    raise ValueError(
        f"ignore_index={request.ignored!r}, but target holds {'text' if target.is_text else 'numbers'}. Give the "
        "label to leave out as target has it."
    )


def _check_target(preds: InputValues, target: InputValues, is_counted: np.ndarray) -> None:
    target.check_nothing_is_missing(is_counted, MISSING_TARGET_ADVICE)
    if not is_counted.any():
        raise ValueError("There is nothing to compute: every target is masked or ignore_index. Is the mask inverted?")
    if not target.are_whole(is_counted):
        fix = "Soft targets cannot be scored: pass the hard labels, such as (target >= 0.5)."
        if preds.are_whole(~preds.missing):
            fix = "Are they swapped? The predictions come first here, unlike in scikit-learn: evaluate(preds, target)."
        raise ValueError(f"target must hold labels, but has numbers that are not whole. {fix}")
    if not target.is_text and (target.array[is_counted] == PADDING).any():
        raise ValueError(f"target has {PADDING}, which usually marks padding. Set ignore_index={PADDING}.")


def _ignore_index(ignored: Label | None, classes: Classes) -> int | None:
    """The mask leaves its rows out. If it is a class, this also keeps it out of the averages."""
    if ignored is not None and ignored in classes.labels:
        return classes.labels.index(ignored)
    return ignored if isinstance(ignored, int) and not 0 <= ignored < len(classes.labels) else None


def _to_indices(values: InputValues, is_counted: np.ndarray, classes: Classes) -> np.ndarray:
    """Places that do not count get some class."""
    if classes.labels == list(range(len(classes.labels))):
        return np.where(is_counted, values.array, 0).astype(np.int64)
    usable = [label for label in classes.labels if isinstance(label, str) == values.is_text]
    in_sorted_order = sorted(usable)
    index_of = {label: index for index, label in enumerate(classes.labels)}
    indices = np.array([index_of[label] for label in in_sorted_order])
    positions = np.searchsorted(np.array(in_sorted_order), values.array)
    return indices[positions.clip(max=len(indices) - 1)]


# The predictions as `update` takes them, the classes, and the options that follow.
_Reading = tuple[np.ndarray, Classes, dict[str, Any]]


class _Encoder:
    """Has a method for each form that the predictions can have."""

    def __init__(self, target: InputValues, is_counted: np.ndarray, request: Request) -> None:
        self.target = target
        self._is_counted = is_counted
        self._request = request
        self._options = request.options
        true = target.distinct(is_counted)
        self.finder = ClassFinder(
            true=true,
            categories=target.categories,
            class_names=self._options.class_names,
            num_classes=self._options.num_classes,
            pos_label=request.pos_label,
            ignored=request.ignored,
            notes=similar_labels_note(true),
        )

    def are_scores(self, preds: InputValues) -> bool:
        """For predictions in the shape of the target."""
        if preds.is_text or (preds.categories is not None and preds.are_whole(self._is_counted)):
            if self._options.scores:
                raise ValueError(f"scores={self._options.scores!r}, but preds holds labels. Remove the option.")
            return False
        if self._options.scores or self._request.only_ranks_scores or not preds.are_whole(self._is_counted):
            return True
        if not preds.is_float:
            return False

        # Whole floats are labels after a merge or a missing value in pandas, and scores after a decision tree.
        true = self.finder.true
        predicted = preds.distinct(self._is_counted)
        has_many_classes = max(len(true), self._options.num_classes or 0, len(self._options.class_names or ())) > 2
        if has_many_classes or self._options.task == "multiclass":
            return False
        are_0_and_1 = {*true, *predicted} <= {0, 1}
        # As a score of the class 0, a 1 would mean the opposite of the label 1.
        if self.target.is_text or (are_0_and_1 and self._request.pos_label != 0):
            return True
        if not are_0_and_1 and (set(predicted) <= set(true) or {*true, *predicted} <= {-1, 1}):
            return False
        raise ValueError(
            f"preds holds the whole numbers {listed(predicted)} as floats, and target has {listed(true)}, so they "
            "could be scores or labels. For scores set scores='logits' or scores='probabilities'. For labels pass "
            "preds.astype(int)."
        )

    def with_one_score(self, preds: InputValues) -> _Reading:
        classes = self.finder.for_one_score()
        if self._options.task == "multiclass" or len(classes.labels) > 2:
            raise ValueError(
                "preds has one score for each sample, but a multiclass task needs one for each class. Pass them "
                "all, or remove task and class_names. If target is one-hot, pass target.argmax(1)."
            )
        classes = self._with_positive(classes, self._class_of_column(preds, classes), "preds holds one class's scores")
        # Whole numbers that are only ranked stay as they are: the pipeline knows that 0 and 1 alone are no scores.
        return preds.array, classes, {"task": self._binary_task(classes)}

    def with_labels(self, preds: InputValues) -> _Reading:
        finder = self.finder
        says_positive = preds.array.dtype.kind == "b" and not set(finder.true) <= {0, 1}
        if says_positive:
            classes = finder.for_one_score()
            classes = self._with_positive(classes, self._class_of_column(preds, classes), "preds holds True and False")
            return preds.array, classes, {"task": "binary"}
        if preds.is_text != self.target.is_text:
            preds = self._in_form_of_target(preds)

        predicted = preds.distinct(self._is_counted)
        finder.notes |= similar_labels_note([*finder.true, *predicted])
        classes = finder.for_labels(predicted, self._request.listed_labels)
        is_binary = self._asks_for_binary(classes) or (classes.has_positive and self._options.task != "multiclass")
        if is_binary:
            classes = self._with_positive(classes, self._request.pos_label, "The task is binary")
        task = self._binary_task(classes) if is_binary else "multiclass"
        return _to_indices(preds, self._is_counted, classes), classes, {"task": task}

    def with_columns(self, preds: InputValues) -> _Reading:
        options = self._options
        if self.target.lengths is not None:
            options = replace(options, class_dim=options.class_dim or -1)
        _, count, axis = infer_task(preds.array.shape, self.target.array.shape, False, options, None)
        assert axis is not None
        if preds.is_text:
            raise ValueError("preds has several texts for each target. Give one label, or a score for each class.")
        rows_count = self._is_counted.reshape(np.delete(preds.array.shape, axis))
        preds.check_nothing_is_missing(np.expand_dims(rows_count, axis), MISSING_PREDS_ADVICE)

        classes = self.finder.for_columns(count, column_names(preds))
        is_binary = self._asks_for_binary(classes)
        if is_binary:
            classes = self._with_positive(classes, self._request.pos_label, "The task is binary")
        array = preds.array
        if classes.columns not in (None, list(range(count))):
            array = np.take(array, classes.columns, axis)  # type: ignore[arg-type]
        return array, classes, {"task": "binary" if is_binary else "multiclass", "class_dim": options.class_dim}

    def _asks_for_binary(self, classes: Classes) -> bool:
        if self._options.task == "multiclass":
            if self._request.pos_label is not None:
                raise ValueError("pos_label is for a binary task, but task='multiclass'. Remove one of them.")
            return False
        if self._options.task == "binary" and len(classes.labels) > 2:
            raise ValueError(
                f"task='binary' has 2 classes, but there are {len(classes.labels)}: {listed(classes.labels, 10)}. "
                "Remove task. If preds holds whole numbers as scores, set scores='logits'."
            )
        needs_positive = self._options.task == "binary" or self._request.needs_positive
        return self._request.pos_label is not None or (needs_positive and len(classes.labels) == 2)

    def _binary_task(self, classes: Classes) -> str | None:
        """Zeros and ones with several more axes could also be one-hot or multilabel. The pipeline then asks."""
        could_be_labels = self.target.array.ndim > 2 and classes.labels == [0, 1] and self._request.pos_label is None
        return self._options.task if could_be_labels else "binary"

    def _class_of_column(self, preds: InputValues, classes: Classes) -> Label | None:
        """`pos_label`, or the class that a single column is named after. A number can be just its position."""
        pos_label = self._request.pos_label
        name = preds.names[0] if preds.names else None
        if not isinstance(name, str):
            return pos_label
        if name not in classes.labels:
            return self._class_in_name(name, classes)
        if pos_label not in (None, name):
            raise ValueError(
                f"pos_label={pos_label!r}, but preds is the column {name!r}, which names the other class. Pass the "
                f"column {pos_label!r}, or both columns."
            )
        return name

    def _class_in_name(self, name: str, classes: Classes) -> Label | None:
        """`pos_label`, once it is checked against a name such as "p_no". Such a name is too loose to decide."""
        pos_label = self._request.pos_label
        positive = pos_label if pos_label is not None or not classes.has_positive else classes.labels[1]
        named = [label for label in classes.labels if set(words_of(str(label))) <= set(words_of(name))]
        is_confirmed = pos_label is not None and not self.target.is_text
        if positive is not None and named and positive not in named and not is_confirmed:
            self.finder.notes[codes.CLASSES_ASSUMED] = (
                f"The column {name!r} was taken for the score of the class {positive!r}, but its name has "
                f"{named[0]!r}. If it is that class's score, set pos_label={named[0]!r}. Otherwise rename the column."
            )
        return pos_label

    def _with_positive(self, classes: Classes, pos_label: Label | None, reason: str) -> Classes:
        if pos_label is not None:
            return classes.with_positive(pos_label)
        if classes.has_positive:
            return classes
        first, second = classes.labels
        raise ValueError(
            f"{reason}, but it is not clear whether {first!r} or {second!r} is the positive class. Say which: "
            f"pos_label={second!r} or pos_label={first!r}."
        )

    def _in_form_of_target(self, preds: InputValues) -> InputValues:
        """Class indices beside names, or names beside class indices."""
        predicted = preds.distinct(self._is_counted)
        names = list(self._options.class_names or ())
        known: Sequence[Label] = names if preds.is_text else range(len(names))
        if not set(predicted) <= set(known):
            raise ValueError(
                f"preds has the labels {listed(predicted)}, but target has {listed(self.finder.true)}. Give both in "
                "one form, or list the name of each class index from 0 on: class_names=[...]."
            )
        indices = _to_indices(preds, self._is_counted, Classes.of(known))
        if not preds.is_text:
            return replace(preds, array=np.array(names)[indices])
        labels = self.finder.for_labels([], []).labels
        return replace(preds, array=np.array(labels)[indices])
