"""The engine behind `Evaluator` and `EvalCallback`: a set of metrics, their states, and their report."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from lightning_evalkit.analysis.assembly import assemble
from lightning_evalkit.analysis.mistakes import with_mistakes
from lightning_evalkit.analysis.thresholds import Goal
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.merging import Census, merge
from lightning_evalkit.metrics import ConfusionMatrix, CountMetric, ExactMatch, registry
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.plan import Plan
from lightning_evalkit.metrics.registry import Metrics
from lightning_evalkit.options import Options
from lightning_evalkit.progress import timed
from lightning_evalkit.report import Report
from lightning_evalkit.states.accumulator import Accumulator


class MetricCollection(Accumulator):
    """`cuts` are tuned thresholds, for every metric that has no threshold of its own."""

    def __init__(self, metrics: Metrics | None, options: Options, thresholds: Thresholds | None = None) -> None:
        analyses, cuts = options, thresholds
        self.pipeline = self
        chosen = registry.resolve_metrics(metrics)
        options = registry.shared_options(chosen, options)
        configured = {name: metric._configured(options, cuts) for name, metric in chosen.items()}
        limits = [metric._analyses.max_score_bytes for metric in chosen.values()] + [analyses.max_score_bytes]
        if own_limits := [limit for limit in limits if limit != Options.max_score_bytes]:
            analyses = replace(analyses, max_score_bytes=min(own_limits))
        self._goal = Goal.parse(analyses.tune_threshold, configured, options) if analyses.tune_threshold else None
        self.tuned: Thresholds | None = None

        # The report shows one threshold and one confusion matrix: that of a module, or else the common one.
        owners: list[Metric] = [m for m in configured.values() if isinstance(m, ConfusionMatrix)]
        owners = owners or [m for m in configured.values() if isinstance(m, CountMetric | ExactMatch)]
        thresholds = {metric.options.threshold for metric in owners if not metric._tuned}
        threshold = thresholds.pop() if len(thresholds) == 1 else options.threshold
        shown = cuts or Thresholds.at(0.5 if threshold is None else threshold)
        # Any threshold says that two columns are a binary task.
        if options.threshold is None and (cuts or self._goal or any(m.options.threshold for m in chosen.values())):
            options = replace(options, threshold=0.5)
        self.plan = Plan(configured, options, analyses, for_report=True, cuts=shown)
        self.metrics, self.options = configured, options
        super().__init__(self.plan)

    def compute(self, ranks: Ranks, census: Census | None = None) -> Report | None:
        """None if no rank has a sample. Warnings are left in the report's notes."""
        with timed(show=ranks.rank == 0), np.errstate(all="ignore"):
            dataset = merge(self, ranks, census, grid=True, excerpt=partial(with_mistakes, self.plan.cuts))
            if dataset is None:
                return None
            report, self.tuned = assemble(dataset, self.plan, self._goal)
            return report
