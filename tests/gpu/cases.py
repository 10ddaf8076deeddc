"""Evaluations that take each way through a device's code, and a comparison of their reports."""

import numpy as np
import torch

from lightning_evalkit import Evaluator
from tests.reference import assert_exact, make_data

METRICS = ["accuracy", "f1", "auroc", "average_precision", "log_loss", "calibration_error"]


def make_batches(task, extras=(), dtype=torch.float64, size=240, batch=80, **shape):
    """The keyword arguments of each `update`, on the CPU. What is masked holds NaN."""
    data = make_data(task, size, weighted="weights" in extras, **shape)
    preds, target, weights = data.tensors()
    columns = {"preds": preds.to(dtype), "target": target, "weights": weights}
    samples = torch.arange(size)
    if "mask" in extras:
        columns["mask"] = samples % 7 != 6
        columns["preds"][~columns["mask"]] = torch.nan
    if "ids" in extras:
        columns["ids"] = samples
    batches = []
    for rows in samples.split(batch):
        batches.append({name: values[rows] for name, values in columns.items() if values is not None})
        if "groups" in extras:
            batches[-1]["groups"] = {"site": rows % 2}
    return batches


def moved(value, device):
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(moved(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def evaluate(batches, metrics=METRICS, **options):
    evaluator = Evaluator(metrics, **options)
    for batch in batches:
        evaluator.update(**batch)
    return evaluator.compute()


def assert_same_report(report, wanted):
    assert (report.num_samples, report.num_rows, list(report)) == (wanted.num_samples, wanted.num_rows, list(wanted))
    assert report.notes.keys() == wanted.notes.keys()
    for name, result in wanted.results.items():
        assert_exact(report[name], wanted[name], name)
        assert_exact(report.results[name].error_bound or 0, result.error_bound or 0, name)
    assert [(m.id, m.true, m.predicted) for m in report.mistakes] == [
        (m.id, m.true, m.predicted) for m in wanted.mistakes
    ]
    np.testing.assert_allclose([m.confidence for m in report.mistakes], [m.confidence for m in wanted.mistakes], 1e-5)
    for group, slices in wanted.slices.items():
        for value, part in slices.items():
            assert_same_report(report.slices[group][value], part)
