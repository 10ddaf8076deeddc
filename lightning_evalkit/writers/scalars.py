"""The numbers of a report that are logged as scalars, and that checkpoints can monitor."""

import math

from lightning_evalkit.report import Report
from lightning_evalkit.writers.names import key_part

THRESHOLD_KEY = "threshold"
TEMPERATURE_KEYS = (
    "temperature",
    "log_loss_uncalibrated",
    "log_loss_calibrated",
    "calibration_error_uncalibrated",
    "calibration_error_calibrated",
)


def scalars(report: Report, *, per_class: bool = False) -> dict[str, float]:
    """The values by key, without the stage: `f1`, `f1_per_class/<class>`, `worst_<group>/f1`, `threshold` and so on."""
    values: dict[str, float] = {}
    for name, result in report.results.items():
        if result.value is not None:
            values[key_part(name)] = float(result.value)
            for group in report.slices:
                values[worst_slice_key(group, name)] = _worst_slice_value(report, group, name)
        has_classes = result.per_class is not None or result.entity_types is not None
        if has_classes and (per_class or result.value is None):
            for class_name, value in report.per_class(name).items():
                values[per_class_key(name, class_name)] = float(value)
    if isinstance(report.tuned_threshold, int | float):
        values[THRESHOLD_KEY] = float(report.tuned_threshold)
    if report.temperature is not None and report.calibration is not None:
        before = report.calibration.before
        after = report.calibration.after
        losses = (before.log_loss, after.log_loss, before.calibration_error, after.calibration_error)
        for key, value in zip(TEMPERATURE_KEYS, (report.temperature, *losses), strict=True):
            values.setdefault(key, value)  # A metric of the user's keeps its name.
    return values


def worst_slice_key(group: str, metric: str) -> str:
    return f"worst_{key_part(group)}/{key_part(metric)}"


def per_class_key(metric: str, class_name: str) -> str:
    # Not `f1/<class>`, because MLflow's file store cannot hold `f1` both as a file and as a folder.
    return f"{key_part(metric)}_per_class/{key_part(class_name)}"


def _worst_slice_value(report: Report, group: str, metric: str) -> float:
    worst = report.worst_slice(group, metric)
    if worst is None:
        # If the key were left out, Lightning would keep its old value.
        return math.nan
    _, value = worst
    return float(value)
