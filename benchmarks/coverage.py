"""How often a 95% interval holds the true value, and how often `compare` calls two equal models different.

python -m benchmarks.coverage [samples | classes | units | compare] [--studies 500]
"""

import argparse
import warnings
from statistics import NormalDist

import numpy as np

from lightning_evalkit import Evaluator, compare

POPULATION = 1_000_000
METRICS = ["accuracy", "precision", "f1", "mcc", "auroc", "average_precision", "log_loss", "calibration_error"]
# Their bootstrap takes too long with many classes.
SLOW = ("auroc", "average_precision", "log_loss", "calibration_error")


def separation(auroc, spread=1):
    """The distance between the two classes' normal scores that gives this AUROC."""
    return NormalDist().inv_cdf(auroc) * np.hypot(1, spread)


def binary(positives, negatives, auroc, spread=1):
    """`spread` is the positives' standard deviation. With 1, the model is calibrated."""

    def draw(rng, copies):
        target = np.arange((positives + negatives) * copies) < positives * copies
        distance = separation(auroc, spread)
        scores = rng.normal(size=len(target)) * np.where(target, spread, 1) + distance * (target - 0.5)
        return {"preds": scores * distance + np.log(positives / negatives), "target": target}

    return draw, positives + negatives


def multiclass(class_sizes, distance):
    def draw(rng, copies):
        target = rng.choice(len(class_sizes), sum(class_sizes) * copies, p=np.divide(class_sizes, sum(class_sizes)))
        scores = rng.standard_normal((len(target), len(class_sizes)), np.float32)
        scores[np.arange(len(target)), target] += distance
        return {"preds": scores * distance + np.log(class_sizes, dtype=np.float32), "target": target}

    return draw, sum(class_sizes) * max(1, len(class_sizes) // 20)


def tokens(num_sequences):
    """The 8 tokens of a sequence share its difficulty."""

    def draw(rng, copies):
        size = num_sequences * copies
        target = rng.integers(3, size=(size, 8))
        preds = rng.normal(size=(size, 8, 3)) + rng.normal(1.5, 1, (size, 1, 1)) * np.eye(3)[target]
        return {"preds": preds, "target": target}

    return draw, num_sequences * 8


def patients(count, correlation, auroc, classes=2, uneven=False):
    """Each has one class and 8 images, or a random number with that mean, whose noise is partly shared."""

    def draw(rng, copies):
        size = count * copies
        unit = np.repeat(np.arange(size), rng.geometric(1 / 8, size) if uneven else 8)
        target = unit % classes
        shared, own = rng.normal(size=(size, classes))[unit], rng.normal(size=(len(unit), classes))
        distance = separation(auroc) / np.sqrt(2)
        noise = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own
        logits = (noise + distance * np.eye(classes)[target]) * distance
        return {"preds": logits[:, 1] - logits[:, 0] if classes == 2 else logits, "target": target, "unit": unit}

    return draw, count * 8


TABLES = {
    "samples": {
        "10 positives, 10 negatives, AUROC 0.9": binary(10, 10, 0.9),
        "10 positives, 50 negatives, AUROC 0.8": binary(10, 50, 0.8),
        "10 positives, 500 negatives, AUROC 0.98": binary(10, 500, 0.98),
        "30 positives, 30 negatives, AUROC 0.9, half the spread": binary(30, 30, 0.9, 0.5),
        "30 positives, 500 negatives, AUROC 0.9, twice the spread": binary(30, 500, 0.9, 2),
        "100 positives, 100 negatives, AUROC 0.98": binary(100, 100, 0.98),
        "150 positives, 350 negatives, AUROC 0.85": binary(150, 350, 0.85),
    },
    "classes": {
        "3 classes of 10 samples": multiclass([10] * 3, 2),
        "3 classes of 10, 100 and 400 samples": multiclass([10, 100, 400], 2.5),
        "5 classes of 100 samples": multiclass([100] * 5, 1.5),
        "100 classes of 10 samples": multiclass([10] * 100, 3),
        "200 sequences of 8 tokens": tokens(200),
    },
    "units": {
        "20 patients, correlation 0.1": patients(20, 0.1, 0.85),
        "20 patients, correlation 0.8": patients(20, 0.8, 0.85),
        "20 patients, correlation 0.5, AUROC 0.97, uneven sizes": patients(20, 0.5, 0.97, uneven=True),
        "30 patients of 3 classes, correlation 0.5": patients(30, 0.5, 0.85, classes=3),
        "150 patients, correlation 0.8": patients(150, 0.8, 0.85),
    },
}


def evaluate(data, **options):
    has_many_classes = data["preds"].ndim == 2 and data["preds"].shape[1] > 50
    evaluator = Evaluator(
        [name for name in METRICS if not (has_many_classes and name in SLOW)], scores="logits", **options
    )
    evaluator.update(**data)
    return evaluator.compute()


def coverage(draw, size, studies):
    """For each metric, the share of intervals that hold the truth, and their mean width."""
    rng = np.random.default_rng(0)
    population = draw(rng, POPULATION // size)
    truth = evaluate({key: population[key] for key in ("preds", "target")})
    intervals = {name: [] for name in METRICS}
    for study in range(studies):
        for name, result in evaluate(draw(rng, 1), intervals=0.95, seed=study).results.items():
            if result.interval is not None:
                intervals[name].append(result.interval)
    cells = []
    for name, found in intervals.items():
        if not found:
            cells.append("")
            continue
        low, high = np.transpose(found)
        cells.append(f"{np.mean((low <= truth[name]) & (truth[name] <= high)):.1%} ({np.mean(high - low):.3f})")
    return cells


def false_alarms(draw, size, studies):
    """The share of p-values under 0.05, for two models that are equally good."""
    rng = np.random.default_rng(0)
    p_values = []
    for study in range(studies):
        reports = [evaluate(draw(rng, 1), save_predictions=True) for _ in range(2)]
        p_values.append([change.p_value for change in compare(*reports, seed=study).values()])
    return [f"{share:.1%}" for share in (np.array(p_values) < 0.05).mean(0)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tables", nargs="*", default=[*TABLES, "compare"])
    parser.add_argument("--studies", type=int, default=500)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for table in arguments.tables:
        print("\n| data | " + " | ".join(METRICS) + " |\n" + "|---" * (len(METRICS) + 1) + "|")
        if table == "compare":
            # Both models need the same patients.
            kinds = {title: kind for title, kind in TABLES["units"].items() if "uneven" not in title}
        else:
            kinds = TABLES[table]
        for title, kind in kinds.items():
            cells = (false_alarms if table == "compare" else coverage)(*kind, arguments.studies)
            print(f"| {title} | " + " | ".join(cells) + " |", flush=True)
