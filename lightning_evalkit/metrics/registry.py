"""Metrics by name, and the names under which a set of them is reported."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.metrics import agreement, counts, probabilities, ranking
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.options import Options

Metrics = Sequence[str | Metric] | Mapping[str, str | Metric]
DEFAULT_METRICS = ("accuracy", "precision", "recall", "f1", "auroc")

_BUILT_IN = {
    name: kind
    for module in (counts, agreement, ranking, probabilities)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Metric)
}
_NAMED: dict[str, Callable[[], Metric]] = {
    **{kind.name: kind for kind in _BUILT_IN.values() if kind.name},
    "auroc": ranking.AUROC,
    "auroc_ovo": partial(ranking.AUROC, multi_class="ovo"),
    "kappa_linear": partial(agreement.CohenKappa, weighting="linear"),
    "kappa_quadratic": partial(agreement.CohenKappa, weighting="quadratic"),
}
# An example of the name, and the argument that its number sets.
_WITH_NUMBER = {
    "f2": (counts.FBetaScore, "beta"),
    "top_5_accuracy": (counts.Accuracy, "top_k"),
    "auroc_at_fpr_0.1": (ranking.AUROC, "max_fpr"),
    "recall_at_precision_0.9": (ranking.RecallAtPrecision, "min_precision"),
    "recall_at_fpr_0.01": (ranking.RecallAtFPR, "max_fpr"),
}
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e-\d+)?")
# The options that say what the predictions are, which all metrics of an evaluation must agree on.
_OF_THE_DATA = ("task", "num_classes", "num_labels", "scores", "class_names", "class_dim", "ignore_index")


def names() -> list[str]:
    """Those with a number stand for all numbers."""
    return [*sorted(_NAMED), *_WITH_NUMBER]


def by_name(name: str) -> Metric:
    if name in _NAMED:
        return _NAMED[name]()
    if number := _NUMBER.search(name):
        for example, (kind, argument) in _WITH_NUMBER.items():
            if _NUMBER.sub("#", example) == _NUMBER.sub("#", name):
                metric = kind(**{argument: float(number.group())})
                metric.name = name
                return metric
    known = names()
    close = ["auroc"] if "auc" in name.lower() else difflib.get_close_matches(name.lower(), known, 1, 0.4)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"There is no metric {name!r}.{hint} The names are {', '.join(known)}.")


def _module(metric: object) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str):
        return by_name(metric)
    raise ValueError(
        f"{metric!r:.80} is no metric. Give a name such as 'f1', or an instance of a lightning_evalkit metric."
    )


def resolve_metrics(metrics: Metrics | None) -> dict[str, Metric]:
    """Metrics that share a name get their own options appended to it."""
    if isinstance(metrics, str | Metric):
        metrics = [metrics]
    if metrics is not None and not len(metrics):
        raise ValueError("metrics is empty. Name at least one, or leave it out for the default five.")
    if isinstance(metrics, Mapping):
        return {str(name): _module(metric) for name, metric in metrics.items()}
    chosen = [_module(metric) for metric in metrics or DEFAULT_METRICS]
    uses = Counter(metric.name for metric in chosen)
    result = {}
    for metric in chosen:
        name = metric.name + (_suffix(metric) if uses[metric.name] > 1 else "")
        if name in result:
            raise ValueError(
                f"Two metrics are called {name!r}. Drop one, or name them: metrics={{'a': ..., 'b': ...}}."
            )
        result[name] = metric
    return result


def _suffix(metric: Metric) -> str:
    given = metric.options.given()
    parts = [given["average"] or "per_class"] if "average" in given else []
    for option in ("threshold", "zero_division"):
        if option in given:
            parts += [option, *(f"{value:g}" for value in np.atleast_1d(given[option]))]
    return "".join(f"_{part}" for part in parts)


def shared_options(metrics: Mapping[str, Metric], options: Options) -> Options:
    """The evaluation's options, with what its modules say about the data."""
    shared = options.given()
    for name, metric in metrics.items():
        for option, value in metric.options.given().items():
            if option in _OF_THE_DATA and shared.setdefault(option, value) != value:
                raise ValueError(
                    f"{name} has {option}={value!r}, but the evaluation or another metric has {shared[option]!r}. "
                    "All metrics of one evaluation read the same predictions: set it once, or use two evaluations."
                )
    lacking = [name for name, metric in metrics.items() if metric.options.ignore_index is None]
    if lacking and options.ignore_index is None and "ignore_index" in shared:
        raise ValueError(
            f"Some metrics have ignore_index={shared['ignore_index']}, but {lacking[0]} has none. All metrics of one "
            "evaluation count the same rows: set ignore_index on the evaluation, or use two evaluations."
        )
    return options.updated(**shared)


def recipe(metric: Metric) -> dict[str, Any] | None:
    """How to make a built-in metric again, as plain data. Class names stand in the report already."""
    if _BUILT_IN.get(type(metric).__name__) is not type(metric):
        return None
    options = {name: value for name, value in metric.constructor_arguments().items() if name != "class_names"}
    return {"class": type(metric).__name__, "options": options, "tuned": metric._tuned and list(metric._tuned)}


def from_recipe(stored: Mapping[str, Any]) -> Metric:
    metric = _BUILT_IN[stored["class"]](**stored["options"])
    if stored["tuned"]:
        metric._tuned = Thresholds(*(tuple(map(float, scale)) for scale in stored["tuned"]))
    return metric
