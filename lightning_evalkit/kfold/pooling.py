"""The report of all out-of-fold predictions."""

from dataclasses import replace
from typing import Any

from lightning_evalkit.analysis.mistakes import most_confident
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.comparison.replay import pool, saved_rows
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import Options
from lightning_evalkit.report import Predictions, Report
from lightning_evalkit.states.tallies import fired


def pooled_report(folds: list[Report], metrics: Any, options: Options) -> Report:
    """`settings` are those of the folds' callbacks."""
    plan = MetricCollection(metrics, replace(options, tune_threshold=None)).plan
    if options.tune_threshold is None:
        return pool(folds, plan.metrics, plan.analyses)

    # No single threshold would do: each was tuned on samples that other folds hold out. So the metrics that
    # depend on it pool each fold's own decisions, and the others pool the scores.
    labels = Layout(folds[0].task, len(folds[0].class_names), columns=0)
    tuned = MetricCollection(metrics, replace(options, tune_threshold=None), Thresholds.at(0.5)).plan.metrics
    counted = {name: m for name, m in plan.metrics.items() if tuned[name]._tuned and not m._obstacle(labels)}
    others = {name: metric for name, metric in plan.metrics.items() if name not in counted}
    # Each part needs a metric to run, even if only its confusion matrix or its predictions are used.
    decided = pool([_decisions(fold) for fold in folds], counted or ["accuracy"], plan.analyses)
    scored = pool(folds, others or ["accuracy"], plan.analyses)

    def joined(decided: Report, scored: Report) -> Report:
        # Without a recipe, `compare` cannot evaluate these again at one threshold.
        own = {name: replace(r, recipe=None) for name, r in decided.results.items() if name in counted}
        results = scored.results | own
        return replace(
            decided,
            scores=scored.scores,
            results={name: results[name] for name in plan.metrics if name in results},
            curves=scored.curves,
            reliability=scored.reliability,
            predictions=scored.predictions,
            notes=scored.notes | decided.notes,
            slices={
                group: {value: joined(part, scored.slices[group][value]) for value, part in parts.items()}
                for group, parts in decided.slices.items()
            },
        )

    report = joined(decided, scored)
    report.findings = decided.findings + [text for text in scored.findings if "poorly calibrated" in text]
    report.mistakes = most_confident(mistake for fold in folds for mistake in fold.mistakes)
    report.notes["thresholds"] = "Each fold's predictions count at the threshold tuned for that fold."
    return report


def _decisions(fold: Report) -> Report:
    # A recipe has the threshold exactly; the report shows it as a probability.
    exact = next(filter(None, (r.recipe and r.recipe["tuned"] for r in fold.results.values())), None)
    cuts = Thresholds(*(tuple(map(float, scale)) for scale in exact)) if exact else Thresholds.at(fold.threshold)  # type: ignore[arg-type]
    rows = saved_rows(fold)
    predictions = Predictions(**{**vars(rows), "scores": None, "predicted": fired(rows, cuts, fold.scores)})
    return replace(fold, scores="labels", threshold=None, predictions=predictions)
