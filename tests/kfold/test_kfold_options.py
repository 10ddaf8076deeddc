"""`cross_validate` with options from a Hydra config, and with unknown targets."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch.utils.data import TensorDataset

from lightning_evalkit import Report
from lightning_evalkit.kfold.labels import read_labels
from tests.kfold.models import LABELS, QUICK, SAMPLES, SCORES, Factory, Model, assert_exact, crash, run
from tests.reference import assert_exact as assert_close

KNOWN = torch.arange(SAMPLES) % 5 > 0


def test_a_hydra_config_resumes_the_run_of_the_same_plain_values_only():
    options = {
        "metrics": ["f1", "auroc"],
        "threshold": [0.5],
        "class_names": {"ill": 1, "well": 0},
        "prog_bar": ["f1"],
        "groups": list(range(SAMPLES)),
        "stratify": LABELS.long().tolist(),
        "loader": {"drop_last": False},
        "trainer": {**QUICK, "callbacks": []},
        "log_dir": "run",
    }
    crash(2, **options)
    with pytest.raises(ValueError, match="metrics"):
        run(**OmegaConf.create({**options, "metrics": ["f1"]}))
    factory = Factory()
    result = run(factory, **OmegaConf.create(options))
    assert len(factory.models) == 1
    assert_exact(result.pooled)
    assert result.pooled.class_names == ["well", "ill"]


class SkipsUnknown(Model):
    def training_step(self, batch):
        index, y = batch
        return super().training_step((index, y.nan_to_num()))

    def validation_step(self, batch):
        index, y = batch
        return {"logits": SCORES[index], "target": y}


def test_nan_targets_are_ignored_also_after_a_resume():
    data = TensorDataset(torch.arange(SAMPLES), torch.where(KNOWN, LABELS, math.nan))
    with pytest.raises(RuntimeError, match="power cut"):
        run(Factory(SkipsUnknown, crash_at=2), data, ignore_index=float("nan"))
    factory = Factory(SkipsUnknown)
    result = run(factory, data, **OmegaConf.create("ignore_index: .nan"))
    assert len(factory.models) == 1

    pooled = Report.load(f"{result.log_dir}/pooled.json")
    assert (pooled.num_samples, pooled.num_rows) == (SAMPLES, KNOWN.sum()) and math.isnan(pooled.ignore_index)
    assert_close(pooled["accuracy"], ((SCORES >= 0) == LABELS)[KNOWN].double().mean())


def test_an_unknown_label_is_no_positive_to_stratify_by():
    labels = F.one_hot(torch.arange(6) % 3).float()
    labels[0, 1] = math.nan
    found = read_labels(TensorDataset(torch.arange(6), labels), True, nan_is_unknown=True)
    np.testing.assert_equal(found.classes, [0, 1, 2, 0, 1, 2])
