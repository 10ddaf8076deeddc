"""The core on real processes."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.traffic import measured
from lightning_evalkit import AUROC, Evaluator, MeanMetric
from lightning_evalkit.distributed import ranks as ranks_module
from lightning_evalkit.distributed.ranks import Ranks
from tests.ranks import run_ranks
from tests.reference import NAMES, TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
SHARES = [slice(0, 7), slice(0, 0), slice(7, None)]


class FailsOnLastRank(MeanMetric):
    def per_row(self, probabilities, target):
        return probabilities.sum(1) * (1 // (2 - dist.get_rank()))


def everything(task, rows):
    data = make_data(task, size=300, weighted=task == "multilabel")
    evaluator = Evaluator(
        NAMES, intervals=0.95, save_predictions=True, tune_threshold=None if task == "multiclass" else "f1"
    )
    ids = np.arange(300)[rows]
    evaluator.update(*data[ids].tensors(), ids=ids, groups={"site": np.where(ids < 5, "first rank only", ids % 2)})
    return evaluator.compute()


def error_of(evaluator, *batch, **extras):
    evaluator.update(*batch, **extras)
    with pytest.raises(ValueError) as caught:
        evaluator.compute()
    return str(caught.value)


def scenarios():
    warnings.simplefilter("ignore")
    rank = dist.get_rank()
    found = {task: everything(task, SHARES[rank]) for task in TASKS}
    found["module"] = feed(AUROC(), make_data("multiclass")[SHARES[rank]]).compute()
    large = make_data("binary", size=300_000)[[slice(1000), slice(0), slice(1000, None)][rank]]
    found["folded on one rank"] = feed(Evaluator(max_score_bytes=100_000), large, 100_000).compute()

    evaluator = Evaluator()
    evaluator.update(*[([0.2, 0.4], [1, 1]), (torch.tensor([0.6]).half(), [1]), ([-3.0, 2], [0, 1])][rank])
    found["logits on one rank"] = evaluator.compute()
    evaluator = Evaluator(["accuracy"])
    evaluator.update([0.9, 0.1], [1, 1], ids=[0, rank + 1])
    found["shared id"] = evaluator.compute()
    group = dist.new_group([0, 2])
    if rank != 1:
        found["group"] = feed(Evaluator(process_group=group), make_data("binary")[SHARES[rank]]).compute()

    good = torch.rand(2, 3), [0, 1]
    found["errors"] = [
        error_of(Evaluator(), torch.rand(2, 3 + (rank == 2)), [0, 1]),
        error_of(Evaluator(average="micro" if rank == 1 else "macro"), *good),
        error_of(Evaluator(["f1"] + ["auroc"] * (rank == 2)), *good),
        error_of(Evaluator(ignore_index=rank + 5), *good),
        error_of(Evaluator(), good[0], [0, 3 * rank]),
        error_of(Evaluator(), good[0], [0, 1] + [0] * (rank == 1)),
        error_of(AUROC(), good[0], [0, 1] + [0] * (rank == 2)),
        error_of(Evaluator([FailsOnLastRank()]), *good),
        error_of(Evaluator([FailsOnLastRank()]), *good, ids=[rank, rank + 9]),
        error_of(Evaluator(), torch.rand(100, 3), [0] * 100, groups={"user": range(100 * rank, 100 * rank + 100)}),
    ]
    return found


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(scenarios, 3)


@pytest.mark.parametrize("task", TASKS)
def test_uneven_ranks_get_the_report_of_one_process(ranks, task):
    alone, data = everything(task, slice(None)), make_data(task, size=300, weighted=task == "multilabel")
    for report in (found[task] for found in ranks):
        for name in NAMES:
            assert_exact(report[name], expected(name, data), name)
            assert_exact(report.interval(name), alone.interval(name), name)
        assert (report.tuned_threshold, report.mistakes) == (alone.tuned_threshold, alone.mistakes)
        assert_exact(report.confusion_matrix, alone.confusion_matrix)
        assert_exact(report.predictions.scores, alone.predictions.scores)
        assert report.slice("site", "first rank only").num_samples == 5
        assert_exact(report.slice("site", 1)["auroc"], expected("auroc", data[5::2]))


def test_modules_groups_ids_and_kinds(ranks):
    for rank, found in enumerate(ranks):
        assert_exact(found["module"], expected("auroc", make_data("multiclass")))
        assert dict(found["logits on one rank"]) == dict.fromkeys(found["logits on one rank"], 1)
        assert (found["shared id"].num_samples, found["shared id"]["accuracy"]) == (4, 0.25)
        if rank != 1:
            assert_exact(found["group"]["auroc"], expected("auroc", make_data("binary")))


def test_histograms_add_up_across_ranks(ranks):
    exact = expected("auroc", make_data("binary", size=300_000))
    for report in (found["folded on one rank"] for found in ranks):
        assert 0 < abs(report["auroc"] - exact) <= report.results["auroc"].error_bound < 1e-3


def test_all_ranks_raise_the_same_error(ranks):
    assert ranks[0]["errors"] == ranks[1]["errors"] == ranks[2]["errors"]
    causes = ["with 4 classes", "'micro'", "the metrics", "ignore_index", "2 bad values"]
    causes += ["On rank 1: preds has shape", "On rank 2: preds has shape"]
    causes += ["On rank 2: A batch", "On rank 2: ZeroDivisionError", "300 distinct values"]
    for cause, error in zip(causes, ranks[0]["errors"], strict=True):
        assert cause in error


def traffic():
    warnings.simplefilter("ignore")
    cases = [(1000, None, 100), (1000, None, 2000), (3, ["accuracy"], 100), (10, NAMES, 100)]
    data = {classes: make_data("multiclass", 4000, classes)[dist.get_rank() :: 2] for classes in (3, 10, 1000)}
    for each in data.values():
        each.preds = each.preds.astype("f4")
    return [measured(feed(Evaluator(metrics), data[classes], batch).compute) for classes, metrics, batch in cases]


def test_ranks_exchange_little_and_in_a_fixed_number_of_collectives():
    for cases in run_ranks(traffic, 2):
        assert len({case.collectives for case in cases}) == 1
        assert 0 < cases[0].received * 50 < 2000 * 1000 * 4


def in_small_pieces():
    warnings.simplefilter("ignore")
    ranks_module.MAX_COLLECTIVE_BYTES = 4096
    rank = dist.get_rank()
    found = {}
    items = [bytes(range(250)) * 400, b"", "text" * 300]
    found["gather"] = measured(lambda: found.update(items=Ranks().gather(items[rank])))
    assert found["items"] == items
    found["report's"] = measured(lambda: found.update(report=everything("multiclass", SHARES[rank])))
    data = make_data("multiclass")[SHARES[rank]]
    found["bootstrap's"] = measured(lambda: found.update(drawn=feed(Evaluator(intervals=0.95), data).compute()))
    return found


def test_collectives_have_a_limited_size_and_no_padding():
    alone = everything("multiclass", slice(None))
    drawn_alone = feed(Evaluator(intervals=0.95), make_data("multiclass")).compute()
    for found in run_ranks(in_small_pieces, 3):
        assert max(found[name].largest for name in ("gather", "report's", "bootstrap's")) <= 4096
        # Padded to the largest rank, it would be 200,000.
        assert found["gather"].received < 140_000
        assert_exact(found["report"].predictions.scores, alone.predictions.scores)
        assert_exact([*found["report"].values()], [*alone.values()])
        assert_exact(found["drawn"].interval("auroc"), drawn_alone.interval("auroc"))
