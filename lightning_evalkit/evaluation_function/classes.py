"""Finds which classes there are, in which order, and which one is positive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lightning_evalkit.evaluation_function.column_names import (
    as_numbers,
    labels_of_columns,
    match_columns,
    shuffled_indices,
    without_common_parts,
    words_of,
)
from lightning_evalkit.evaluation_function.values import Label
from lightning_evalkit.messages import counted, listed
from lightning_evalkit.report import codes

# What PyTorch and Hugging Face put where there is no target.
PADDING = -100
# In these pairs of labels everybody takes 1 for the positive class. False and True are equal to the first.
_USUAL_PAIRS = ([0, 1], [-1, 1])


@dataclass(frozen=True)
class Classes:
    # The user's label for each class index.
    labels: list[Label]
    names: list[str]
    # With a score for each class, the column of each. None if they are in order.
    columns: list[int] | None = None
    # Whether there are two, and the second is known to be the positive one.
    has_positive: bool = False
    # Whether nothing but the alphabet gave them their order.
    are_alphabetical: bool = False

    @classmethod
    def of(cls, labels: Sequence[Label]) -> Classes:
        """Named as their labels are."""
        return cls(list(labels), [str(label) for label in labels], has_positive=list(labels) in _USUAL_PAIRS)

    def in_order(self, labels: Sequence[Label]) -> Classes:
        position_of = {label: position for position, label in enumerate(self.labels)}
        order = [position_of[label] for label in labels]
        columns = self.columns or range(len(order))
        return Classes(
            labels=[self.labels[position] for position in order],
            names=[self.names[position] for position in order],
            columns=[columns[position] for position in order],
            has_positive=list(labels) in _USUAL_PAIRS,
        )

    def with_positive(self, pos_label: Label) -> Classes:
        """`pos_label` is a label, or else a name."""
        if len(self.labels) > 2:
            raise ValueError(
                f"pos_label={pos_label!r} picks the positive one of two classes, but there are {len(self.labels)}: "
                f"{listed(self.labels)}. For the values of one class, pass labels=[{pos_label!r}] instead."
            )
        known = self.labels if pos_label in self.labels else self.names
        if pos_label not in known:
            raise ValueError(f"pos_label={pos_label!r}, but the classes are {listed(self.labels)}. Give one of them.")
        positive = known.index(pos_label)  # type: ignore[arg-type]
        return replace(self.in_order([self.labels[1 - positive], self.labels[positive]]), has_positive=True)


@dataclass
class ClassFinder:
    """Has a method for each form that the predictions can have. What it has to assume goes into `notes`."""

    # The sorted labels of the targets that count, and the categories of their column.
    true: list[Label]
    categories: list[Label] | None
    class_names: Sequence[str] | None
    num_classes: int | None
    pos_label: Label | None
    # The label of `ignore_index`.
    ignored: Label | None
    notes: dict[str, str] = field(default_factory=dict)

    def for_labels(self, predicted: Sequence[Label], asked_for: Sequence[Label]) -> Classes:
        """Each label that is true or predicted is a class, and so is each that the option `labels` asks for."""
        seen = _sorted_union(self.true, predicted)
        if self.class_names:
            return self._from_class_names(seen)
        if self.num_classes and self.num_classes != len(seen) and not self._has_text:
            return self._numbered(seen, max(self.num_classes, 2), f"num_classes={self.num_classes}")
        self._note_only_predicted(predicted)

        same_kind = [label for label in asked_for if isinstance(label, str) == self._has_text]
        labels = _sorted_union(seen, same_kind)
        if self.categories:
            # Unused categories would keep a binary task from being one.
            in_order = [label for label in self.categories if label in labels or self.pos_label is None]
            labels = in_order + [label for label in labels if label not in in_order]
        if self.num_classes not in (None, max(len(labels), 2)):
            raise ValueError(
                f"num_classes={self.num_classes}, but the labels are {listed(labels, 10)}. Remove num_classes, or "
                "list all classes in class_names."
            )
        if len(labels) <= 2:
            return self._pair(labels)
        return replace(Classes.of(labels), are_alphabetical=self._has_text and not self.categories)

    def for_one_score(self) -> Classes:
        """The two classes of a binary task, of which the positive one may still be open."""
        if len(self.true) > 2:
            raise ValueError(
                f"preds has one score for each sample, which suits two classes, but target has {len(self.true)}: "
                f"{listed(self.true, 10)}. Give a column of scores for each class. For one class against the rest, "
                f"pass (target == {self.true[-1]!r}). If a label marks unknown targets, give it as ignore_index."
            )
        if self.class_names:
            return self._from_class_names(self.true)
        has_two_categories = self.categories is not None and len(self.categories) == 2
        return self._pair(self.categories if self.categories and has_two_categories else self.true)

    def for_columns(self, count: int, names: Sequence[str]) -> Classes:
        """For `count` scores in each row. `names` are those of the columns, if they have any."""
        if self.class_names:
            return self._for_columns_with_class_names(count, names)
        if names:
            return self._for_named_columns(names)
        if not self._has_text:
            return self._numbered(self.true, count, f"preds has {count} scores for each sample")

        labels = self._with_ignored(self.true, count)
        if self.categories and len(self.categories) == count:
            labels = self.categories
        if len(labels) != count:
            raise ValueError(
                f"preds has {count} scores for each sample, but target has {counted(len(labels), 'label')}: "
                f"{listed(labels, 10)}. Name the class of each column, in their order: class_names=[...]. A "
                "scikit-learn model has them in model.classes_."
            )
        if labels != sorted(labels):
            raise ValueError(
                f"The columns of preds have no names, and could be in the order of target's categories, "
                f"{listed(labels)}, or sorted, as scikit-learn has them. Say which: class_names={labels!r:.300} or "
                f"class_names={sorted(labels)!r:.300}."
            )
        return self._in_sorted_order(labels)

    @property
    def _has_text(self) -> bool:
        return isinstance(self.true[0], str)

    def _pair(self, labels: Sequence[Label]) -> Classes:
        """Adds the other class if there is only one."""
        usual = next((pair for pair in _USUAL_PAIRS if set(labels) <= set(pair)), None)
        lacks_positive = len(labels) == 1 and self.pos_label not in (usual or labels)
        if self.pos_label is not None and lacks_positive and isinstance(self.pos_label, str) == self._has_text:
            return Classes.of([labels[0], self.pos_label])
        if usual is not None:
            return Classes.of([False, True] if isinstance(self.true[0], bool) and 0 in usual else usual)
        return Classes.of([labels[0], f"not {labels[0]}"] if len(labels) == 1 else labels)

    def _numbered(self, seen: Sequence[Label], count: int, reason: str) -> Classes:
        """For numbers as labels. `reason` says why there are `count` classes."""
        if isinstance(seen[0], bool) and count == 2:
            return Classes.of([False, True])
        numbers = [int(label) for label in seen]
        if numbers[0] >= 0 and numbers[-1] < count:
            may_start_at_one = numbers[0] == 1 and self.ignored != 0 and 2 * len(numbers) >= count > 2
            if may_start_at_one:
                self.notes[codes.CLASSES_ASSUMED] = (
                    f"The labels were read as the classes 0 to {count - 1}, but 0 never occurs. If they run from 1 "
                    f"to {count}, pass (target - 1). If they do run from 0, set class_names."
                )
            return Classes.of(range(count))
        if numbers[0] >= 1 and numbers[-1] == count:
            return Classes.of(range(1, count + 1))
        if count == 2 and set(numbers) <= {-1, 1}:
            return Classes.of([-1, 1])
        labels = self._with_ignored(seen, count)
        if len(labels) == count:
            return self._in_sorted_order(labels)
        raise ValueError(
            f"{reason}, but there are {counted(len(seen), 'label')}: {listed(seen, 10)}. List the label of each "
            "class, in their order: class_names=[...]. If a label marks unknown targets, give it as ignore_index."
        )

    def _with_ignored(self, labels: Sequence[Label], count: int) -> list[Label]:
        """The label of `ignore_index` can be one of the `count` classes."""
        is_a_class = len(labels) + 1 == count and self.ignored not in (None, PADDING, str(PADDING))
        if self.ignored is not None and is_a_class and isinstance(self.ignored, str) == self._has_text:
            return _sorted_union(labels, [self.ignored])
        return list(labels)

    def _in_sorted_order(self, labels: list[Label]) -> Classes:
        self.notes[codes.CLASSES_ASSUMED] = (
            f"The columns or classes were taken to be the labels in sorted order, as in scikit-learn: "
            f"{listed(labels, 10)}. To confirm or change that, list the labels in their order: "
            f"class_names={labels if len(labels) <= 10 else '[...]'}."
        )
        return replace(Classes.of(labels), are_alphabetical=self._has_text)

    def _for_named_columns(self, names: Sequence[str]) -> Classes:
        labels = labels_of_columns(names, self.true)
        if labels is not None and not self._has_text:
            return Classes.of(labels).in_order(sorted(labels))
        if labels is not None:
            has_all_categories = self.categories is not None and set(self.categories) == set(labels)
            return Classes.of(labels).in_order(self.categories if self.categories and has_all_categories else labels)
        # Names such as "class_1" to "class_3" can well count from 1 where the labels count from 0.
        numbers = as_numbers(without_common_parts(names)) or []
        if self._has_text or as_numbers(names) is not None or numbers != sorted(numbers):
            unmatched = [label for label in self.true if str(label) not in names]
            raise ValueError(
                f"target has {listed(unmatched)}, but the columns of preds are {listed(names, 10)}. They are matched "
                "by name. Rename the columns to the labels, or name the class of each: class_names=[...]."
            )
        classes = self._numbered(self.true, len(names), f"preds has the {len(names)} columns {listed(names)}")
        if len(names) == 2:  # Many tools put the positive class first.
            self.notes[codes.CLASSES_ASSUMED] = (
                f"The column {names[0]!r} was taken for the label {classes.labels[0]!r}, and {names[1]!r} for "
                f"{classes.labels[1]!r}. To confirm or change that, list the columns in the order of the labels: "
                f"class_names={list(names)} or class_names={list(names)[::-1]}."
            )
        return replace(classes, names=list(names))

    def _for_columns_with_class_names(self, count: int, names: Sequence[str]) -> Classes:
        classes = self._from_class_names(self.true)
        if len(classes.labels) != count:
            raise ValueError(
                f"class_names has {len(classes.labels)} names, but preds has {count} scores for each sample. Give "
                "one name for each."
            )
        if not names:
            return classes
        for wanted in (classes.names, [str(label) for label in classes.labels]):
            columns = match_columns(names, wanted)
            if columns is not None:
                return replace(classes, columns=columns)
        columns = shuffled_indices(names)
        if columns is not None:
            return replace(classes, columns=columns)
        if _names_another_class(names, classes.names):
            raise ValueError(
                f"The columns of preds are {listed(names, 10)}, but class_names has {listed(classes.names, 10)}. "
                "Make them the same names, or remove class_names."
            )
        return classes

    def _from_class_names(self, seen: Sequence[Label]) -> Classes:
        """As for `Evaluator`, numbers are indices into `class_names`. Only those that cannot be are read otherwise."""
        names = list(self.class_names or ())
        if len(names) == 1:  # The name of the positive class.
            others = [str(label) for label in seen if label != names[0] and self._has_text]
            names.insert(0, others[0] if others else f"not {names[0]}")
        named_numbers = as_numbers(names)
        are_named = named_numbers is not None and set(seen) <= set(named_numbers)
        labels: list[Label]
        if self._has_text:
            unknown = [label for label in seen if label not in names]
            if unknown:
                raise ValueError(
                    f"The labels have {listed(unknown)}, but class_names has {listed(names, 10)}. Correct one of them."
                )
            labels = list(names)
        elif set(seen) <= set(range(len(names))):
            labels = list(range(len(names)))
            if are_named and named_numbers != labels:
                self.notes[codes.CLASSES_ASSUMED] = (
                    f"The labels were read as positions in class_names, so the label 0 is the class {names[0]!r}. If "
                    "they are the names themselves, pass them as text, as in target.astype(str)."
                )
        elif named_numbers is not None and are_named:
            labels = named_numbers
        else:
            labels = self._numbered(seen, len(names), f"class_names has {len(names)} names").labels
        is_unusual_order = labels[::-1] in _USUAL_PAIRS
        return Classes(labels, names, has_positive=len(names) == 2 and not is_unusual_order)

    def _note_only_predicted(self, predicted: Sequence[Label]) -> None:
        """It can be chance. But numbers may be scores, or count from another start than the target's."""
        known = {*self.true, self.ignored, *(self.categories or ())}
        only_predicted = [label for label in predicted if label not in known]
        is_usual_pair = any({*self.true, *predicted} <= set(pair) for pair in _USUAL_PAIRS)
        if not only_predicted or is_usual_pair or (self._has_text and len(only_predicted) < len(predicted)):
            return
        advice = "Check that both use the same names."
        if not self._has_text:
            advice = "Check that both number the classes alike. If preds holds scores, set scores='logits'."
        self.notes[codes.ONLY_PREDICTED] = (
            f"preds has {listed(only_predicted)}, and target only has {listed(self.true, 10)}. Each counts as a "
            f"class that is never right. {advice}"
        )


