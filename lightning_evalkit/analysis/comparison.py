"""Is model B better than model A? Paired tests on two reports of the same samples."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_evalkit.analysis import statistics
from lightning_evalkit.analysis.bootstrap import SampleBootstrap, affordable_blocks
from lightning_evalkit.analysis.clusters import ClusterCounts, cluster_of_row
from lightning_evalkit.analysis.delong import clustered_variance, placement_of_rows
from lightning_evalkit.analysis.from_predictions import saved_metrics, states_from_predictions
from lightning_evalkit.analysis.pairing import pair_samples
from lightning_evalkit.analysis.reporting import single_value_metrics
from lightning_evalkit.analysis.resampled_intervals import overall_size
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import TASKS, Binary
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.accuracy import Accuracy
from lightning_evalkit.metrics.base import Metric, check_whole_samples
from lightning_evalkit.metrics.interval_methods import DELONG, WILSON, closed_form, is_whole_auroc
from lightning_evalkit.metrics.registry import Metrics, resolve_metrics
from lightning_evalkit.options import Options
from lightning_evalkit.progress import progress_bars
from lightning_evalkit.report import Report
from lightning_evalkit.report.html_tables import notebook_html, table_html
from lightning_evalkit.report.table_model import Column, Table, format_score
from lightning_evalkit.report.text import table_text
from lightning_evalkit.states.counts import ClassCounts

if TYPE_CHECKING:
    import pandas

_NO_MEMORY_LIMIT = 2**62


@dataclass(frozen=True)
class Difference:
    """One metric of two models, as in `compare(a, b)["f1"]`.

    Attributes:
        a: The value of the first model.
        b: The value of the second model.
        difference: `b - a`.
        interval: The confidence interval of the difference, `(low, high)`.
        p_value: Two-sided: the chance of a difference this large if the models are equally good. With a
            `correction`, it allows for the number of metrics.
        method: "delong", "mcnemar" or "bootstrap". With units, "clustered" comes first. In a summary of seeds it is
            "seeds and samples" or "seeds and units". With "undefined", the interval and the p-value are NaN.

    Example:
        >>> from lightning_evalkit import Evaluator, compare
        >>> evaluator = Evaluator(["accuracy"], save_predictions=True)
        >>> evaluator.update([0.6, 0.9], [0, 1])
        >>> report = evaluator.compute()
        >>> change = compare(report, report)["accuracy"]
        >>> change.a, change.b, change.difference
        (0.5, 0.5, 0.0)
    """

    a: float
    b: float
    difference: float
    interval: tuple[float, float]
    p_value: float
    method: str


class Comparison(dict[str, Difference]):
    """What `compare` returns: a dict from each metric's name to its `Difference`. It prints as a table."""

    # "holm" if the p-values are corrected for the number of metrics.
    correction: str | None = None

    def to_pandas(self) -> pandas.DataFrame:
        """The comparison as a table, with one row for each metric. This needs pandas.

        Returns:
            A DataFrame with the columns `metric`, `a`, `b`, `difference`, `low`, `high`, `p_value` and `method`.

        Example:
            >>> from lightning_evalkit import Evaluator, compare
            >>> evaluator = Evaluator(["accuracy"], save_predictions=True)
            >>> evaluator.update([0.6, 0.9], [0, 1])
            >>> report = evaluator.compute()
            >>> compare(report, report).to_pandas()["p_value"].tolist()
            [1.0]
        """
        import pandas

        rows = [
            (name, change.a, change.b, change.difference, *change.interval, change.p_value, change.method)
            for name, change in self.items()
        ]
        return pandas.DataFrame(rows, columns=["metric", "a", "b", "difference", "low", "high", "p_value", "method"])

    def __repr__(self) -> str:
        return table_text(self._table())

    def _repr_html_(self) -> str:
        return notebook_html([table_html(self._table())])

    def _table(self) -> Table:
        changes = self.values()
        columns = [
            Column("metric", list(self)),
            Column("a", [change.a for change in changes], format_score),
            Column("b", [change.b for change in changes], format_score),
            Column("b - a", [change.difference for change in changes], format_change),
            Column("interval", [change.interval for change in changes], format_change_interval),
            Column(p_value_title(self.correction), [change.p_value for change in changes], _format_p_value),
            Column("test", [change.method for change in changes]),
        ]
        return Table("comparison_table", "", columns)


