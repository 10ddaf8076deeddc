"""`cross_validate` with a temperature for each fold."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from lightning_evalkit import NetBenefit
from tests.kfold.models import LABELS, SCORES, Factory, run
from tests.reference import assert_exact, best_temperature

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")


@pytest.mark.parametrize("goal", [None, "youden"])
def test_the_pooled_report_has_each_folds_temperature_once(goal):
    metrics = {"f1": "f1", "log_loss": "log_loss", "net_benefit": "net_benefit", "fixed": NetBenefit(threshold=0.2)}
    options = {"metrics": metrics, "tune_threshold": goal, "val_fraction": 0.5}
    factory = Factory()
    result = run(factory, calibrate="temperature", **options)
    logits, target = SCORES.double().numpy(), LABELS.numpy()
    probabilities = np.empty(len(target))
    for model, fold, held_out in zip(factory.models, result.folds, result.indices, strict=True):
        seen = model.seen["validate"]
        assert_exact(fold.temperature, best_temperature(target[seen], logits[seen]))
        probabilities[held_out] = expit(logits[held_out] / fold.temperature)
    pooled = result.pooled
    assert_exact(pooled["log_loss"], log_loss(target, probabilities))
    assert pooled["f1"] == run(**options).pooled["f1"]
    assert f"{result.folds[2].temperature:.4g}." in pooled.notes["temperatures"]
    wanted = np.mean((probabilities >= 0.2) * np.where(target, 1, -0.25))
    assert_exact([pooled["fixed"], pooled.decision_curves["1"].model[19]], wanted)
    assert ("net_benefit" in pooled, "no net_benefit" in pooled.notes) == (goal is None, goal is not None)


def test_it_needs_a_validation_set():
    with pytest.raises(ValueError, match="calibrate needs a validation set"):
        run(calibrate="temperature", val_fraction=0)
