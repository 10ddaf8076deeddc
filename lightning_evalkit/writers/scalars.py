"""The numbers of a report that loggers and checkpoints follow."""

import math

from lightning_evalkit.report import Report
from lightning_evalkit.writers.names import segment


def scalars(report: Report, *, per_class: bool = False) -> dict[str, float]:
    """Keys relative to the stage: `f1`, `f1_per_class/<class>`, `worst_<group>/f1` and `threshold`."""
    values: dict[str, float] = {}
    for name, result in report.results.items():
        key = segment(name)
        if result.value is not None:
            values[key] = float(result.value)
            for group in report.slices:
                # NaN and not a gap: Lightning keeps the stale value of a key that is left out.
                worst = report.worst_slice(group, name)
                values[f"worst_{segment(group)}/{key}"] = math.nan if worst is None else float(worst[1])
        if result.per_class is not None and (per_class or result.value is None):
            # Not `f1/<class>`: MLflow's file store cannot hold `f1` as a file and as a folder.
            for label, value in report.per_class(name).items():
                values[f"{key}_per_class/{segment(label)}"] = float(value)
    if isinstance(report.tuned_threshold, int | float):
        values["threshold"] = float(report.tuned_threshold)
    return values
