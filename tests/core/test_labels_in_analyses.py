"""Intervals, tuning and `compare` follow `labels`, and reports refuse images and sequences that were flattened."""

import numpy as np
import pytest
import torch
from statsmodels.stats.proportion import proportion_confint
from torch.utils.data import TensorDataset

from lightning_evalkit import AUROC, CalibrationError, Dice, EvalCallback, Evaluator, compare
from lightning_evalkit.analysis import bootstrap
from tests.images_and_entities import IOB, make_masks, make_tags
from tests.lightning.kit import Echo, loader, trainer
from tests.reference import Data, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore")


def columns(data, kept):
    return Data(data.task, data.preds[:, kept], data.target[:, kept], data.probabilities[:, kept])


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_calibration_error(average):
    data = make_data("multilabel")
    value = CalibrationError(labels=[1, 3], average=average)(*data.tensors())
    assert_exact(value, expected("calibration_error", columns(data, [1, 3]), average))


def test_wilsons_interval_counts_the_rows_of_the_listed_classes():
    data = make_data("multiclass")
    report = feed(Evaluator(["recall"], labels=[1], average="micro", intervals=0.95), data).compute()
    right = data.predicted()[data.target == 1] == 1
    assert_exact(report.interval("recall"), proportion_confint(right.sum(), len(right), method="wilson"))


def test_the_bootstrap_in_tiles(monkeypatch):
    evaluator = Evaluator(["average_precision"], labels=[0, 3], intervals=0.95)
    feed(evaluator, make_data("multilabel"))
    wanted = evaluator.compute().interval("average_precision")
    monkeypatch.setattr(bootstrap, "_CLASSES_AT_ONCE", 2)
    assert_exact(evaluator.compute().interval("average_precision"), wanted)


def test_tuning():
    data = make_data("multilabel")
    listed = feed(Evaluator(["f1"], labels=[2, 3], tune_threshold="f1"), data).compute()
    alone = feed(Evaluator(["f1"], tune_threshold="f1"), columns(data, [2, 3])).compute()
    assert_exact(listed["f1_tuned"], alone["f1_tuned"])
    for goal in ("f1", "precision>=0.9"):
        with pytest.raises(ValueError, match="cannot tune a metric with average='samples'"):
            Evaluator(["f1"], average="samples", tune_threshold=goal)


def test_weighted_pairs_of_classes_refuse_labels():
    with pytest.raises(ValueError, match="all pairs of classes"):
        AUROC(multi_class="ovo", average="weighted", labels=[1, 2]).update(*make_data("multiclass").tensors())


def test_compare_needs_the_same_classes():
    def report(labels):
        evaluator = Evaluator(["f1"], class_names=list("abcd"), labels=labels, save_predictions=True)
        return feed(evaluator, make_data("multiclass")).compute()

    assert compare(report([1, 2]), report(["c", "b"]))["f1"].difference == 0
    with pytest.raises(ValueError, match=r"labels=\[1, 2\]"):
        compare(report([1, 2]), report(None))
    with pytest.raises(ValueError, match="each image or sequence whole"):
        compare(report(None), report(None), ["dice"])


def test_a_report_has_the_threshold_of_dice():
    evaluator = Evaluator([Dice("binary", threshold=0.3)])
    evaluator.update(*make_masks("binary"))
    assert np.isclose(evaluator.compute().threshold, 0.3)


def test_a_report_refuses_flattened_pixels():
    with pytest.raises(ValueError, match="each sample has a single row"):
        feed(Evaluator(["dice"]), make_data("binary")).compute()


def test_a_report_refuses_sequences_with_time_first():
    predicted, target = make_tags(IOB, length=7)
    data = TensorDataset(torch.eye(len(IOB))[predicted], target)
    module = Echo(lambda batch: (batch[0].transpose(0, 1), batch[1].T))
    callback = EvalCallback(["entity_f1"], class_names=IOB, ignore_index=-100)
    with pytest.raises(ValueError, match="moved off the first axis"):
        trainer(callback).validate(module, loader(data, 4), verbose=False)


def test_the_printed_report_says_that_classes_were_chosen():
    evaluator = Evaluator(["accuracy", "f1"], num_classes=3, labels=[1, 2])
    evaluator.update([0, 1, 2, 2], [0, 1, 1, 2])
    assert str(evaluator.compute()).count("macro of 2 chosen") == 1