def similar_labels_note(labels: Sequence[Label]) -> dict[str, str]:
    """The warning about labels that differ only in case or in outer spaces, if there are any."""
    by_plain_form: dict[str, list[str]] = {}
    for label in dict.fromkeys(labels):
        if isinstance(label, str):
            by_plain_form.setdefault(label.strip().casefold(), []).append(label)
    similar = [" and ".join(map(repr, forms)) for forms in by_plain_form.values() if len(forms) > 1]
    if not similar:
        return {}
    more = f", and {len(similar) - 3:,} more like them" if len(similar) > 3 else ""
    return {
        codes.SIMILAR_LABELS: (
            f"Some labels differ only in case or outer spaces, and count as different classes: "
            f"{'; '.join(similar[:3])}{more}. If they mean the same, clean them, as with .str.strip().str.lower()."
        )
    }


def _names_another_class(columns: Sequence[str], class_names: Sequence[str]) -> bool:
    """Whether a column's name holds that of a class at another position, and not that of its own."""
    for column, own in zip(columns, class_names, strict=True):
        words = set(words_of(column))
        named = [name for name in class_names if words_of(name) and words.issuperset(words_of(name))]
        if named and own not in named:
            return True
    return False


def _sorted_union(first: Sequence[Label], second: Sequence[Label]) -> list[Label]:
    return sorted({*first, *second})
