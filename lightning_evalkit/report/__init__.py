"""The result of an evaluation, and its forms as text, tables, JSON and HTML.

Nothing here imports torch, so the TensorBoard tab and the command line start quickly.
"""

from lightning_evalkit.report.curves import Curve, DecisionCurve, Reliability
from lightning_evalkit.report.loader_reports import Conditions
from lightning_evalkit.report.records import Calibration, CalibrationQuality, Confusion, Mistake, Predictions, Result
from lightning_evalkit.report.report import Report

__all__ = [
    "Calibration",
    "CalibrationQuality",
    "Conditions",
    "Confusion",
    "Curve",
    "DecisionCurve",
    "Mistake",
    "Predictions",
    "Reliability",
    "Report",
    "Result",
]