def format_change(value: float, digits: int = 4) -> str:
    return "-" if math.isnan(value) else f"{value:+.{digits}f}"


def format_change_interval(interval: tuple[float, float], digits: int = 4) -> str:
    low, high = interval
    return "-" if math.isnan(low) else f"{format_change(low, digits)} to {format_change(high, digits)}"


def _format_p_value(p_value: float) -> str:
    return "-" if math.isnan(p_value) else f"{p_value:.3g}"


def p_value_title(correction: str | None) -> str:
    return "p-value" if correction is None else "p-value (Holm)"


def compare(
    a: Report,
    b: Report,
    metrics: Metrics | None = None,
    *,
    intervals: float = 0.95,
    seed: int = 0,
    correction: str | None = None,
) -> Comparison:
    """Test whether model B differs from model A on the same samples.

    A binary AUROC gets DeLong's test, accuracy McNemar's, and every other metric a paired bootstrap. If the
    samples have units, each test treats the units as the independent things.

    Args:
        a: The report of the first model, evaluated with `save_predictions=True`.
        b: The same for the second model. Samples are paired by their ids if both reports have them, and
            otherwise by their order. If the ids are dataset indices and do not match, the order is tried too.
        metrics: Names or metric modules. By default, the built-in metrics that both reports have.
        intervals: The confidence level.
        seed: For the bootstrap.
        correction: "holm" corrects the p-values for the number of metrics. The intervals stay as they are.

    Returns:
        A dict from each metric's name to its `.a`, `.b`, `.difference`, `.interval`, `.p_value` and `.method`.
        It prints as a table, and has `to_pandas()`.

    Example:
        >>> from lightning_evalkit import Evaluator, compare
        >>> def report_of(preds):
        ...     evaluator = Evaluator(["accuracy"], save_predictions=True)
        ...     evaluator.update(preds * 10, [0, 1] * 10)
        ...     return evaluator.compute()
        >>> change = compare(report_of([0.6, 0.9]), report_of([0.1, 0.9]))["accuracy"]
        >>> change.difference, round(change.p_value, 3)
        (0.5, 0.002)
    """
    check_correction(correction)
    options = Options.create(intervals=intervals, seed=seed)
    level = options.intervals or 0.95
    samples_a, samples_b = pair_samples(a, b)
    with progress_bars(), np.errstate(all="ignore"):
        metrics_a, metrics_b = _metrics_to_compare(a, b, metrics)
        first = PairedModel(a, samples_a, metrics_a, options.seed)
        second = PairedModel(b, samples_b, metrics_b, options.seed)
        comparison = compare_models(first, second, level)
    return comparison if correction is None else with_holm([comparison])[0]


def compare_models(first: PairedModel, second: PairedModel, level: float) -> Comparison:
    comparison = Comparison()
    for name in first.metrics:
        value_a = first.value(name)
        value_b = second.value(name)
        if value_a is None or value_b is None:
            continue
        difference = value_b - value_a
        test = _paired_test(name, first, second, difference, level)
        low, high = test.interval
        # No spread at all, as in a handful of samples, is no evidence of a difference.
        if high - low < 1e-12 < abs(difference):
            test = _UNDEFINED
        comparison[name] = Difference(value_a, value_b, difference, *test)
    return comparison


def untested_difference(a: float, b: float) -> Difference:
    return Difference(a, b, b - a, *_UNDEFINED)


def check_correction(correction: str | None) -> None:
    if correction not in (None, "holm"):
        raise ValueError(f"correction={correction!r} is not supported. Use 'holm' or None.")


def with_holm(comparisons: list[Comparison]) -> list[Comparison]:
    """Copies whose p-values are corrected for the number of tests in all of them."""
    p_values = np.array([change.p_value for comparison in comparisons for change in comparison.values()])
    corrected_p_values = iter(statistics.holm(p_values).tolist())
    copies = []
    for comparison in comparisons:
        copy = Comparison({name: replace(old, p_value=next(corrected_p_values)) for name, old in comparison.items()})
        copy.correction = "holm"
        copies.append(copy)
    return copies


