"""The metrics and options of `evaluate`, before and after the data has shown its classes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from lightning_evalkit.evaluation_function.classes import Classes
from lightning_evalkit.evaluation_function.encoding import Encoded, Request
from lightning_evalkit.evaluation_function.values import Label, as_label
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.entities import EntityMetric
from lightning_evalkit.metrics.mcc_and_kappa import CohenKappa
from lightning_evalkit.metrics.registry import Metrics, resolve_metrics
from lightning_evalkit.options import DATA_OPTIONS, IGNORE_NAN, Options
from lightning_evalkit.report import codes

_DEFAULTS: dict[str, Any] = {"intervals": 0.95, "save_predictions": True}
# The options of `Evaluator` that are about other processes.
_OF_RANKS = ("loader", "process_group")
_USUAL_NAMES = {"sample_weight": "weights", "target_names": "class_names", "y_true": "target", "y_pred": "preds"}


class EvaluationSettings:
    """`labels` and `ignore_index` name the user's own labels here. Only `collection` turns them into classes."""

    def __init__(self, metrics: Metrics | None, pos_label: Any, options: Mapping[str, Any]) -> None:
        _check_names(options)
        given = _DEFAULTS | {name: value for name, value in options.items() if name not in _OF_RANKS}
        self._labels = _read_labels(given.pop("labels", None))
        ignored_text = str(given.pop("ignore_index")) if _is_text_label(given.get("ignore_index")) else None
        self._has_default_metrics = metrics is None
        self._metrics = resolve_metrics(metrics)
        self._options = Options.create(**given)

        # It checks the options, and adds what the metric modules say about the data.
        collection = MetricCollection(self._metrics, self._options)
        shared = collection.options
        if ignored_text is not None and shared.ignore_index is not None:
            raise ValueError(f"ignore_index={ignored_text!r}, but a metric has {shared.ignore_index!r}. Set it once.")
        self._options = replace(self._options, **{name: getattr(shared, name) for name in DATA_OPTIONS})
        ignores_missing = shared.ignore_index == IGNORE_NAN
        averages = [metric.options.average for metric in collection.metrics.values()]
        self.request = Request(
            options=replace(shared, ignore_index=None),
            pos_label=None if pos_label is None else as_label(pos_label),
            ignored=None if ignores_missing else ignored_text or shared.ignore_index,
            ignores_missing=ignores_missing,
            listed_labels=self._listed_classes(),
            needs_positive=shared.threshold is not None or "binary" in averages,
            only_ranks_scores=all(metric.only_ranks_scores for metric in self._metrics.values()),
        )

    def collection(self, encoded: Encoded) -> MetricCollection:
        """For the data as it is encoded."""
        metrics = {name: self._for_classes(metric, encoded.classes) for name, metric in self._metrics.items()}
        if self._has_default_metrics and not encoded.has_scores:
            metrics = {name: metric for name, metric in metrics.items() if not metric.only_ranks_scores}
        options = self._options.updated(**encoded.options)
        labels = self._translated(self._labels, encoded.classes, options.class_names)
        return MetricCollection(metrics, options.updated(labels=labels))

    def notes(self, classes: Classes | None) -> dict[str, str]:
        """The warning for a metric that needs ordered classes, if the alphabet has ordered them."""
        ordered = [name for name, m in self._metrics.items() if isinstance(m, CohenKappa) and m.weighting]
        if not ordered or classes is None or not classes.are_alphabetical or len(classes.labels) < 3:
            return {}
        return {
            codes.ALPHABETICAL_ORDER: (
                f"{ordered[0]} depends on the order of the classes, which is now that of the alphabet: "
                f"{listed(classes.labels, 10)}. List them from lowest to highest: class_names=[...]."
            )
        }

    def _listed_classes(self) -> list[Label]:
        """For a metric of entities, `labels` can name their types, which are no classes."""
        if any(isinstance(metric, EntityMetric) for metric in self._metrics.values()):
            return []
        of_metrics = [label for metric in self._metrics.values() for label in metric.options.labels or ()]
        return [*(self._labels or ()), *of_metrics]

    def _for_classes(self, metric: Metric, classes: Classes | None) -> Metric:
        """A copy that leaves it to the evaluation to say what the data is."""
        labels = self._translated(metric.options.labels, classes, None)
        return metric.with_options(**dict.fromkeys(DATA_OPTIONS), labels=labels)

    def _translated(
        self, labels: Sequence[Label] | None, classes: Classes | None, names: Sequence[str] | None
    ) -> tuple[Label, ...] | None:
        """The user's labels as the names of their classes."""
        if labels is None:
            return None
        if classes is None:  # The columns of a multilabel task can have numbers as names.
            by_name = not self._options.class_names and all(str(label) in (names or ()) for label in labels)
            return tuple(str(label) if by_name else label for label in labels)
        name_of = dict(zip(classes.labels, classes.names, strict=True))
        if isinstance(classes.labels[0], str):
            name_of |= dict(enumerate(self._options.class_names or ()))
        unknown = [label for label in labels if label not in name_of and not isinstance(label, str)]
        if unknown:
            raise ValueError(
                f"labels has {listed(unknown)}, but the classes are {listed(classes.labels, 10)}. List some of these."
            )
        return tuple(name_of.get(label, label) for label in labels)


def _check_names(options: Mapping[str, Any]) -> None:
    known = [option.name for option in fields(Options)]
    for name, value in options.items():
        if name in _OF_RANKS and value is not None:
            raise ValueError(
                f"evaluate() runs on this process's data alone, so {name} has no meaning. To evaluate the data of "
                "all ranks together, use Evaluator."
            )
        if name not in (*known, *_OF_RANKS):
            advice = f"Its options are {', '.join(known)}."
            if name in _USUAL_NAMES:
                advice = f"Here it is called {_USUAL_NAMES[name]}."
            raise TypeError(f"evaluate() has no option {name!r}. {advice}")


def _is_text_label(value: Any) -> bool:
    return isinstance(value, str) and value != str(math.nan)


def _read_labels(labels: Any) -> list[Label] | None:
    if labels is None:
        return None
    is_sequence = np.iterable(labels) and not isinstance(labels, str | bytes | Mapping | set | frozenset)
    items = [as_label(label) for label in labels] if is_sequence else []
    if not items:
        raise ValueError(f"labels={labels!r:.200} must be a list of classes, such as [1, 2] or ['cat', 'dog'].")
    return items
