"""Any history of calls on any number of ranks gives scikit-learn's value. Threads stand in for the processes."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from lightning_evalkit import Evaluator, F1Score
from lightning_evalkit.analysis.reporting import compute_report
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import Options
from tests.reference import TASKS, assert_exact, expected, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
METRICS = ["accuracy", "f1", "auroc", "average_precision", "log_loss", "kappa_linear"]


class ThreadRanks:
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self.board, self.barrier = rank, len(board), board, barrier

    def gather(self, item):
        self.board[self.rank] = pickle.dumps(item)
        self.barrier.wait(20)
        items = [pickle.loads(each) for each in self.board]
        self.barrier.wait(20)
        return items

    def sum(self, array):
        return np.sum(self.gather(array), axis=0, dtype=array.dtype)


def compute_together(evaluations):
    board, barrier = [None] * len(evaluations), threading.Barrier(len(evaluations))
    with ThreadPoolExecutor(len(board)) as pool:
        return list(
            pool.map(
                lambda rank: compute_report(evaluations[rank], ThreadRanks(rank, board, barrier))[0], range(len(board))
            )
        )


class Epochs(RuleBasedStateMachine):
    @initialize(
        task=st.sampled_from(TASKS),
        ranks=st.integers(1, 4),
        seed=st.integers(0, 1000),
        flags=st.tuples(*[st.booleans()] * 4),
    )
    def start(self, task, ranks, seed, flags):
        logits, ties, weighted, self.with_ids = flags
        self.data = make_data(task, 40, 3, seed, logits, ties, weighted)
        self.ranks = [MetricCollection(METRICS, Options()) for _ in range(ranks)]
        self.module, self.seen, self.called = F1Score(scores="logits" if logits else "auto"), [], []

    @rule(rank=st.integers(0, 3), rows=st.lists(st.integers(0, 39), max_size=15))
    def update(self, rank, rows):
        self.ranks[rank % len(self.ranks)].pipeline.update(*self.data[rows].tensors(), rows if self.with_ids else None)
        self.seen += rows

    @rule(rows=st.permutations(range(40)), cuts=st.lists(st.integers(0, 40), max_size=5), turn=st.integers(0, 3))
    def pass_over_all_and_check(self, rows, cuts, turn):
        for index, part in enumerate(np.split(rows, sorted(cuts))):
            self.update(turn + index, part.tolist())
        seen = self.data[sorted(set(self.seen)) if self.with_ids else self.seen]
        for report in compute_together(self.ranks):
            assert report.num_samples == len(seen)
            for name in METRICS:
                assert_exact(report[name], expected(name, seen), name)

    @rule(rows=st.lists(st.integers(0, 39), min_size=1, max_size=10))
    def call_the_module(self, rows):
        assert_exact(self.module(*self.data[rows].tensors()), expected("f1", self.data[rows]))
        self.called += rows

    @rule()
    def compute_midway(self):
        assert (compute_together(self.ranks)[0] is None) == (not self.seen)

    @rule(deep=st.booleans())
    def duplicate(self, deep):
        state = self.ranks, self.module
        self.ranks, self.module = copy.deepcopy(state) if deep else pickle.loads(pickle.dumps(state))

    @rule()
    def reset(self):
        for each in (*(rank.pipeline for rank in self.ranks), self.module):
            each.reset()
        self.seen, self.called = [], []

    @invariant()
    def the_module_has_all_its_calls(self):
        if self.called:
            assert_exact(self.module.compute(), expected("f1", self.data[self.called]))


TestEpochs = Epochs.TestCase
TestEpochs.settings = settings(max_examples=40, stateful_step_count=10)


def test_computing_twice_counts_two_columns_of_probabilities_once():
    """They wait, as on a GPU, until a compute shows that they are no logits."""
    data = make_data("binary", 40, 2, 0, False, False, False)
    preds, target = data.tensors()[:2]
    columns = torch.stack([1 - preds, preds], 1)
    evaluator = Evaluator(["auroc"], task="binary")
    for rows in (slice(0, 20), slice(20, 40)):
        evaluator.update(columns[rows], target[rows])
        report = evaluator.compute()
    assert_exact(report["auroc"], expected("auroc", data))


@pytest.mark.parametrize("task", TASKS)
def test_several_ranks_once(task):
    """Ties across ranks, repeated ids and an empty rank, in a case that is short enough for the simulated device."""
    data = make_data(task, 90, ties=True, weighted=task == "multiclass")
    ranks = [MetricCollection(METRICS, Options()) for _ in range(3)]
    for rank, rows in zip(ranks, (np.arange(50), np.arange(40, 90)), strict=False):
        rank.pipeline.update(*data[rows].tensors(), torch.from_numpy(rows))
    for report in compute_together(ranks):
        for name in METRICS:
            assert_exact(report[name], expected(name, data), name)
