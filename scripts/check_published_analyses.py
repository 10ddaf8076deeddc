"""Checks clustered variances, entities and clinical metrics against published values. The data is not included.

python scripts/check_published_analyses.py FOLDER

FOLDER holds expected_analyses.json and the files that it names.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from lightning_evalkit import AUROC, Evaluator, compare


def evaluate(metrics, preds, target, unit=None, **options):
    evaluator = Evaluator(metrics, **options)
    evaluator.update(np.asarray(preds), np.asarray(target), unit=None if unit is None else np.asarray(unit))
    return evaluator.compute()


def mitotic(table, published):
    """Each reader's AUROC and its variance, and the variance of the difference between two readers."""
    for scanner, wanted in published.items():
        reports = []
        for modality in ("microscope", scanner):
            rows = table[table["modality"] == modality].sort_values("cell")
            for reader in range(1, 6):
                data = rows[f"observer.{reader}"].astype(float), rows["target"], rows["slide"]
                reports.append(evaluate([AUROC(interval_method="delong")], *data, intervals=0.5, save_predictions=True))
        covariance = np.array(wanted["cov"])
        yield f"{scanner} auc", [report["auroc"] for report in reports], wanted["auc"]
        errors = [np.ptp(report.interval("auroc")) / 2 / stats.norm.ppf(0.75) for report in reports]
        yield f"{scanner} variance", np.square(errors), covariance.diagonal()
        change = compare(reports[0], reports[5])["auroc"]
        error = np.sqrt(covariance[0, 0] + covariance[5, 5] - 2 * covariance[0, 5])
        yield f"{scanner} p-value", change.p_value, 2 * stats.t.sf(abs(change.difference) / error, 3)


def thyroids(table, published):
    def report(column, unit):
        return evaluate(["accuracy"], table[column], np.ones(len(table), int), unit, save_predictions=True)

    change = compare(report("pet_correct", table["patient"]), report("spect_correct", table["patient"]))["accuracy"]
    yield "obuchowski", stats.chi2.isf(change.p_value, 1), published["obuchowski"]


def conll2000(table, published):
    tags = sorted({*table["target"], *table["predicted"]})
    table = table.assign(position=table.groupby("sentence").cumcount())

    def padded(column, filler):
        indices = table.assign(index=table[column].map(tags.index))
        return indices.pivot(index="sentence", columns="position", values="index").fillna(filler).astype(int)

    metrics = ["accuracy", "entity_precision", "entity_recall", "entity_f1"]
    options = {"class_names": tags, "num_classes": len(tags), "ignore_index": -100}
    report = evaluate(metrics, padded("predicted", 0), padded("target", -100), **options)
    for name in metrics:
        yield name, 100 * report[name], published[name.removeprefix("entity_")]
    for name, value in report.per_class("entity_f1").items():
        yield f"f1_{name}", 100 * value, published[f"f1_{name}"]


def adnex(table, published):
    metrics = ["auroc", "average_precision", "calibration_intercept", "brier", "npv", "net_benefit"]
    report = evaluate([*metrics, "recall", "specificity"], table["score"], table["target"], threshold=0.1)
    for name in metrics:
        yield name, report[name], published[name]
    yield "youden", report["recall"] + report["specificity"] - 1, published["youden"]


def main(folder):
    warnings.simplefilter("ignore")
    expected = json.loads((folder / "expected_analyses.json").read_text())
    num_wrong = 0
    for check in (mitotic, thyroids, conll2000, adnex):
        file = f"{check.__name__}.csv"
        table = pd.read_csv(folder / file, float_precision="round_trip")
        for key, value, wanted in check(table, expected[file]["published"]):
            error = np.abs(np.subtract(value, wanted)).max()
            is_right = error <= expected[file]["abs_tol"]
            num_wrong += not is_right
            print(f"{'ok' if is_right else 'WRONG':7}{file:15}{key:25}off by {error:.1e}")
    return num_wrong > 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
