"""Precision, recall and F1 of whole entities, such as the names in a text."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multilabel, Task
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.averaging import average_counts
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.precision_recall_f1 import f_beta, precision, recall
from lightning_evalkit.metrics.value import EntityTypes, MetricValue
from lightning_evalkit.options import DEFAULT
from lightning_evalkit.states.base import State
from lightning_evalkit.states.entity_counts import EntityCounts, tags_of
from lightning_evalkit.states.entity_tags import OUTSIDE, SCHEMES


class EntityMetric(Metric):
    """An entity is right if its type, its first token and its last token are. A subclass writes `formula`."""

    _arguments = ("strict", "scheme")

    def __init__(
        self, task: str | None = None, *, strict: bool = False, scheme: str | None = None, **options: Any
    ) -> None:
        # Predicted tags, `(B, T)` like their targets, would otherwise be read as a multilabel task.
        super().__init__(task or "multiclass", **options)
        if not isinstance(strict, bool):
            raise ValueError(f"strict={strict!r} must be True or False.")
        if scheme not in (None, *SCHEMES):
            raise ValueError(f"scheme={scheme!r} is not supported. Use one of {listed(SCHEMES)}.")
        if scheme and not strict:
            raise ValueError(
                f"scheme={scheme!r} has no effect, as the default rules read every scheme. Remove it, or set "
                "strict=True."
            )
        self.strict = strict
        self.scheme = scheme

    def formula(self, counts: Counts) -> np.ndarray:
        """The value of each entity type."""
        raise NotImplementedError

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        self._check_tags(input_format)
        return (EntityCounts(self.thresholds_for(input_format), self.strict, is_iob1=self.scheme == "IOB1"),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        counts = states[0]
        covered = self.covered_classes(input_format)
        # As in seqeval, an average covers the types that are a target or a prediction.
        included = covered if self.options.labels else counts.support + counts.fp > 0
        average = self.average_for(input_format.task)
        result = average_counts(self.formula, counts, average, self.options.zero_division, covered, included)
        support = counts.support if input_format.has_weights else counts.support.astype(np.int64)
        return replace(result, entity_types=EntityTypes(self.per_class_names(input_format), support))

    def average_for(self, task: Task) -> str | None:
        return "micro" if self.options.average in (DEFAULT, "binary") else self.options.average

    def averages_classes(self, task: Task) -> bool:
        return True

    def needs_whole_samples(self, task: Task) -> bool:
        return True

    def per_class_names(self, input_format: InputFormat) -> list[str]:
        return list(tags_of(input_format).type_names)

    def listed_classes(self, input_format: InputFormat) -> tuple[int, ...] | None:
        labels = self.options.labels
        if labels is None:
            return None
        tags = tags_of(input_format)
        types = tags.types[:-1].tolist()
        type_of: dict[int | str, int] = dict(enumerate(types))
        type_of.update(zip(input_format.class_names(), types, strict=True))
        type_of.update({name: index for index, name in enumerate(tags.type_names)})
        unknown = [label for label in labels if label not in type_of]
        chosen = [type_of[label] for label in labels if type_of.get(label, OUTSIDE) != OUTSIDE]
        if unknown or not chosen:
            raise ValueError(
                f"labels has {listed(unknown or labels)}, but the entity types of {self.name} are "
                f"{listed(tags.type_names)}. List some of these, or their tags."
            )
        return tuple(dict.fromkeys(chosen))

    def covered_classes(self, input_format: InputFormat) -> np.ndarray:
        types = np.arange(len(tags_of(input_format).type_names))
        return np.isin(types, self.listed_classes(input_format) or types)

    def _check_tags(self, input_format: InputFormat) -> None:
        if isinstance(input_format.task, Multilabel):
            raise ValueError(
                f"{self.name} needs one tag for each token, but the task is multilabel. Remove task, and pass "
                "(B, T, C) scores and (B, T) targets."
            )
        if input_format.declared_class_names is None:
            raise ValueError(
                f"{self.name} needs to know each class's tag. Set class_names, as in class_names=['O', 'B-PER', "
                "'I-PER'], or for a Hugging Face model class_names=model.config.id2label."
            )
        tags = tags_of(input_format)
        is_iobes = tags.uses("E") or tags.uses("S")
        if self.scheme and is_iobes != (self.scheme == "IOBES"):
            raise ValueError(
                f"scheme={self.scheme!r} does not fit the tags {listed(input_format.class_names())}: only IOBES has "
                "tags that start with E or S. Correct or remove scheme."
            )


class EntityPrecision(EntityMetric):
    """The share of the predicted entities that are right, in type and extent. Its name is "entity_precision".

    Args:
        task: "multiclass" by default. "binary" is for one score a token, with tags such as "O" and "I-GENE".
        strict: If True, only well-formed entities count, as in seqeval's strict mode.
        scheme: For `strict=True`: "IOB1", "IOB2" or "IOBES". By default the tags tell IOB2 from IOBES.
        class_names: The tag of each class, such as "O", "B-PER" and "I-PER".
        **options: The other options of all metrics, such as `ignore_index`. `EntityF1` says more.

    Example:
        >>> from lightning_evalkit import EntityPrecision
        >>> metric = EntityPrecision(class_names=["O", "B-PER", "I-PER"])
        >>> metric([[1, 2, 0, 1]], [[1, 2, 0, 0]]).item()
        0.5
    """

    name = "entity_precision"

    def formula(self, counts: Counts) -> np.ndarray:
        return precision(counts)


class EntityRecall(EntityMetric):
    """The share of the true entities that are found, in type and extent. Its name is "entity_recall".

    Args:
        task: "multiclass" by default. "binary" is for one score a token, with tags such as "O" and "I-GENE".
        strict: If True, only well-formed entities count, as in seqeval's strict mode.
        scheme: For `strict=True`: "IOB1", "IOB2" or "IOBES". By default the tags tell IOB2 from IOBES.
        class_names: The tag of each class, such as "O", "B-PER" and "I-PER".
        **options: The other options of all metrics, such as `ignore_index`. `EntityF1` says more.

    Example:
        >>> from lightning_evalkit import EntityRecall
        >>> metric = EntityRecall(class_names=["O", "B-PER", "I-PER"])
        >>> metric([[1, 2, 0, 0]], [[1, 2, 0, 1]]).item()
        0.5
    """

    name = "entity_recall"

    def formula(self, counts: Counts) -> np.ndarray:
        return recall(counts)


class EntityF1(EntityMetric):
    """F1 of whole entities, as conlleval and seqeval compute it. Its name is "entity_f1".

    An entity is right if its type, its first token and its last token are. Each sample is a sequence of tokens.
    Those that are ignored or masked are skipped, so an entity continues across sub-word tokens.

    Args:
        task: "multiclass" by default. "binary" is for one score a token, with tags such as "O" and "I-GENE".
        strict: By default, as in conlleval, a tag that cannot continue an entity starts one, such as "I-PER" after
            "O". With True, as in seqeval's strict mode, only well-formed entities count.
        scheme: For `strict=True`: "IOB1", "IOB2" or "IOBES". By default the tags tell IOB2 from IOBES.
        class_names: The tag of each class, such as "O", "B-PER" and "I-PER".
        average: "micro" (the default) counts all entities alike. "macro", "weighted" and None go over the types.
        labels: The entity types that count, such as "PER". A tag stands for its type.
        **options: The other options of all metrics, such as `ignore_index`. `__init__` lists them.

    Example:
        One of two names is cut short:

        >>> from lightning_evalkit import EntityF1
        >>> metric = EntityF1(class_names=["O", "B-PER", "I-PER"])
        >>> metric([[1, 0, 0, 1]], [[1, 2, 0, 1]]).item()
        0.5
    """

    name = "entity_f1"

    def formula(self, counts: Counts) -> np.ndarray:
        return f_beta(counts, beta=1)
