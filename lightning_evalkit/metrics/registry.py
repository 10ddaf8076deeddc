"""Metrics by name, the names under which a set of them is reported, and how a report remembers them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.metrics import (
    accuracy,
    auroc,
    calibration_line,
    clinical,
    confusion_matrix,
    dice,
    entities,
    mcc_and_kappa,
    precision_recall_curve,
    precision_recall_f1,
    probability_metrics,
)
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.options import to_plain
from lightning_evalkit.report.metric_names import ALIASES

Metrics = Sequence[str | Metric] | Mapping[str, str | Metric]
DEFAULT_METRICS = ("accuracy", "precision", "recall", "f1", "auroc")

# Every metric class in these modules is built in, and can be asked for by its `name`.
_MODULES = (
    accuracy,
    auroc,
    calibration_line,
    clinical,
    confusion_matrix,
    dice,
    entities,
    mcc_and_kappa,
    precision_recall_curve,
    precision_recall_f1,
    probability_metrics,
)
_BUILT_IN: dict[str, type[Metric]] = {
    class_name: value
    for module in _MODULES
    for class_name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Metric)
}
_BY_NAME: dict[str, Callable[[], Metric]] = {
    **{metric_class.name: metric_class for metric_class in _BUILT_IN.values() if metric_class.name},
    "auroc_ovo": partial(auroc.AUROC, multi_class="ovo"),
    "kappa_linear": partial(mcc_and_kappa.CohenKappa, weighting="linear"),
    "kappa_quadratic": partial(mcc_and_kappa.CohenKappa, weighting="quadratic"),
    # The mean over the classes, also for a binary task.
    "miou": partial(precision_recall_f1.Jaccard, average="macro"),
}
# Names that come close to a metric, and how they differ from it.
_HINTS = {
    "map": "'average_precision' is a classifier's mAP: its default average is the mean over the classes.",
    "cross_entropy": "Did you mean 'log_loss'?",
    "subset_accuracy": "Did you mean 'exact_match'?",
}
# An example of the name, with the class and the argument that its number sets.
_BY_NAME_WITH_NUMBER: dict[str, tuple[Callable[..., Metric], str]] = {
    "f2": (precision_recall_f1.FBetaScore, "beta"),
    "top_5_accuracy": (accuracy.Accuracy, "top_k"),
    "auroc_at_fpr_0.1": (auroc.AUROC, "max_fpr"),
    "recall_at_precision_0.9": (precision_recall_curve.RecallAtPrecision, "min_precision"),
    "recall_at_fpr_0.01": (precision_recall_curve.RecallAtFPR, "max_fpr"),
    "precision_at_recall_0.9": (precision_recall_curve.PrecisionAtRecall, "min_recall"),
    "specificity_at_recall_0.9": (precision_recall_curve.SpecificityAtRecall, "min_recall"),
}
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e-\d+)?")


def names() -> list[str]:
    """Those with a number stand for all numbers."""
    return [*sorted(_BY_NAME), *_BY_NAME_WITH_NUMBER]


def by_name(name: str) -> Metric:
    """The metric is logged under `name`, also where that is an alias."""
    metric = _create(ALIASES.get(name, name))
    if metric is None:
        raise ValueError(
            f"There is no metric {name!r}.{_hint(name)} The names are {', '.join(names())}. These mean one of them: "
            f"{', '.join(ALIASES)}."
        )
    metric.name = name
    return metric


def _create(name: str) -> Metric | None:
    if name in _BY_NAME:
        return _BY_NAME[name]()
    number = _NUMBER.search(name)
    for example, (metric_class, argument) in _BY_NAME_WITH_NUMBER.items():
        if number and _NUMBER.sub("#", example) == _NUMBER.sub("#", name):
            return metric_class(**{argument: float(number.group())})
    return None


def _hint(name: str) -> str:
    """Only for another way to write a known name. A similar name, as fnr is to tnr, can be another metric."""
    hints = {known: f"Did you mean {known!r}?" for known in (*names(), *ALIASES)} | _HINTS
    for class_name, metric_class in _BUILT_IN.items():
        if metric_class.name:
            hints[class_name] = hints[metric_class.name]
    return next((f" {hint}" for known, hint in hints.items() if _letters(known) == _letters(name)), "")


def _letters(name: str) -> str:
    """`ROC-AUC` and `roc_auc_score` both give `rocauc`."""
    return re.sub(r"[\s_-]", "", name.lower()).removesuffix("score")


def resolve_metrics(metrics: Metrics | None) -> dict[str, Metric]:
    """From the user's `metrics` argument to modules by name. Those that share a name get their options appended."""
    metrics = to_plain(dict(metrics.items()) if isinstance(metrics, nn.ModuleDict) else metrics)
    if isinstance(metrics, str | Metric):
        metrics = [metrics]
    if metrics is None:
        metrics = DEFAULT_METRICS
    if not len(metrics):
        raise ValueError("metrics is empty. Name at least one, or leave it out for the default five.")
    if isinstance(metrics, Mapping):
        return {str(name): _to_module(metric) for name, metric in metrics.items()}

    modules = [_to_module(metric) for metric in metrics]
    uses = Counter(module.name for module in modules)
    by_unique_name = {}
    for module in modules:
        name = module.name if uses[module.name] == 1 else _name_with_options(module)
        if name in by_unique_name:
            raise ValueError(
                f"Two metrics are called {name!r}. Drop one, or name them: metrics={{'a': ..., 'b': ...}}."
            )
        by_unique_name[name] = module
    return by_unique_name


def _to_module(metric: object) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str):
        return by_name(metric)
    raise ValueError(
        f"{metric!r:.80} is not a metric. Give a name such as 'f1', an instance of a lightning_evalkit metric such "
        "as F1Score(), or FunctionMetric(fn) for a function."
    )


def _name_with_options(metric: Metric) -> str:
    """As in `f1_micro` or `f1_threshold_0.3`."""
    given = metric.options.given()
    parts = [metric.name]
    if "average" in given:
        parts.append(given["average"] or "per_class")
    for option in ("threshold", "zero_division"):
        if option in given:
            parts += [option, *(f"{value:g}" for value in np.atleast_1d(given[option]))]
    return "_".join(parts)


def to_recipe(metric: Metric) -> dict[str, Any] | None:
    """How to make a built-in metric again, as the plain data that a report stores. None for any other metric."""
    if _BUILT_IN.get(type(metric).__name__) is not type(metric):
        return None
    options = metric.constructor_arguments()
    options.pop("class_names", None)  # The report has them already.
    tuned = None if metric.tuned_thresholds is None else list(metric.tuned_thresholds)
    return {"class": type(metric).__name__, "options": options, "tuned": tuned}


def from_recipe(recipe: Mapping[str, Any]) -> Metric:
    metric = _BUILT_IN[recipe["class"]](**recipe["options"])
    if recipe["tuned"]:
        metric.tuned_thresholds = Thresholds.from_lists(*recipe["tuned"])
    return metric
