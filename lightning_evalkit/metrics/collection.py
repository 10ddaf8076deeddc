"""Several metrics with one set of options and one pipeline: what `Evaluator` and `EvalCallback` evaluate."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from lightning_evalkit.inputs.thresholds import DEFAULT_THRESHOLD, Thresholds
from lightning_evalkit.metrics.accuracy import ExactMatch
from lightning_evalkit.metrics.base import Metric, metric_settings
from lightning_evalkit.metrics.confusion_matrix import ConfusionMatrix
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.dice import Dice
from lightning_evalkit.metrics.ranking_metric import RankingMetric
from lightning_evalkit.metrics.registry import Metrics, by_name, resolve_metrics
from lightning_evalkit.metrics.required_states import plan_report_states
from lightning_evalkit.metrics.tuning_goal import TuningGoal
from lightning_evalkit.options import DATA_OPTIONS, MAX_SCORE_BYTES, RUN_OPTIONS, Options
from lightning_evalkit.pipeline import Pipeline, PipelineConfig

# From this many classes on, AUROC takes many times as long as the count metrics together.
_COSTLY_CLASSES = 10_000


class MetricCollection:
    """Resolves the options of the metrics and of the evaluation against each other, once.

    `thresholds` were tuned earlier, and apply to every metric that has no threshold of its own.
    """

    def __init__(self, metrics: Metrics | None, options: Options, thresholds: Thresholds | None = None) -> None:
        if options.calibrate and options.temperature:
            raise ValueError(
                "calibrate fits a temperature, and temperature applies one, so only one of them can be set. Use "
                "calibrate on validation data, and temperature=report.temperature on test data."
            )
        given = resolve_metrics(metrics)
        options = _with_options_of_metrics(options, given)
        self.metrics = {name: metric.with_defaults(options, thresholds) for name, metric in given.items()}
        self._own_options = {name: metric.options for name, metric in given.items()}
        self.tuning_goal = None
        if options.tune_threshold:
            self.tuning_goal = TuningGoal.parse(options.tune_threshold, self.metrics, options)
        # A report has one threshold and one confusion matrix.
        self.report_thresholds = thresholds or _report_thresholds(self.metrics, options)

        # Any threshold says that two columns of scores are a binary task.
        mentions_threshold = thresholds or self.tuning_goal or any(m.options.threshold for m in given.values())
        if mentions_threshold and options.threshold is None:
            options = replace(options, threshold=DEFAULT_THRESHOLD)
        self.options = options

        settings = metric_settings(self.metrics) | {name: repr(getattr(options, name)) for name in RUN_OPTIONS}
        settings["the threshold"] = repr(self.report_thresholds)
        plan_states = partial(plan_report_states, self.metrics, options, self.report_thresholds)
        integers_are_scores = all(metric.only_ranks_scores for metric in self.metrics.values())
        one_hot_matters = any(metric.differs_for_one_hot for metric in self.metrics.values())
        self.pipeline = Pipeline(PipelineConfig(options, plan_states, settings, integers_are_scores, one_hot_matters))

    def cost_advice(self) -> str | None:
        """What to tell the user once the first batch has shown that AUROC will be the main cost."""
        input_format = self.pipeline.input_format
        if "auroc" not in self.metrics or input_format is None or not input_format.has_scores:
            return None
        task = input_format.task
        others = {name: metric for name, metric in self.metrics.items() if not isinstance(metric, RankingMetric)}
        if task.num_ranked_classes < _COSTLY_CLASSES or not others:
            return None
        line = ", ".join(_as_code(metric, self._own_options[name]) for name, metric in others.items())
        return (
            f"With {task.num_classes:,} {task.class_noun_plural}, AUROC will take most of the evaluation's time and "
            f"memory, because it ranks every score. To leave it out, set metrics=[{line}]."
        )


def _as_code(metric: Metric, own_options: Options) -> str:
    """Its name in quotes if that gives the same metric, and otherwise the call of its class."""
    metric = copy.copy(metric)
    metric.options = own_options
    with suppress(ValueError):
        if repr(by_name(metric.name)) == repr(metric):
            return repr(metric.name)
    return repr(metric)


def _with_options_of_metrics(options: Options, metrics: Mapping[str, Metric]) -> Options:
    """The evaluation's options, with what its metric modules say about the data and about memory."""
    shared = options.given()
    for name, metric in metrics.items():
        for option, value in metric.options.given().items():
            if option in DATA_OPTIONS and shared.setdefault(option, value) != value:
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
    limits = {options.max_score_bytes, *(metric.options.max_score_bytes for metric in metrics.values())}
    lowest_given_limit = min(limits - {MAX_SCORE_BYTES}, default=MAX_SCORE_BYTES)
    return options.updated(**shared, max_score_bytes=lowest_given_limit)


def _report_thresholds(metrics: Mapping[str, Metric], options: Options) -> Thresholds:
    """Those of a `ConfusionMatrix` module, else those that all count metrics share, else the evaluation's."""
    deciding: list[Metric] = [metric for metric in metrics.values() if isinstance(metric, ConfusionMatrix)]
    if not deciding:
        deciding = [metric for metric in metrics.values() if isinstance(metric, CountMetric | Dice | ExactMatch)]
    values = {metric.options.threshold for metric in deciding if metric.tuned_thresholds is None}
    if len(values) != 1:
        return Thresholds.at(options.threshold)
    (shared,) = values
    return Thresholds.at(shared)
