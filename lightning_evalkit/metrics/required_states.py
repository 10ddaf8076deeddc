"""Which states a report needs for the data that arrives."""

from collections.abc import Mapping

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.metrics.base import Metric, shared_states, supported_metrics
from lightning_evalkit.metrics.clinical import NetBenefit
from lightning_evalkit.metrics.interval_methods import RESAMPLE_SAMPLES, interval_method
from lightning_evalkit.metrics.probability_metrics import CALIBRATION_BINS, LOG_LOSS_SUM
from lightning_evalkit.options import Options
from lightning_evalkit.report.curves import GRID, GRID_CLASSES
from lightning_evalkit.states.base import Ranking, State, SumState
from lightning_evalkit.states.counts import ClassCounts, ConfusionCounts
from lightning_evalkit.states.plan import StatePlan

# Up to this many classes a report, or a slice of one, has a confusion matrix without being asked.
_CONFUSION_CLASSES = 1024
_SLICE_CONFUSION_CLASSES = 128


def report_counts(input_format: InputFormat, thresholds: Thresholds) -> ClassCounts:
    """The state behind a report's support, findings and binary or multilabel confusion matrix."""
    return ClassCounts(thresholds if input_format.needs_threshold else None)


def has_decision_curves(metrics: Mapping[str, Metric], input_format: InputFormat) -> bool:
    is_asked_for = any(isinstance(metric, NetBenefit) for metric in metrics.values())
    return is_asked_for and input_format.has_scores and input_format.task.num_ranked_classes <= GRID_CLASSES


def plan_report_states(
    metrics: Mapping[str, Metric], options: Options, thresholds: Thresholds, input_format: InputFormat
) -> StatePlan:
    """`thresholds` are those of the report's confusion matrix. Raises if the metrics or options do not fit the data."""
    task = input_format.task
    common: list[State] = [*shared_states(metrics, input_format), report_counts(input_format, thresholds)]
    states = list(common)
    slice_states = list(common)
    if not task.uses_threshold and task.num_classes <= _CONFUSION_CLASSES:
        states.append(ConfusionCounts())
        if task.num_classes <= _SLICE_CONFUSION_CLASSES:
            slice_states.append(ConfusionCounts())
    if options.tune_threshold:
        if not task.uses_threshold:
            raise ValueError(
                "tune_threshold is for binary or multilabel tasks. A multiclass task predicts the class with the "
                "highest score, so it has no threshold. Remove tune_threshold."
            )
        if not input_format.has_scores:
            raise ValueError("tune_threshold needs scores, but preds holds labels. Pass logits or probabilities.")
        states.append(Ranking())
    if has_decision_curves(metrics, input_format):
        states.append(Ranking())
    calibration_states: tuple[SumState, ...] = ()
    if options.calibrate or options.temperature:
        if not input_format.has_scores:
            raise ValueError("A temperature needs scores, but preds holds labels. Pass logits or probabilities.")
        calibration_states = (LOG_LOSS_SUM, CALIBRATION_BINS)
        states += calibration_states
    if task.uses_threshold and len(thresholds.logits) not in (1, task.num_ranked_classes):
        raise ValueError(
            f"There are {len(thresholds.logits)} tuned thresholds, but the predictions are {input_format}. "
            "Tune them on data with the same labels."
        )

    def resamples(multi_row: bool) -> bool:
        if not options.intervals:
            return False
        available = slice_states if input_format.groups else states
        supported, _ = supported_metrics(metrics, input_format)
        methods = [interval_method(metric, input_format, multi_row, available) for metric in supported.values()]
        return RESAMPLE_SAMPLES in methods

    return StatePlan(
        states=tuple(dict.fromkeys(states)),
        slice_states=tuple(dict.fromkeys(slice_states)),
        curve_grid=GRID if task.num_ranked_classes <= GRID_CLASSES else None,
        mistake_thresholds=thresholds,
        save_predictions=options.save_predictions,
        resamples_single_rows=resamples(multi_row=False),
        resamples_multi_rows=resamples(multi_row=True),
        temperature=options.temperature,
        fits_temperature=options.calibrate is not None,
        calibration_states=calibration_states,
    )
