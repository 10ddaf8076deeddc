"""Which metrics a summary shows, and that each means the same in all reports."""

import sys
from collections.abc import Mapping
from dataclasses import replace

from lightning_evalkit.analysis.comparison import metric_meaning
from lightning_evalkit.analysis.from_predictions import report_from_predictions
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.registry import Metrics, from_recipe, resolve_metrics
from lightning_evalkit.options import Options, to_plain
from lightning_evalkit.report import Report, Result, codes
from lightning_evalkit.report.data import scalar_results
from lightning_evalkit.report.metric_names import ALIASES, find_result
from lightning_evalkit.summary.models import ModelRuns


def result_of(report: Report, name: str) -> Result | None:
    """The result under this name or another of the same metric, if it is one number."""
    result = report.results.get(name) or find_result(report, ALIASES.get(name, name))
    return None if result is None or result.value is None else result


def choose_metrics(models: list[ModelRuns], asked: Metrics | None) -> tuple[list[str], dict[str, Metric]]:
    """The names of the columns, and the metrics among them that must be computed from the predictions."""
    reports = [report for model in models for report in model.reports]
    if asked is None:
        return _names_in(reports), {}
    asked = to_plain(asked)
    if isinstance(asked, Mapping) or not (items := [asked] if isinstance(asked, str | Metric) else list(asked or [])):
        new = resolve_metrics(asked)
        return list(new), new

    def is_reported(item: str | Metric) -> bool:
        return isinstance(item, str) and any(result_of(report, item) for report in reports)

    unreported = [item for item in items if not is_reported(item)]
    try:
        new = resolve_metrics(unreported) if unreported else {}
    except ValueError as error:
        raise ValueError(f"{error} The reports have {listed(_names_in(reports), 30)}.") from None
    new_names = iter(new)
    names = [str(item) if is_reported(item) else next(new_names) for item in items]
    if len(set(names)) < len(names):
        raise ValueError(f"metrics has a name twice: {listed(names, 30)}. Drop one, or name them in a dict.")
    return names, new


def _names_in(reports: list[Report]) -> list[str]:
    """In the order in which they first appear. A metric that models call by different names appears once."""
    names: list[str] = []
    for report in reports:
        known = {ALIASES.get(name, name) for name in names}
        names += [name for name in scalar_results(report) if ALIASES.get(name, name) not in known]
    if not names:
        raise ValueError("The reports have no metric that is one number. Evaluate with an average over the classes.")
    return names


def with_new_metrics(model: ModelRuns, metrics: dict[str, Metric], options: Options) -> ModelRuns:
    """Copies of the model's reports that also have these metrics."""
    if not metrics:
        return model
    shows_intervals = len(model.reports) == 1

    def extended(report: Report) -> Report:
        problem = f"{listed(metrics)} must be computed from the predictions of {model.name!r}"
        if report.predictions is None:
            raise ValueError(f"{problem}, which has none. Evaluate with these metrics, or with save_predictions=True.")
        if codes.THRESHOLD_PER_FOLD in report.notes:
            raise ValueError(f"{problem}, whose folds have their own thresholds. Give the metrics to cross_validate.")
        level = report.confidence if shows_intervals else None
        run_options = Options(intervals=level, seed=options.seed, max_score_bytes=sys.maxsize)
        try:
            new = report_from_predictions([report], metrics, run_options)
        except ValueError as error:
            raise ValueError(f"{problem}. {error}") from error
        # An old result must not stay in the place of one that the predictions cannot give.
        kept = {name: result for name, result in report.results.items() if name not in metrics}
        return replace(report, results=kept | new.results)

    pooled = None if model.pooled is None else extended(model.pooled)
    return ModelRuns(model.name, [extended(report) for report in model.reports], pooled)


def shared_definition(models: list[ModelRuns], name: str) -> Result:
    """A result that stands for all of this name, with their direction. Raises if they are of different metrics."""
    found = [(model, report, result_of(report, name)) for model in models for report in model.reports]
    meanings: dict[str, str] = {}
    results = []
    for model, report, result in found:
        if result is None:
            continue
        results.append(result)
        # Folds that were pooled at their own thresholds keep no recipe.
        if result.recipe or codes.THRESHOLD_PER_FOLD not in report.notes:
            meanings.setdefault(_meaning(report, result), model.name)
    if not results:
        raise ValueError(
            f"{name!r} is not one number for any model. Give it an average over the classes, or leave it out."
        )
    if len(meanings) > 1 or len({result.average for result in results}) > 1:
        cases = " but ".join(f"{meaning} for {model!r}" for meaning, model in meanings.items())
        raise ValueError(
            f"{name!r} is {cases or 'averaged in different ways'}, so its values cannot share a column. Leave it out "
            "of metrics=[...], or pass it there as a module, to compute it from the saved predictions."
        )
    return results[0]


def _meaning(report: Report, result: Result) -> str:
    if not result.recipe:
        direction = "higher" if result.higher_is_better else "lower"
        return f"your own metric (average={result.average!r}, {direction} is better)"
    metric = from_recipe(result.recipe)
    meaning = metric_meaning(metric, report, result.average)
    zero_division = metric.options.zero_division
    return f"{meaning} with zero_division={zero_division:g}" if zero_division else meaning
