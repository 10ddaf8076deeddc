"""`objects.pickle` was written by the first release. Such objects sit in checkpoints, as saved hyperparameters."""

import pickle
from pathlib import Path

import pytest

from lightning_evalkit import Evaluator, EvalWarning, Report, compare

BATCH = [0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]


@pytest.fixture
def old():
    with pytest.warns(EvalWarning, match="without the batches") as caught:
        objects = pickle.loads(Path(__file__).with_name("objects.pickle").read_bytes())
    assert len(caught) == len(objects["used"])
    return objects


def test_metrics_keep_their_settings(old):
    assert old["new"](*BATCH).item() == pytest.approx(10 / 11)
    assert old["model"].to("cpu")["recall"](*BATCH).tolist() == [1, 0.5]
    assert old["used"][0].options.max_score_bytes == 5000
    evaluator = Evaluator(old["used"])
    evaluator.update(*BATCH)
    assert list(evaluator.compute()) == ["auroc_at_fpr_0.5", "log_loss", "kappa_linear", "exact_match"]


def test_results_come_back_whole(old, tmp_path):
    report = old["report"]
    assert report.finding_codes == ["majority class", "never predicted"]
    report.save(tmp_path / "report.json")
    assert str(Report.load(tmp_path / "report.json")) == str(report)
    assert old["conditions"]["a"]["accuracy"] == old["kfold"].mean["accuracy"] == old["comparison"]["accuracy"].a == 0.5
    assert compare(report, report)["accuracy"].difference == 0
