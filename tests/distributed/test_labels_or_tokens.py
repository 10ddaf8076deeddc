"""The ranks choose together between binary tokens and several labels, whatever each one's batches show."""

import pytest
import torch
from sklearn import metrics
from torch.utils.data import DataLoader

from lightning_evalkit import EvalCallback
from tests.lightning.kit import Echo, exactly, on_ranks, our_warnings
from tests.lightning.test_unflatten import FEATURES, KNOWN, TRUTH, items_of, known_loss, logits_of
from tests.ranks import once, run_ranks

SIZE = 29
SAMPLE = torch.arange(SIZE)[:, None]
ON_RANK_0 = SAMPLE % 2 == 0
LIKE_PADDING = torch.arange(4) < 2 + SAMPLE // 2 % 3
# Which labels are known, and the task.
CASES = {
    "one rank's gaps look like padding": (torch.where(ON_RANK_0, LIKE_PADDING, KNOWN[:SIZE]), "multilabel"),
    "one rank has no gaps": (~ON_RANK_0 | KNOWN[:SIZE], "multilabel"),
    "gaps in the last batches only": ((SAMPLE < 24) | KNOWN[:SIZE], "multilabel"),
    "padding on one rank only": (ON_RANK_0 | LIKE_PADDING, "binary"),
}


def run_all():
    results = {}
    for name, (known, _) in CASES.items():
        batches = DataLoader(items_of({"x": FEATURES[:SIZE], "y": TRUTH[:SIZE].long().masked_fill(~known, -1)}), 6)
        callback = EvalCallback(["auroc"])
        with our_warnings() as warnings:
            on_ranks(callback).fit(Echo(known_loss), batches, batches)
        results[name] = callback.reports["val"], warnings
    return results


@once
def launched():
    return run_ranks(run_all, 2)


@pytest.mark.parametrize("name", CASES)
def test_all_ranks_read_the_same_task(name):
    known, task = CASES[name]
    truth, logits = TRUTH[:SIZE], logits_of({"x": FEATURES[:SIZE]})
    parts = [known & (torch.arange(4) == label) for label in range(4)] if task == "multilabel" else [known]
    wanted = sum(metrics.roc_auc_score(truth[part], logits[part]) for part in parts) / len(parts)
    for rank in launched():
        report = rank[name][0]
        assert (report.task, report.num_samples, report["auroc"]) == (task, SIZE, exactly(wanted))
    warnings = launched()[0][name][1]
    assert ['task="multilabel"' in warning for warning in warnings] == [True]
