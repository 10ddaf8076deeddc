"""The result of an evaluation. Nothing here imports torch, so the TensorBoard tab can use it."""

from lightning_evalkit.report.conditions import Conditions
from lightning_evalkit.report.curves import Curve, Reliability
from lightning_evalkit.report.parts import Confusion, Mistake, Predictions, Result
from lightning_evalkit.report.report import Report

__all__ = ["Conditions", "Confusion", "Curve", "Mistake", "Predictions", "Reliability", "Report", "Result"]
