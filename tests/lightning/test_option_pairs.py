"""Features that each work alone also work together: every pair of settings, in every stage, against scikit-learn."""

import itertools
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, logit, softmax
from sklearn import metrics as sk
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import EvalCallback
from tests.lightning.kit import Echo, on_ranks
from tests.ranks import run_ranks
from tests.reference import Data, assert_exact, best_temperature, expected, make_data

METRICS = ["accuracy", "recall", "f1", "auroc", "log_loss"]
SAMPLES = 61
# Each unit lies at one of the three sites.
NUM_UNITS = 45
SETTINGS = {
    "task": ["binary", "two columns", "multiclass", "multilabel"],
    "threshold": [None, "fixed", "tuned"],
    "average": ["default", "micro", "weighted", None],
    "logits": [True, False],
    "tokens": [1, 3],
    "batch_size": [1, 7, 64],
    "ignore_index": [None, -1],
    "weights": [False, True],
    "ids": [False, True],
    "groups": [False, True],
    "intervals": ["test", 0.9, None],
    "save_predictions": [False, True],
    "max_score_bytes": [2**30, 200],
    "per_class": [False, True],
    "prefix": ["", "head"],
    "loaders": [1, 2],
    "shuffle": [False, True],
    "mask": [None, "known"],
    "unit": [None, "named", "pooled"],
    "calibrate": [None, "temperature"],
    "labels": [None, (0, 2)],
    "inputs": [None, "text"],
}


def is_possible(choices):
    task = choices.get("task")
    # Two classes have no average over some of them, and a micro-averaged AUROC refuses one.
    refuses_labels = task in ("binary", "two columns") or choices.get("average") == "micro"
    return not ((task == "multiclass" and choices.get("threshold")) or (choices.get("labels") and refuses_labels))


def cover_all_pairs():
    """Seeded combinations, until each value of each setting has met each value of every other."""
    generator = random.Random(0)
    values = [(name, value) for name, options in SETTINGS.items() for value in options]
    missing = {
        pair for pair in itertools.combinations(values, 2) if pair[0][0] != pair[1][0] and is_possible(dict(pair))
    }
    while missing:
        drawn = [{name: generator.choice(options) for name, options in SETTINGS.items()} for _ in range(100)]
        best = max(filter(is_possible, drawn), key=lambda c: len(missing & set(itertools.combinations(c.items(), 2))))
        missing -= set(itertools.combinations(best.items(), 2))
        yield best


CASES = list(cover_all_pairs())


def logits_of(data):
    return np.log(data.probabilities) if data.task == "multiclass" else logit(data.probabilities)


def with_logits(data, logits):
    return replace(data, probabilities=softmax(logits, 1) if data.task == "multiclass" else expit(logits))


def positives_of(data):
    return np.eye(3)[data.target] if data.task == "multiclass" else data.target


def rows_of(case, seed):
    """One row for each token of each sample, and which of them count."""
    task = "binary" if case["task"] == "two columns" else case["task"]
    data = make_data(task, SAMPLES * case["tokens"], 3, seed, case["logits"], weighted=case["weights"])
    sample = np.arange(len(data)) // case["tokens"]
    if case["unit"] == "pooled":  # A unit has one target.
        moved = replace(data, target=data.target[sample % NUM_UNITS])
        logits = logits_of(data) + 1.5 * (positives_of(moved) - positives_of(data))
        data = with_logits(moved, logits)
        data = replace(data, preds=logits if case["logits"] else data.probabilities)
    # Site 2 has ignored rows only.
    counts = (np.arange(len(data)) % 11 != 5) & (sample % 3 != 2) if case["ignore_index"] else sample >= 0
    known = np.arange(len(data)) % 7 != 3 if case["mask"] else sample >= 0
    return data, sample, counts, known


class Model(Echo):
    def __init__(self, case, seed):
        super().__init__()
        self.case = case
        data, _, counts, known = rows_of(case, seed)
        preds, target = data.preds, data.target.copy()
        if case["task"] == "two columns":
            preds = np.stack([np.zeros_like(preds) if case["logits"] else 1 - preds, preds], -1)
        target[~counts] = -1
        shape = (SAMPLES,) if case["tokens"] == 1 else (SAMPLES, case["tokens"])
        columns = {"preds": preds, "target": target, "weights": data.weights, "known": known}
        self.columns = {k: torch.tensor(v).reshape(*shape, *v.shape[1:]) for k, v in columns.items() if v is not None}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        (index,) = batch
        outputs = {name: values[index] for name, values in self.columns.items()}
        outputs |= {"ids": index} if self.case["ids"] else {}
        outputs |= {"unit": index % NUM_UNITS} if self.case["unit"] else {}
        outputs |= {"text": [f"sample {number}" for number in index.tolist()]}
        return outputs | ({"groups": {"site": index % 3}} if self.case["groups"] else {})

    test_step = validation_step

    def training_step(self, batch, batch_idx):
        return {"loss": self.weight.sum(), **self.validation_step(batch, batch_idx)}