def _metrics_to_compare(a: Report, b: Report, asked: Metrics | None) -> tuple[dict[str, Metric], dict[str, Metric]]:
    """For each report. A name that both have means what it means there, with its threshold."""
    saved_a = saved_metrics(a)
    saved_b = saved_metrics(b)
    shared = [name for name in saved_a if name in saved_b]
    if asked is None and not shared:
        raise ValueError(f"The reports share no built-in metric: {listed(a)} against {listed(b)}. Pass metrics=[...].")
    if isinstance(asked, Mapping):
        shared = []
    elif asked is not None:
        asked_for = [asked] if isinstance(asked, str | Metric) else list(asked)
        shared = [name for name in shared if name in asked_for]
        # A report can hold a built-in metric under a name of the user's choice.
        asked = [
            _renamed(saved_a[item], item) if isinstance(item, str) and item in shared else item for item in asked_for
        ]
    new = {} if asked is None else resolve_metrics(asked)

    for name in shared:
        meaning_a = metric_meaning(saved_a[name], a, a.results[name].average)
        meaning_b = metric_meaning(saved_b[name], b, b.results[name].average)
        if meaning_a != meaning_b:
            raise ValueError(
                f"{name!r} is {meaning_a} in a but {meaning_b} in b. Pass it as a module in metrics=[...]."
            )
    return new | {name: saved_a[name] for name in shared}, new | {name: saved_b[name] for name in shared}


def _renamed(metric: Metric, name: str) -> Metric:
    renamed = copy.copy(metric)
    renamed.name = name
    return renamed


def metric_meaning(metric: Metric, report: Report, average: str | None) -> str:
    """What must be equal for two values to be of one metric. The threshold is part of the model instead."""
    settings = {"average": average, **metric.own_arguments()}
    task = TASKS[report.task](len(report.class_names))
    if metric.options.labels and metric.averages_classes(task):
        ignore_index = Options.create(ignore_index=report.ignore_index).ignore_index
        classes = InputFormat(task, 0, ignore_index, declared_class_names=tuple(report.class_names))
        settings["labels"] = np.flatnonzero(metric.covered_classes(classes)).tolist()
    arguments = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
    return f"{type(metric).__name__}({', '.join(arguments)})"


class PairedModel:
    """One model's predictions, evaluated again in the order that pairs them with the other's."""

    def __init__(self, report: Report, samples: Batch, metrics: Metrics, seed: int) -> None:
        self.samples = replace(samples, ids=None, groups={})
        options = Options(max_score_bytes=_NO_MEMORY_LIMIT)
        collection, synced = states_from_predictions([report], [self.samples], metrics, options)
        self.merged = synced.whole
        self.input_format = synced.whole.input_format
        self.metrics, _ = single_value_metrics(collection, synced.whole)
        check_whole_samples(self.metrics, synced)
        self._seed = seed
        self._bootstraps: dict[int, SampleBootstrap] = {}

    def value(self, name: str) -> float | None:
        """None if this model's predictions cannot give the metric as one number."""
        value = self.metrics[name].from_merged(self.merged).value if name in self.metrics else None
        return None if value is None else float(value)

    @cached_property
    def clusters(self) -> ClusterCounts:
        return ClusterCounts.of_samples(self.samples, self.input_format.task)

    def is_correct(self, name: str) -> np.ndarray:
        """For McNemar's test: whether each row is right under this accuracy."""
        (state,) = self.metrics[name].required_states(self.input_format)
        assert isinstance(state, ClassCounts)
        predicted = state.predict(self.samples, self.input_format, self.merged.score_type)
        return (predicted == self.samples.target).ravel()

    def replicates(self, name: str, num_blocks: int) -> np.ndarray:
        if num_blocks not in self._bootstraps:
            order = np.arange(self.samples.num_samples)
            self._bootstraps[num_blocks] = SampleBootstrap(self.samples, self.merged, order, num_blocks, self._seed)
        return np.asarray(self._bootstraps[num_blocks].replicates(self.metrics[name]).value)


class _Test(NamedTuple):
    interval: tuple[float, float]
    p_value: float
    method: str


_UNDEFINED = _Test((math.nan, math.nan), math.nan, "undefined")


