"""Reports to plot, and ways to read back what a figure shows."""

import warnings

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit, softmax

from lightning_evalkit import Evaluator
from lightning_evalkit.report.plots.figures import plot_models

KINDS = ("roc", "pr", "reliability", "confusion", "threshold", "decision", "slices")
NAMES = ["cat", "_bg", "$5_$"]


def data(task, size=200, seed=0, classes=3):
    """Logits, their probabilities and the target. Only the logits depend on the seed."""
    targets, noise = np.random.default_rng(100), np.random.default_rng(seed)
    if task == "multiclass":
        target = targets.permutation(size) % classes
        logits = noise.normal(size=(size, classes)) + 1.5 * np.eye(classes)[target]
        return logits, softmax(logits, 1), target
    target = (targets.random(size if task == "binary" else (size, classes)) < 0.3).astype(int)
    logits = noise.normal(size=target.shape) + 2 * target - 1.5
    return logits, expit(logits), target


def report_of(preds, target, metrics=None, update=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = Evaluator(metrics, **options)
        evaluator.update(preds, target, **update or {})
        return evaluator.compute()


def axes_of(models, kind, **options):
    """`models` can also be one report. Given axes need no layout, which saves most of the time."""
    ax = Figure().subplots()
    plot_models(models if isinstance(models, dict) else {"": [models]}, kind, ax, **options)
    return ax


def points(ax, name=""):
    return next(line for line in ax.lines if line.get_label() == name or not name).get_xydata().T


def legend(ax):
    """The heading, and then each entry on one line."""
    texts = [ax.get_legend().get_title(), *ax.get_legend().get_texts()]
    return [" ".join(text.get_text().split()) for text in texts]


def area(x, y):
    return np.diff(x) @ (y[1:] + y[:-1]) / 2
