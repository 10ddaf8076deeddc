"""Where the step gives no ids, the recorded indices take their place."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from lightning_evalkit import EvalCallback, Evaluator, Report, compare
from tests.distributed.setups import AS_GIVEN, DATA, EVERY, OwnOrder, PadsFirst, own, part, per_rank, sorted_in_step
from tests.distributed.test_loader_setups import Recording
from tests.lightning.kit import exactly, loader, on_ranks, our_warnings, pair, reference, with_ids
from tests.ranks import once, run_ranks


def weighted():
    return loader(sampler=WeightedRandomSampler([1.0] * 101, 101, generator=torch.Generator().manual_seed(0)))


def overlapping():
    return loader(sampler=own(EVERY) + EVERY[: dist.get_rank()])


def separate_datasets():
    """Of one length, with samplers that differ and overlap."""
    return loader(part(own(EVERY[:96])), sampler=EVERY[dist.get_rank() : 20])


SAVE = {"save_predictions": True}
LITTLE_MEMORY = {"metrics": ["accuracy"], "max_score_bytes": 100}
# The loader, the Trainer's options, the callback's, and what the step returns.
CASES = {
    "weighted": (weighted, {}, {}, pair),
    "orders": (lambda: loader(sampler=SubsetRandomSampler(EVERY, per_rank())), {}, {}, pair),
    "overlap": (overlapping, AS_GIVEN, {}, pair),
    "overlap, little memory": (overlapping, AS_GIVEN, LITTLE_MEMORY, pair),
    "own order, little memory": (lambda: loader(sampler=OwnOrder(DATA)), {}, LITTLE_MEMORY, pair),
    "the same with ids": (lambda: loader(sampler=OwnOrder(DATA)), {}, LITTLE_MEMORY, with_ids),
    "padding first, little memory": (lambda: loader(sampler=PadsFirst(DATA)), {}, LITTLE_MEMORY, pair),
    "padding first, with ids": (lambda: loader(sampler=PadsFirst(DATA)), {}, LITTLE_MEMORY, with_ids),
    "own order, no disk": (lambda: loader(sampler=OwnOrder(DATA)), {}, LITTLE_MEMORY, pair),
    "with ids, no disk": (lambda: loader(sampler=OwnOrder(DATA)), {}, LITTLE_MEMORY, with_ids),
    "separate": (separate_datasets, AS_GIVEN, SAVE, pair),
    "saved": (loader, {}, SAVE, pair),
    "saved, shuffled": (lambda: loader(shuffle=True), {}, SAVE, pair),
    "saved, read in full": (loader, AS_GIVEN, SAVE, pair),
    "saved, a Subset each": (lambda: loader(Subset(DATA, own(EVERY))), AS_GIVEN, SAVE, pair),
    "saved, a dataset each": (lambda: loader(part(own(EVERY[:96]))), AS_GIVEN, SAVE, pair),
    "saved, sorted in the step": (lambda: loader(part(slice(96))), {}, SAVE, sorted_in_step),
}


def run_all():
    results = {}
    for name, (make_loader, trainer_options, options, returns) in CASES.items():
        callback, model = EvalCallback(**options), Recording(returns)
        disk = mock.patch("tempfile.TemporaryFile", side_effect=OSError) if "no disk" in name else nullcontext()
        with our_warnings(), disk:
            on_ranks(callback, **trainer_options).validate(model, make_loader(), verbose=False)
        results[name] = callback.reports["val"], [index for batch in model.seen for index in batch]
    return results


@once
def launched(world_size):
    return run_ranks(run_all, world_size)


def outcome(name, world_size):
    """The report, and all that the steps saw."""
    ranks = [rank[name] for rank in launched(world_size)]
    return ranks[0][0], [index for _, seen in ranks for index in seen]


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_sample_that_is_drawn_twice_counts_once(world_size):
    report, seen = outcome("weighted", world_size)
    distinct = sorted(set(seen))
    assert dict(report) == exactly(reference(DATA, distinct))
    assert f"{len(distinct)} of 101 samples: the sampler repeats samples, and only" in report.notes["coverage"]


def test_ranks_that_overlap_are_exact():
    report, _ = outcome("overlap", 3)
    assert (dict(report), report.num_samples, report.notes) == (exactly(reference(DATA)), 101, {})


def test_ranks_in_different_orders_count_what_they_read_once():
    report, _ = outcome("orders", 3)
    distinct = sorted({i for rank, results in enumerate(launched(3)) for i in results["orders"][1][: 34 - rank // 2]})
    assert dict(report) == exactly(reference(DATA, distinct))
    assert f"{len(distinct)} of 101 samples" in report.notes["coverage"]


def test_past_the_memory_limit_repeats_are_dropped():
    report, _ = outcome("overlap, little memory", 3)
    assert (report["accuracy"], report.num_samples, report.notes) == (exactly(reference(DATA)["accuracy"]), 101, {})


@pytest.mark.parametrize(
    "name",
    [
        "own order, little memory",
        "the same with ids",
        "padding first, little memory",
        "padding first, with ids",
        "own order, no disk",
        "with ids, no disk",
    ],
)
def test_past_the_memory_limit_a_subclass_loses_its_padding(name):
    report, _ = outcome(name, 3)
    assert (report["accuracy"], report.num_samples, report.notes) == (exactly(reference(DATA)["accuracy"]), 101, {})


def test_indices_of_separate_datasets_are_not_confused():
    report, seen = outcome("separate", 3)
    assert (dict(report), report.predictions.ids) == (exactly(reference(DATA, seen)), None)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("name", ["saved", "saved, shuffled", "saved, read in full", "saved, a Subset each"])
def test_saved_predictions_have_their_indices(name, world_size):
    report, _ = outcome(name, world_size)
    assert sorted(report.predictions.ids) == EVERY
    np.testing.assert_array_equal(report.predictions.scores, DATA.tensors[0][report.predictions.ids])
    assert compare(outcome("saved", 1)[0], report)["accuracy"].difference == 0


@pytest.mark.parametrize("name", ["saved, a dataset each", "saved, sorted in the step"])
def test_no_ids_are_saved_that_could_be_wrong(name):
    report, _ = outcome(name, 3)
    assert (report.num_samples, report.predictions.ids) == (96, None)


def test_an_evaluator_saves_the_indices_of_its_loader():
    batches = loader(shuffle=True)
    evaluator = Evaluator(loader=batches, save_predictions=True)
    seen = []
    for logits, target, index in batches:
        evaluator.update(logits, target)
        seen += index.tolist()
    assert evaluator.compute().predictions.ids.tolist() == seen


def saved_report(batches, ids=lambda index: None):
    evaluator = Evaluator(["accuracy"], loader=batches, save_predictions=True)
    for logits, target, index in batches:
        evaluator.update(logits, target, ids=ids(index))
    return evaluator.compute()


class Twice(Subset):
    def __len__(self):
        return 2 * len(self.indices)

    def __getitem__(self, index):
        return super().__getitem__(index % len(self.indices))

    __getitems__ = None


@pytest.mark.parametrize("data", [Subset(DATA, EVERY[:10] * 2), Twice(DATA, EVERY[:10])])
def test_a_subset_that_repeats_its_samples_counts_them_all(data):
    report = saved_report(loader(data))
    assert (report.num_samples, report.notes) == (20, {})


def test_indices_do_not_keep_reports_from_pairing_by_position(tmp_path):
    saved_report(loader(Subset(DATA, EVERY[50:]))).save(tmp_path / "subset.json")
    subset = Report.load(tmp_path / "subset.json")
    copy = saved_report(loader(part(EVERY[50:])))
    named = saved_report(loader(part(EVERY[50:])), lambda index: [f"row {i}" for i in index])
    shuffled_with_ids = saved_report(loader(part(EVERY[50:]), shuffle=True), lambda index: index)
    assert [report.ids_are_indices for report in (subset, copy, named)] == [True, True, False]
    for other in (copy, named, shuffled_with_ids):
        assert compare(subset, other, ["log_loss"])["log_loss"].interval == (0, 0)
    with pytest.raises(ValueError, match="only one has the ids"):
        compare(subset, saved_report(loader(Subset(DATA, EVERY[:51]))))


class ReadsInAscendingOrder(TensorDataset):
    """As h5py demands."""

    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


class SortingLoader(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield [part[batch[2].argsort()] for part in batch]


@pytest.mark.parametrize(
    "batches", [loader(Subset(ReadsInAscendingOrder(*DATA.tensors), EVERY), shuffle=True), SortingLoader(DATA, 8, True)]
)
def test_no_ids_are_saved_where_the_loader_reorders(batches):
    report = saved_report(batches)
    assert (report.num_samples, report.predictions.ids) == (101, None)
