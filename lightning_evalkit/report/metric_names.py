"""The other names by which the field knows the metrics. A report has each metric under the name that was typed."""

from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.records import Result

# `static/plots.js` repeats those of the areas under its curves.
ALIASES = {
    "acc": "accuracy",
    "ppv": "precision",
    "sensitivity": "recall",
    "tpr": "recall",
    "tnr": "specificity",
    "iou": "jaccard",
    "auc": "auroc",
    "roc_auc": "auroc",
    "ap": "average_precision",
    "auprc": "average_precision",
    "pr_auc": "average_precision",
    "nll": "log_loss",
    "ece": "calibration_error",
}


def find_result(report: ReportData, name: str) -> Result | None:
    """The result called `name` or an alias of it, or None."""
    names = [name, *(alias for alias, meaning in ALIASES.items() if meaning == name)]
    return next((report.results[typed] for typed in names if typed in report.results), None)
