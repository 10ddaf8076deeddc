"""The metrics. Each class has its name, its direction, the states that it needs and its formula in one place."""

from lightning_evalkit.metrics.accuracy import Accuracy, BalancedAccuracy, ExactMatch
from lightning_evalkit.metrics.auroc import AUROC
from lightning_evalkit.metrics.calibration_line import CalibrationIntercept, CalibrationSlope
from lightning_evalkit.metrics.clinical import NPV, NetBenefit, YoudenIndex
from lightning_evalkit.metrics.confusion_matrix import ConfusionMatrix
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.dice import Dice
from lightning_evalkit.metrics.entities import EntityF1, EntityPrecision, EntityRecall
from lightning_evalkit.metrics.function_metric import FunctionMetric
from lightning_evalkit.metrics.mcc_and_kappa import MCC, CohenKappa
from lightning_evalkit.metrics.precision_recall_curve import (
    AveragePrecision,
    EqualErrorRate,
    PrecisionAtRecall,
    RecallAtFPR,
    RecallAtPrecision,
    SpecificityAtRecall,
)
from lightning_evalkit.metrics.precision_recall_f1 import F1Score, FBetaScore, Jaccard, Precision, Recall, Specificity
from lightning_evalkit.metrics.probability_metrics import BrierScore, CalibrationError, LogLoss, MeanMetric

__all__ = [
    "AUROC",
    "MCC",
    "NPV",
    "Accuracy",
    "AveragePrecision",
    "BalancedAccuracy",
    "BrierScore",
    "CalibrationError",
    "CalibrationIntercept",
    "CalibrationSlope",
    "CohenKappa",
    "ConfusionMatrix",
    "CountMetric",
    "Dice",
    "EntityF1",
    "EntityPrecision",
    "EntityRecall",
    "EqualErrorRate",
    "ExactMatch",
    "F1Score",
    "FBetaScore",
    "FunctionMetric",
    "Jaccard",
    "LogLoss",
    "MeanMetric",
    "NetBenefit",
    "Precision",
    "PrecisionAtRecall",
    "Recall",
    "RecallAtFPR",
    "RecallAtPrecision",
    "Specificity",
    "SpecificityAtRecall",
    "YoudenIndex",
]
