"""The groups of a k-fold run are its units."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch.utils.data import default_collate

from lightning_evalkit import Evaluator, EvalWarning, Report
from tests.kfold.models import LABELS, SAMPLES, SCORES, Factory, Model, crash, run

pytestmark = pytest.mark.filterwarnings("ignore")
# Each patient has one class.
PATIENTS = np.array([f"{index % 3}-{index // 12}" for index in range(SAMPLES)])


class Flattening(Model):
    def validation_step(self, batch):
        index, y = batch
        return F.binary_cross_entropy_with_logits(SCORES[index].repeat(2)[1:], y.repeat(2)[1:])


def assert_counts_patients(report, rows):
    evaluator = Evaluator(["accuracy", "auroc"], intervals=0.95)
    evaluator.update(SCORES[rows], LABELS[rows], unit=PATIENTS[rows])
    expected = evaluator.compute()
    assert report.num_units == expected.num_units
    for name in expected:
        assert report.interval(name) == pytest.approx(expected.interval(name))


@pytest.mark.parametrize("options", [{}, {"ids": 0, "train": True}])
def test_intervals_count_the_groups(options):
    result = run(groups=PATIENTS, intervals=0.95, **options)
    assert_counts_patients(result.pooled, slice(None))
    assert_counts_patients(result.folds[1], result.indices[1])


def test_aggregate_pools_the_groups():
    result = run(groups=PATIENTS.tolist(), aggregate="mean", tune_threshold="f1", calibrate="temperature")
    assert sorted(result.pooled.predictions.ids) == sorted(set(PATIENTS))
    assert not result.pooled.notes.get("pooled")
    result = run(groups=PATIENTS, aggregate="mean", log_dir="plain")
    means = pd.DataFrame({"p": SCORES.double().sigmoid(), "y": LABELS}).groupby(PATIENTS).mean()
    assert result.pooled["auroc"] == pytest.approx(roc_auc_score(means["y"], means["p"]))
    assert result.pooled.aggregate == "mean"


def test_a_fold_that_was_saved_without_units_gets_them(tmp_path):
    crash(1, groups=PATIENTS, intervals=0.95, log_dir=tmp_path / "run")
    (path,) = (tmp_path / "run").glob("fold_0/report.json")
    fold = Report.load(path)
    replace(fold, predictions=replace(fold.predictions, units=None), num_units=None).save(path)
    assert_counts_patients(
        run(Factory(), groups=PATIENTS, intervals=0.95, log_dir=tmp_path / "run").pooled, slice(None)
    )


def test_rows_that_are_no_samples_get_no_narrow_interval_and_are_not_pooled():
    with pytest.warns(EvalWarning, match='unit="patient"'):
        result = run(Flattening, groups=PATIENTS, intervals=0.95)
    with pytest.raises(ValueError, match="only one unit"):
        result.pooled.interval("accuracy")
    with pytest.raises(ValueError, match='unit="patient"'):
        run(Flattening, groups=PATIENTS, aggregate="mean")
    with pytest.raises(ValueError, match="With a collate_fn"):
        run(groups=PATIENTS, aggregate="mean", loader={"collate_fn": lambda items: default_collate(items[::-1])})


class NamesUnits(Model):
    def validation_step(self, batch):
        index, y = batch
        return {"logits": SCORES[index], "target": y, "patient": PATIENTS[index].tolist()}


def test_units_that_lie_in_several_folds():
    with pytest.warns(EvalWarning, match="lie in several folds"):
        run(NamesUnits, unit="patient")
    with pytest.raises(ValueError, match="as groups="):
        run(NamesUnits, unit="patient", aggregate="mean")
    with pytest.raises(ValueError, match="lie in several folds"):
        run(NamesUnits, unit="patient", aggregate="mean", groups=np.arange(SAMPLES))
