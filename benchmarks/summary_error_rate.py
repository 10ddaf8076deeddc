"""How often `summarize` calls two equally good models different at p < 0.05, and how often it finds a real gap.

python -m benchmarks.summary_error_rate [accuracy | reports] [--studies N]

`accuracy` tries many settings. It is quick, as it hands the test the exact covariance of the seeds' accuracies, which
`summarize` estimates with a bootstrap. `reports` goes the whole way, through `Evaluator` and `summarize`.
"""

import argparse
import math
import warnings
from typing import NamedTuple

import numpy as np

from lightning_evalkit import Evaluator
from lightning_evalkit.analysis.statistics import student_p_value
from lightning_evalkit.summary import summarize
from lightning_evalkit.summary.seed_statistics import difference_of_means

SEEDS = [(2, 2), (3, 3), (5, 5), (10, 10), (2, 10), (1, 5)]
METRICS = ["accuracy", "f1", "auroc", "log_loss"]


class Setting(NamedTuple):
    """A sample is right if its margin is positive. That is normal with variance 1, of which these are the parts."""

    samples: int
    # The standard deviation of a seed's shift of all margins, for each model. 0.1 is about 2.4 points of accuracy.
    seed_spread: tuple[float, float]
    # The shares of the remaining variance that both models have in common, and that all seeds of one model have.
    shared: float
    of_model: float


SETTINGS = {
    f"{samples:,} | {spread_title} | {mistakes}": Setting(samples, spread, *shares)
    for samples in (100, 2000)
    for spread_title, spread in {"none": (0, 0), "both": (0.1, 0.1), "the first": (0.1, 0)}.items()
    for mistakes, shares in {"own": (0, 0.7), "shared": (0.9, 0.02)}.items()
}


def margins(rng, setting, seeds, gap=0.0):
    """For each model, `[seeds, samples]`. Without a gap, both have an expected accuracy of 84%."""
    size = setting.samples
    common = rng.normal(size=size) * math.sqrt(setting.shared)
    models = []
    for count, spread, mean in zip(seeds, setting.seed_spread, (1, 1 + gap), strict=True):
        of_model = rng.normal(size=size) * math.sqrt(setting.of_model)
        of_seeds = rng.standard_normal((count, size), np.float32) * math.sqrt(1 - setting.shared - setting.of_model)
        noise = (common + of_model + of_seeds) * math.sqrt(1 - spread**2)
        models.append(mean + spread * rng.normal(size=(count, 1)) + noise)
    return models


def accuracy_p_values(rng, setting, seeds, gap=0.0):
    """Ours, that of Welch's test of the seeds alone, and that of a test of the samples alone."""
    correct = np.concatenate(margins(rng, setting, seeds, gap)) > 0
    a, b = np.split(correct.mean(1), [seeds[0]])
    covariance = np.cov(correct) / setting.samples
    ours = difference_of_means(a, b, covariance, setting.samples - 1, 0.95, "")
    changes = correct[seeds[0] :].mean(0) - correct[: seeds[0]].mean(0)
    of_samples = student_p_value(changes.mean(), changes.var(ddof=1) / len(changes), math.inf)
    return ours.p_value, welch_p_value(a, b), of_samples


def welch_p_value(a, b):
    sides = [(values.var(ddof=1) / len(values), len(values) - 1) for values in (a, b) if len(values) > 1]
    variance = sum(part for part, _ in sides)
    if not variance:
        return math.nan
    degrees = variance**2 / sum(part**2 / count for part, count in sides)
    return student_p_value(b.mean() - a.mean(), variance, degrees)


def accuracy_table(studies):
    print(
        f"samples | seed variance | mistakes | {' | '.join(f'{a} + {b}' for a, b in SEEDS)} | seeds only | samples only"
    )
    rows = [(title, setting, 0.0) for title, setting in SETTINGS.items()]
    rows.append(("power, for a gap of 6 points", Setting(2000, (0.1, 0.1), 0.9, 0.02), 0.29))
    for title, setting, gap in rows:
        rng = np.random.default_rng(0)
        rates = {}
        for seeds in SEEDS:
            p_values = np.array([accuracy_p_values(rng, setting, seeds, gap) for _ in range(studies)])
            rates[seeds] = (p_values < 0.05).mean(0)
        cells = [*(rate[0] for rate in rates.values()), *rates[5, 5][1:]]
        print(title, *(f"{cell:.1%}" for cell in cells), sep=" | ", flush=True)


def simulated_reports(rng, setting, seeds, copies=1):
    """With `copies`, each sample is a unit of that many equal samples."""
    target = rng.random(setting.samples) < 0.3
    unit = np.repeat(np.arange(setting.samples), copies)
    models = {}
    for name, runs in zip("ab", margins(rng, setting, seeds), strict=True):
        models[name] = []
        for logits in runs * np.where(target, 2, -2):
            evaluator = Evaluator(METRICS, scores="logits", save_predictions=True)
            evaluator.update(logits[unit], target[unit], unit=unit if copies > 1 else None)
            models[name].append(evaluator.compute())
    return models


def report_table(studies):
    print(f"data | {' | '.join(METRICS)}")
    rows = {
        "100 samples, no seed variance, own mistakes, 5 + 5 seeds": (Setting(100, (0, 0), 0, 0.7), (5, 5), 1),
        "200 samples, seed variance, shared mistakes, 3 + 3 seeds": (Setting(200, (0.1, 0.1), 0.9, 0.02), (3, 3), 1),
        "50 units of 4 samples, seed variance, own mistakes, 3 + 3 seeds": (Setting(50, (0.1, 0.1), 0, 0.7), (3, 3), 4),
    }
    for title, arguments in rows.items():
        rng = np.random.default_rng(0)
        p_values = []
        for _ in range(studies):
            changes = summarize(simulated_reports(rng, *arguments), baseline="a").differences["b"]
            p_values.append([changes[name].p_value for name in METRICS])
        print(title, *(f"{rate:.1%}" for rate in (np.array(p_values) < 0.05).mean(0)), sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["accuracy", "reports"], default="accuracy")
    parser.add_argument("--studies", type=int)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.part == "accuracy":
        accuracy_table(arguments.studies or 1000)
    else:
        report_table(arguments.studies or 200)
