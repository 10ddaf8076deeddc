"""The result of an evaluation, and its forms as text, tables, JSON and HTML.

Nothing here imports torch, so the TensorBoard tab and the command line start quickly.
"""

from lightning_evalkit.report.conditions import Conditions
from lightning_evalkit.report.curves import Curve, Reliability
from lightning_evalkit.report.parts import Confusion, Mistake, Predictions, Result
from lightning_evalkit.report.report import Report

__all__ = ["Conditions", "Confusion", "Curve", "Mistake", "Predictions", "Reliability", "Report", "Result"]
