"""Every loader of setups.py, on 1, 2 and 3 real ranks."""

import inspect

import pytest
from torch.utils.data import DataLoader

from lightning_evalkit import EvalCallback
from tests.distributed.setups import SETUPS
from tests.lightning.kit import Echo, logged, on_ranks, our_warnings, reference, with_ids
from tests.ranks import once, run_ranks

if "in_order" not in inspect.signature(DataLoader).parameters:
    RUNNABLE = [setup for setup in SETUPS if "in_order" not in setup.name]
else:
    RUNNABLE = SETUPS


class Recording(Echo):
    def on_validation_start(self):
        self.seen = []

    def on_validation_batch_start(self, batch, batch_idx):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        self.seen.append([i for part in parts if part is not None for i in part[2].tolist()])


def observe(setup, returns):
    callback, model, result = EvalCallback(), Recording(returns), {"error": None}
    with our_warnings() as result["warnings"]:
        try:
            (result["logged"],) = on_ranks(callback, **setup.trainer).validate(model, setup.make(), verbose=False)
            result["rows"] = callback.reports["val"].num_rows
        except ValueError as error:
            result["error"] = str(error)
    return {**result, "seen": model.seen}


def observe_all(ids):
    return {
        setup.name: observe(setup, with_ids if ids else setup.returns)
        for setup in RUNNABLE
        if setup.with_ids or not ids
    }


@once
def observed(world_size, ids):
    return run_ranks(observe_all, world_size, ids)


def check(setup, ranks, outcome, counts):
    first = ranks[0]
    assert [rank["error"] for rank in ranks] == [None] * len(ranks)
    assert [len(rank["warnings"]) for rank in ranks] == [outcome == "warning"] + [0] * (len(ranks) - 1), first[
        "warnings"
    ]
    seen = [rank["seen"] for rank in ranks]
    rows = counts(seen) if counts else sorted({i for own in seen for batch in own for i in batch})
    if outcome == "exact":
        rows = list(range(len(setup.data)))
    for rank in ranks:
        assert rank["rows"] == setup.data.tensors[1][rows].numel()
        assert rank["logged"] == logged(reference(setup.data, rows))


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("setup", RUNNABLE, ids=lambda setup: setup.name)
def test_outcome(setup, world_size):
    ranks = [rank[setup.name] for rank in observed(world_size, False)]
    outcome = setup.outcomes.split()[world_size - 1]
    check(setup, ranks, outcome, setup.counts)
    if outcome == "warning" and world_size > 1:
        assert setup.says in ranks[0]["warnings"][0]


@pytest.mark.parametrize("setup", [setup for setup in RUNNABLE if setup.with_ids], ids=lambda setup: setup.name)
def test_with_ids_each_sample_counts_once(setup):
    counts = (lambda seen: sorted(set(setup.counts(seen)))) if setup.loses_padding else None
    check(setup, [rank[setup.name] for rank in observed(3, True)], setup.with_ids, counts)
