"""How often a 95% interval holds the true value, in 1,000 simulated studies of each kind.

python -m benchmarks.coverage
"""

import warnings

import numpy as np

from lightning_evalkit import Evaluator

STUDIES, POPULATION = 1000, 2_000_000
METRICS = ["accuracy", "precision", "f1", "mcc", "auroc", "average_precision", "log_loss"]


def binary(share):
    def draw(rng, size):
        target = rng.random(size) < share
        return rng.normal(size=size) + 2 * target - 1.5, target

    return draw


def multiclass(rng, size):
    target = rng.integers(5, size=size)
    return rng.normal(size=(size, 5)) + 1.5 * np.eye(5)[target], target


def tokens(rng, size):
    """The 8 tokens of a sequence share its difficulty."""
    target = rng.integers(3, size=(size, 8))
    return rng.normal(size=(size, 8, 3)) + rng.normal(1.5, 1, (size, 1, 1)) * np.eye(3)[target], target


KINDS = {
    "binary, 30% positive, 500 samples": (binary(0.3), 500),
    "binary, 2% positive, 5,000 samples": (binary(0.02), 5000),
    "5 classes, 500 samples": (multiclass, 500),
    "200 sequences of 8 tokens": (tokens, 200),
    "binary, 30% positive, 50 samples": (binary(0.3), 50),
    "binary, 2% positive, 500 samples": (binary(0.02), 500),
}


def evaluate(data, **options):
    evaluator = Evaluator(METRICS, **options)
    evaluator.update(*data)
    return evaluator.compute()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| data | " + " | ".join(METRICS) + " |\n" + "|---" * (len(METRICS) + 1) + "|")
    for title, (draw, size) in KINDS.items():
        rng = np.random.default_rng(0)
        truth, held = evaluate(draw(rng, POPULATION)), {name: [] for name in METRICS}
        for study in range(STUDIES):
            for name, result in evaluate(draw(rng, size), intervals=0.95, seed=study).results.items():
                if result.interval is not None:
                    held[name].append(result.interval[0] <= truth[name] <= result.interval[1])
        print(f"| {title} | " + " | ".join(f"{np.mean(held[name]):.1%}" for name in METRICS) + " |", flush=True)
