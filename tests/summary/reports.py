"""Reports of made-up models on one test set."""

import numpy as np

from lightning_evalkit import Evaluator
from lightning_evalkit.kfold.pooling import pooled_report
from lightning_evalkit.kfold.result import CrossValidation
from lightning_evalkit.options import Options

TARGET = np.random.default_rng(0).random(200) < 0.4
NAMES = [
    *("a_b", "_x_", "a|b", "R&D &amp;", "50% #1", "$x$", "<b>x</b>", "<script>alert(1)</script>", "[x](y)", "*s*"),
    *("a\\", "\\input{x}", "two\nlines", "`c` ~~d~~ ^e^", "a--b", '"q"', "α=0.5 é", "=1+1"),
]


def logits(seed, skill=1.0):
    shared = np.random.default_rng(100).normal(size=len(TARGET))
    return skill * (2 * TARGET - 1) + shared + np.random.default_rng(seed + 1).normal(size=len(TARGET)) * 0.7


def report_of(preds, metrics=("accuracy", "log_loss"), target=TARGET, *, order=slice(None), batch=None, **options):
    evaluator = Evaluator(metrics, **{"save_predictions": True, **options})
    evaluator.update(preds[order], target[order], **{name: values[order] for name, values in (batch or {}).items()})
    return evaluator.compute()


def seeds_of(seeds, skill=1.0, **options):
    return [report_of(logits(seed, skill), **options) for seed in seeds]


def k_fold(preds, **options):
    indices = np.array_split(np.arange(len(TARGET)), 4)
    folds = [report_of(preds, order=part, batch={"ids": np.arange(len(TARGET))}, **options) for part in indices]
    return CrossValidation(folds, pooled_report(folds, list(folds[0]), Options(save_predictions=True)), indices, "")
