"""Exact, fast classifier evaluation. The names exported here are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_evalkit import old_pickles

if TYPE_CHECKING:
    from lightning_evalkit.analysis.comparison import compare
    from lightning_evalkit.evaluation_function.evaluate import evaluate
    from lightning_evalkit.evaluator import Evaluator
    from lightning_evalkit.kfold.run import cross_validate
    from lightning_evalkit.lightning.callback import EvalCallback
    from lightning_evalkit.messages import EvalWarning
    from lightning_evalkit.metrics import *  # noqa: F403
    from lightning_evalkit.report import Report
    from lightning_evalkit.summary import summarize
    from lightning_evalkit.writers.tensorboard import write_tensorboard

# Names load on first use: Lightning takes seconds to import, and the TensorBoard tab needs no torch.
_MODULES = {
    "EvalCallback": "lightning.callback",
    "EvalWarning": "messages",
    "Evaluator": "evaluator",
    "Report": "report",
    "compare": "analysis.comparison",
    "cross_validate": "kfold.run",
    "evaluate": "evaluation_function.evaluate",
    "summarize": "summary",
    "write_tensorboard": "writers.tensorboard",
}

__all__ = [  # noqa: F405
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
    "EvalCallback",
    "EvalWarning",
    "Evaluator",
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
    "Report",
    "Specificity",
    "SpecificityAtRecall",
    "YoudenIndex",
    "compare",
    "cross_validate",
    "evaluate",
    "summarize",
    "write_tensorboard",
]


old_pickles.install()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f"{__name__}.{_MODULES.get(name, 'metrics')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