def run_case(case, seed):
    same = ("average", "ignore_index", "intervals", "save_predictions", "max_score_bytes", "per_class", "prefix")
    options = {name: case[name] for name in (*same, "mask", "calibrate", "labels", "inputs")}
    options["aggregate"] = "mean" if case["unit"] == "pooled" else None
    options |= {"fixed": {"threshold": 0.3}, "tuned": {"tune_threshold": "recall>=0.8"}, None: {}}[case["threshold"]]
    # A threshold is enough to make two columns binary.
    if case["tokens"] > 1 or not case["threshold"]:
        options["task"] = "binary" if case["task"] == "two columns" else case["task"]
    callback = EvalCallback(METRICS, train=True, class_dim=-1, **options)
    loader = DataLoader(TensorDataset(torch.arange(SAMPLES)), case["batch_size"], shuffle=case["shuffle"])
    loaders = loader if case["loaders"] == 1 else {"a": loader, "b": loader}
    model, trainer = Model(case, seed), on_ranks(callback)
    trainer.fit(model, loader, loaders)
    logged = dict(trainer.callback_metrics)
    trainer.test(model, loaders, verbose=False)
    return callback.reports, {key: value.item() for key, value in (logged | trainer.callback_metrics).items()}


def run_all_cases():
    warnings.simplefilter("ignore")
    return [run_case(case, seed) for seed, case in enumerate(CASES)]


def best_threshold(target, probabilities, weights):
    """By brute force: of the thresholds with a recall of 0.8, the highest with the best precision."""
    precision, recall, thresholds = sk.precision_recall_curve(target, probabilities, sample_weight=weights)
    return max(zip(precision[:-1] * (recall[:-1] >= 0.8), thresholds, strict=True))[1]


def pooled(data, units):
    """One row for each unit, and the units."""
    names, first_rows = np.unique(units, return_index=True)
    members = [data[units == name] for name in names]
    means = np.array([np.average(rows.probabilities, 0, rows.weights) for rows in members])
    weights = None if data.weights is None else np.array([rows.weights.mean() for rows in members])
    return Data(data.task, means, data.target[first_rows], means, weights), names


def wanted_value(name, case, data, threshold):
    if not case["labels"] or case["average"] is None or name in ("accuracy", "log_loss"):
        return expected(name, data, case["average"], threshold)
    chosen = list(case["labels"])
    support = np.average(positives_of(data), 0, data.weights)[chosen] if case["average"] == "weighted" else None
    return np.average(np.array(expected(name, data, None, threshold))[chosen], weights=support)


def check_report(report, case, data, threshold):
    assert report.num_rows == len(data)
    for name in METRICS:
        result = report.results[name]
        wanted = wanted_value(name, case, data, threshold)
        # Past the memory limit the AUROC comes with a bound. Pooled logits are rounded to 11 decimals.
        tolerance = (1e-10 if case["unit"] == "pooled" else 1e-12) + (result.error_bound or 0)
        np.testing.assert_allclose(report[name], wanted, 0, tolerance, err_msg=name)
        assert result.interval is None or result.interval[0] <= result.value <= result.interval[1]


def check_case(case, seed, reports, logged):
    everything, sample, counts, known = rows_of(case, seed)
    data, sample = everything[counts & known], sample[counts & known]
    is_pooled = case["unit"] == "pooled"
    if is_pooled:
        data, sample = pooled(data, sample % NUM_UNITS)
    assert reports.keys() == {"train", "val", "test"}
    for stage in ("train", "val", "test"):
        report = reports[stage]
        root = "/".join(filter(None, [case["prefix"], stage]))
        if stage != "train" and case["loaders"] == 2:
            root, report = f"{root}/b", report["b"]
        threshold = 0.3 if case["threshold"] == "fixed" else 0.5
        if stage == "test" and case["calibrate"]:
            temperature = logged[f"{root}/temperature"]
            assert temperature == pytest.approx(best_temperature(data.target, logits_of(data), data.weights), 1e-3)
            data = with_logits(data, logits_of(data) / temperature)
        if stage == "test" and case["threshold"] == "tuned":
            columns = zip(
                data.target.reshape(len(data), -1).T, data.probabilities.reshape(len(data), -1).T, strict=True
            )
            threshold = np.squeeze([best_threshold(*column, data.weights) for column in columns])
        assert report.num_samples == (NUM_UNITS if is_pooled else SAMPLES)
        check_report(report, case, data, threshold)
        assert logged[f"{root}/accuracy"] == report["accuracy"]
        if case["per_class"] or case["average"] is None:
            assert logged[f"{root}/f1_per_class/0"] == report.per_class("f1")["0"]
        if case["groups"]:
            assert list(report.slices["site"]) == (["0", "1"] if case["ignore_index"] else ["0", "1", "2"])
            check_report(report.slice("site", 1), case, data[sample % 3 == 1], threshold)
        if case["inputs"] and stage != "train" and not is_pooled:
            assert report.mistakes
            assert all(mistake.text == f"sample {mistake.id}" for mistake in report.mistakes)
        assert (report.predictions is not None) == (case["save_predictions"] and stage != "train")
        if report.predictions is not None and not (is_pooled or (stage == "test" and case["calibrate"])):
            # The scores of masked rows are not kept.
            given = np.where(known, everything.preds.reshape(len(everything), -1)[:, -1], 0)
            assert_exact(np.sort(report.predictions.scores[:, -1]), np.sort(given))


@pytest.mark.parametrize("world_size", [1, 3])
def test_every_pair_of_settings(world_size):
    for results in run_ranks(run_all_cases, world_size, timeout=400):
        for seed, (case, result) in enumerate(zip(CASES, results, strict=True)):
            try:
                check_case(case, seed, *result)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, {case}") from error
