"""The public metric modules: each is a name, a direction, a formula and the states that it needs."""

from lightning_evalkit.metrics.agreement import MCC, BalancedAccuracy, CohenKappa, ConfusionMatrix, ExactMatch
from lightning_evalkit.metrics.counts import (
    Accuracy,
    CountMetric,
    F1Score,
    FBetaScore,
    Jaccard,
    Precision,
    Recall,
    Specificity,
)
from lightning_evalkit.metrics.probabilities import BrierScore, CalibrationError, LogLoss, MeanMetric
from lightning_evalkit.metrics.ranking import AUROC, AveragePrecision, RecallAtFPR, RecallAtPrecision

__all__ = [
    "AUROC",
    "MCC",
    "Accuracy",
    "AveragePrecision",
    "BalancedAccuracy",
    "BrierScore",
    "CalibrationError",
    "CohenKappa",
    "ConfusionMatrix",
    "CountMetric",
    "ExactMatch",
    "F1Score",
    "FBetaScore",
    "Jaccard",
    "LogLoss",
    "MeanMetric",
    "Precision",
    "Recall",
    "RecallAtFPR",
    "RecallAtPrecision",
    "Specificity",
]