def _paired_test(name: str, first: PairedModel, second: PairedModel, difference: float, level: float) -> _Test:
    if not math.isfinite(difference):
        return _UNDEFINED
    metric = first.metrics[name]
    multi_row = first.samples.sample_rows is not None or second.samples.sample_rows is not None
    has_units = first.input_format.has_units
    method = closed_form(metric, replace(first.input_format, has_units=False), multi_row)
    if method == DELONG or (has_units and is_whole_auroc(metric) and isinstance(first.input_format.task, Binary)):
        test = _delong_test(first, second, difference, level)
    elif method == WILSON and isinstance(metric, Accuracy) and metric.options.labels is None:
        test = _mcnemar_test(name, first, second, level)
    else:
        test = _bootstrap_test(name, first, second, difference, level)
    return test._replace(method=f"clustered {test.method}") if has_units and test is not _UNDEFINED else test


def _student_test(difference: float, variance: float, degrees: float, level: float, method: str) -> _Test:
    interval = statistics.student_interval(difference, variance, degrees, level)
    return _Test(interval, statistics.student_p_value(difference, variance, degrees), method)


def _delong_test(first: PairedModel, second: PairedModel, difference: float, level: float) -> _Test:
    def placements(model: PairedModel) -> np.ndarray:
        return placement_of_rows(model.samples, model.merged)[model.samples.valid_mask().ravel()]

    # The two models can have other padding between the rows that count.
    changes = np.zeros(first.samples.num_rows)
    changes[first.samples.valid_mask().ravel()] = placements(second) - placements(first)
    found = clustered_variance(changes, first.samples)
    if found is None:
        return _UNDEFINED
    degrees = found.degrees if first.input_format.has_units else math.inf
    test = _student_test(difference, found.variance, degrees, level, "delong")
    return test._replace(interval=(max(test.interval[0], -1.0), min(test.interval[1], 1.0)))


def _mcnemar_test(name: str, first: PairedModel, second: PairedModel, level: float) -> _Test:
    counted = first.samples.valid_mask().ravel()
    changes = second.is_correct(name)[counted].astype(int) - first.is_correct(name)[counted]
    gained = int((changes > 0).sum())
    lost = int((changes < 0).sum())
    low, high = statistics.paired_proportion_interval(gained, lost, len(changes), level)
    if not first.input_format.has_units:
        return _Test((low, high), statistics.mcnemar_p_value(gained, lost), "mcnemar")

    unit_of_row = cluster_of_row(first.samples)[0][counted]
    sizes = np.bincount(unit_of_row)
    net_gains = np.bincount(unit_of_row, changes)[sizes > 0]
    degrees = len(net_gains) - 1
    if degrees < 1:
        return _UNDEFINED
    deviations = (net_gains - sizes[sizes > 0] * changes.mean()) / len(changes)
    variance = float(deviations @ deviations) * (degrees + 1) / degrees
    by_units = statistics.student_interval(float(changes.mean()), variance, degrees, level)
    # Few changes can show too little spread, so it is never narrower than for independent samples.
    interval = max(min(low, by_units[0]), -1.0), min(max(high, by_units[1]), 1.0)
    return _Test(interval, statistics.clustered_mcnemar_p_value(net_gains), "mcnemar")


def _bootstrap_test(name: str, first: PairedModel, second: PairedModel, difference: float, level: float) -> _Test:
    metric = first.metrics[name]
    num_blocks = affordable_blocks(metric, first.input_format)
    if num_blocks is None:
        return _UNDEFINED
    changes = statistics.defined_replicates(second.replicates(name, num_blocks) - first.replicates(name, num_blocks))
    changes = changes[~np.isnan(changes)]
    if not len(changes):
        return _UNDEFINED
    if not first.input_format.has_units:
        low, high = statistics.bootstrap_interval(difference, changes, level)
        return _Test((float(low), float(high)), statistics.bootstrap_p_value(difference, changes), "bootstrap")
    degrees = float(overall_size(metric, first.merged, first.clusters).degrees)
    if degrees < 1:
        return _UNDEFINED
    return _student_test(difference, float(changes.var()) * (1 + 1 / degrees), degrees, level, "bootstrap")
