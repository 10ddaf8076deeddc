"""Each model's differences from the baseline."""

from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis import statistics
from lightning_evalkit.analysis.bootstrap import affordable_blocks
from lightning_evalkit.analysis.comparison import (
    Comparison,
    Difference,
    PairedModel,
    compare_models,
    untested_difference,
)
from lightning_evalkit.analysis.pairing import can_pair, pair_samples, samples_in_order_of
from lightning_evalkit.analysis.resampled_intervals import overall_size
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.registry import from_recipe
from lightning_evalkit.progress import progress
from lightning_evalkit.report import Report, codes
from lightning_evalkit.summary.metric_choice import result_of
from lightning_evalkit.summary.models import ModelRuns
from lightning_evalkit.summary.same_data import reference_report
from lightning_evalkit.summary.seed_statistics import difference_of_means


class _Resampled(NamedTuple):
    """One metric of one report, in each draw of the samples. All reports get the same draws."""

    replicates: np.ndarray
    degrees: float
    has_units: bool


class BaselineTests:
    """Compares models with one baseline, whose reports are resampled only once."""

    def __init__(
        self, models: list[ModelRuns], names: list[str], modules: dict[str, Metric], level: float, seed: int
    ) -> None:
        """`modules` are those of the metrics `names` that the user passed, as a report keeps only built-in ones."""
        self._reference = reference_report([report for model in models for report in model.on_all_samples])
        self._names = names
        self._modules = modules
        self._level = level
        self._seed = seed
        self._resampled: dict[str, list[dict[str, _Resampled]]] = {}
        # For each reason why a difference has no interval, the metrics that it concerns.
        self._untested: dict[str, dict[str, None]] = {}

    def compare(self, baseline: ModelRuns, model: ModelRuns, same_samples: bool) -> Comparison:
        """Of the metrics that all reports of both models have."""
        obstacle = _obstacle(baseline, model, same_samples, self._reference)
        is_one_pair = len(baseline.on_all_samples) == len(model.on_all_samples) == 1
        paired = self._compare_pair(baseline, model) if is_one_pair and obstacle is None else {}
        comparison = Comparison()
        for name in self._names:
            a, b = _values(baseline, name), _values(model, name)
            if a is None or b is None:
                continue
            reason = obstacle or self._obstacle_of_metric(name, baseline, model, np.append(a, b))
            tested = None
            if reason is None:
                tested = paired.get(name) if is_one_pair else self._compare_seeds(name, baseline, model, a, b)
            comparison[name] = tested or untested_difference(float(a.mean()), float(b.mean()))
            if comparison[name].method == "undefined":
                reason = reason or "the samples are too few or show no spread, or the classes are too many"
                self._untested.setdefault(reason, {})[name] = None
        return comparison

    def notes(self) -> list[str]:
        """Why the differences so far that have no interval have none."""
        notes = []
        for reason, names in self._untested.items():
            metrics = "" if len(names) == len(self._names) else f" for {listed(names)}"
            notes.append(f"No interval or p-value{metrics}: {reason}.")
        return notes

    def _obstacle_of_metric(self, name: str, baseline: ModelRuns, model: ModelRuns, values: np.ndarray) -> str | None:
        if not np.isfinite(values).all():
            return "a value is undefined or infinite"
        reports = [*baseline.on_all_samples, *model.on_all_samples]
        lacking = [report for report in reports if name not in self._metrics_of(report)]
        if not lacking:
            return None
        if name.endswith("_tuned") and lacking[0].tuned_threshold is not None:
            return "the threshold was tuned on these samples, so the values are optimistic"
        if codes.THRESHOLD_PER_FOLD in lacking[0].notes:
            return "each fold has its own threshold"
        return "a report does not keep the code of your own metric. Pass it as a module in metrics=[...]"

    def _metrics_of(self, report: Report) -> dict[str, Metric]:
        """Those that can be computed again, each with this report's threshold."""
        metrics = {}
        for name in self._names:
            result = result_of(report, name)
            if result is not None and name in self._modules:
                metrics[name] = self._modules[name]
            elif result is not None and result.recipe:
                metrics[name] = from_recipe(result.recipe)
        return metrics

    def _compare_pair(self, baseline: ModelRuns, model: ModelRuns) -> dict[str, Difference]:
        (a,), (b,) = baseline.on_all_samples, model.on_all_samples
        metrics_a, metrics_b = self._metrics_of(a), self._metrics_of(b)
        if not metrics_a or not metrics_b:
            return {}
        if self._reference_has_units() and self._reference is not a and self._reference is not b:
            samples_a, samples_b = (samples_in_order_of(self._reference, report) for report in (a, b))
        else:
            samples_a, samples_b = pair_samples(a, b)
        first = PairedModel(a, samples_a, metrics_a, self._seed)
        second = PairedModel(b, samples_b, metrics_b, self._seed)
        return compare_models(first, second, self._level)

    def _reference_has_units(self) -> bool:
        saved = self._reference.predictions
        return saved is not None and saved.units is not None

    def _compare_seeds(
        self, name: str, baseline: ModelRuns, model: ModelRuns, a: np.ndarray, b: np.ndarray
    ) -> Difference | None:
        by_report = [*self._resample(baseline), *self._resample(model)]
        if any(name not in resampled for resampled in by_report):
            return None
        runs = [resampled[name] for resampled in by_report]
        replicates = np.array([run.replicates for run in runs])
        is_defined = ~np.isnan(statistics.defined_replicates(replicates.sum(0)))
        degrees = min(run.degrees for run in runs)
        if not is_defined.any() or degrees < 1:
            return None
        # A bootstrap of k samples or units finds only (k - 1) / k of the variance.
        covariance = np.cov(replicates[:, is_defined]) * (1 + 1 / degrees)
        method = "seeds and units" if runs[0].has_units else "seeds and samples"
        return difference_of_means(a, b, covariance, degrees, self._level, method)

    def _resample(self, model: ModelRuns) -> list[dict[str, _Resampled]]:
        if model.name not in self._resampled:
            reports = progress(model.on_all_samples, len(model.on_all_samples), "Seeds")
            self._resampled[model.name] = [self._resample_report(report) for report in reports]
        return self._resampled[model.name]

    def _resample_report(self, report: Report) -> dict[str, _Resampled]:
        paired = PairedModel(report, samples_in_order_of(self._reference, report), self._metrics_of(report), self._seed)
        resampled = {}
        for name, metric in paired.metrics.items():
            num_blocks = affordable_blocks(metric, paired.input_format)
            if num_blocks is not None:
                degrees = float(overall_size(metric, paired.merged, paired.clusters).degrees)
                resampled[name] = _Resampled(paired.replicates(name, num_blocks), degrees, self._reference_has_units())
        return resampled


def _obstacle(baseline: ModelRuns, model: ModelRuns, same_samples: bool, reference: Report) -> str | None:
    """Why no metric of these two models can be tested."""
    if not same_samples:
        return "the test needs all seeds on the same samples"
    for runs in (baseline, model):
        if any(report.predictions is None for report in runs.on_all_samples):
            return f"a report of {runs.name!r} holds no predictions. Evaluate with save_predictions=True"
        if not can_pair(reference, *runs.on_all_samples):
            return "the rows are flattened tokens or pixels, which are not independent. Evaluate them as (B, T, C)"
    return None


def _values(model: ModelRuns, name: str) -> np.ndarray | None:
    results = [result_of(report, name) for report in model.on_all_samples]
    values = [result.value for result in results if result is not None]
    return np.array(values) if len(values) == len(results) else None
