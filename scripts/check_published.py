"""Checks our values against published ones. The predictions have their own licences and are not in this repository.

python scripts/check_published.py FOLDER

FOLDER holds expected.json and the files that it names.
"""

import json
import sys
import warnings
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pandas as pd

from lightning_evalkit import AUROC, Evaluator, compare

Z = NormalDist().inv_cdf(0.975)
RENAMED = {
    "roc_auc": "auroc",
    "roc_auc_ovr": "auroc",
    "roc_auc_hand_till": "auroc_ovo",
    "subset_accuracy": "exact_match",
}
AVERAGES = {"_macro": "macro", "_micro": "micro", "_weighted": "weighted", "_per_label": None}


def evaluate(preds, target, metric, **options):
    evaluator = Evaluator([metric], **options)
    for start in range(0, len(target), 97):
        evaluator.update(preds[start : start + 97], target[start : start + 97])
    return evaluator.compute()


def by_key(key, preds, target, **options):
    for suffix, average in AVERAGES.items():
        if key.endswith(suffix):
            key, options = key.removesuffix(suffix), {**options, "average": average}
    name = RENAMED.get(key, key)
    return evaluate(preds, target, name, **options)[name]


def two_class(table, key, notes):
    return by_key(key, table["score"].to_numpy(), table["target"].to_numpy())


def hpc_cv(table, key, notes):
    def on(rows, name):
        return by_key(name, rows.filter(like="p_").to_numpy(), rows["target"].to_numpy())

    if key == "brier_halved":
        return on(table, "brier") / 2
    if key.endswith("_folds_6_to_10"):
        return on(table[table["fold"] >= 6], "auroc_ovo")
    if key.endswith("_per_fold"):
        preds, evaluator = table.filter(like="p_").to_numpy(), Evaluator(["auroc_ovo"])
        evaluator.update(preds, table["target"].to_numpy(), groups={"fold": table["fold"].to_numpy()})
        return [part["auroc_ovo"] for part in evaluator.compute().slices["fold"].values()]
    return on(table, key)


def asah(table, key, notes):
    def report(column):
        options = {"scores": "logits", "intervals": 0.95, "save_predictions": True}
        return evaluate(
            table[column].to_numpy(), table["target"].to_numpy(), AUROC(interval_method="delong"), **options
        )

    words = key.split("_")
    if "vs" in words:
        test = compare(report(words[3]), report(words[1]))["auroc"]
        z = test.difference / ((test.interval[1] - test.interval[0]) / 2 / Z)
        return {"z": z, "p": test.p_value, "ci": test.interval}[words[-1]]
    found = report(words[-1])
    low, high = found.interval("auroc")
    return {"auc": found["auroc"], "variance": ((high - low) / 2 / Z) ** 2, "ci": (low, high)}[words[1]]


def ecg(table, key, notes):
    data = table.filter(like="p_").to_numpy(), table.filter(like="y_").to_numpy()
    if key == "confusion_per_label":
        return evaluate(*data, "f1", threshold=notes["thresholds"]).confusion_matrix
    if key == "hamming_loss":
        return 1 - by_key("accuracy", *data, threshold=notes["thresholds"])
    return by_key(key, *data, threshold=notes["thresholds"])


def cifar10(arrays, key, notes):
    return by_key(key, arrays["probs"], arrays["target"])


def imdb(arrays, key, notes):
    return by_key(key, arrays["probs"], arrays["target"], task="binary")


def egfr(arrays, key, notes):
    return None if key.startswith("enrichment") else by_key(key, arrays["score"], arrays["target"])


def main(folder):
    warnings.simplefilter("ignore")
    outcomes = []
    for file, notes in json.loads((folder / "expected.json").read_text()).items():
        path = folder / file
        data = np.load(path) if path.suffix == ".npz" else pd.read_csv(path, float_precision="round_trip")
        for key, wanted in notes["metrics"].items():
            value = globals()[path.stem](data, key, notes)
            error = None if value is None else np.abs(np.subtract(value, wanted["value"])).max()
            outcomes.append("not offered" if error is None else "ok" if error <= wanted["abs_tol"] else "WRONG")
            print(f"{outcomes[-1]:12}{file:15}{key:40}{'' if error is None else f'off by {error:.1e}'}")
    print({outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))})
    return "WRONG" in outcomes


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
