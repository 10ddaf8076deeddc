"""Units whose samples lie on different ranks, in plain PyTorch and through a real Trainer whose sampler pads."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_evalkit import EvalCallback, Evaluator
from tests.lightning.kit import Echo, loader, on_ranks, our_warnings, trainer
from tests.patients import NAMES, Patients, assert_pooled, feed
from tests.ranks import once, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
AGGREGATES = [None, "mean", "max"]


def patients():
    data = Patients("multiclass", named=True)
    return data[: len(data) // 3 * 3 - 2]  # So that two of three ranks pad.


def as_dataset(data):
    rows = zip(data.preds, data.target, data.unit.tolist(), strict=True)
    return [{"x": x, "y": y, "meta": {"patient": name, "site": name[-1] < "5"}} for x, y, name in rows]


def only_a_loss(batch):
    return F.cross_entropy(batch["x"], batch["y"])


def through_callback(make_trainer, aggregate):
    callback = EvalCallback(NAMES, unit="meta.patient", groups={"site": "meta.site"}, aggregate=aggregate)
    with our_warnings() as texts:
        make_trainer(callback).test(Echo(only_a_loss), loader(as_dataset(patients()), 16), verbose=False)
    return callback.reports["test"], texts


def on_each_rank():
    data = patients()
    # The last rank has nothing.
    own = np.arange(len(data))[dist.get_rank() :: 2] if dist.get_rank() < 2 else []
    found = {}
    for aggregate in AGGREGATES:
        found["plain", aggregate] = feed(Evaluator(NAMES, aggregate=aggregate, intervals=0.95), data[own]).compute()
        found["callback", aggregate] = through_callback(on_ranks, aggregate)
    evaluator = Evaluator(["accuracy"], aggregate="mean")
    evaluator.update([0.5], [dist.get_rank() % 2], unit=["ann"])
    with pytest.raises(ValueError, match="differ within 1 unit"):
        evaluator.compute()
    return found


@once
def on_three_ranks():
    return run_ranks(on_each_rank, 3)


def assert_same(report, expected):
    assert (report.num_samples, report.num_units) == (expected.num_samples, expected.num_units)
    for name in NAMES:
        assert [report[name], *report.interval(name)] == pytest.approx([expected[name], *expected.interval(name)])


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_ranks_give_what_one_process_gives(aggregate):
    data = patients()
    alone = feed(Evaluator(NAMES, aggregate=aggregate, intervals=0.95), data).compute()
    with_slices, _ = through_callback(trainer, aggregate)
    if aggregate:
        assert_pooled(alone, data, aggregate)
    for found in on_three_ranks():
        report, texts = found["callback", aggregate]
        assert not texts
        assert_same(found["plain", aggregate], alone)
        assert_same(report, alone)
        assert_same(report.slice("site", True), with_slices.slice("site", True))


def test_a_fit_logs_the_values_of_units_in_every_stage():
    class Trained(Echo):
        def training_step(self, batch, batch_idx):
            return only_a_loss(batch) + 0 * self.weight.sum()

    data = patients()
    run = trainer(EvalCallback(NAMES, unit="meta.patient", aggregate="mean", train=True))
    run.fit(Trained(only_a_loss), loader(as_dataset(data), 16, shuffle=True), loader(as_dataset(data), 16))
    for stage in ("train", "val"):
        assert_pooled({name: run.callback_metrics[f"{stage}/{name}"].item() for name in NAMES}, data, "mean")


def test_a_missing_unit_raises_in_the_sanity_check_with_the_line_to_add():
    run = trainer(EvalCallback(aggregate="mean"))
    with pytest.raises(ValueError, match=r'EvalCallback\(unit="patient"\)'):
        run.fit(Echo(only_a_loss), loader(as_dataset(patients())), loader(as_dataset(patients())))
    assert run.global_step == 0


@pytest.mark.parametrize(
    ("unit_of", "num_units"), [(lambda ids: ids // 2, 51), (lambda ids: "mm", None), (torch.sin, None)]
)
def test_a_returned_unit_is_used_if_it_can_name_the_samples(unit_of, num_units):
    callback = EvalCallback()
    model = Echo(lambda batch: {"logits": batch[0], "target": batch[1], "unit": unit_of(batch[2])})
    trainer(callback).validate(model, loader(), verbose=False)
    assert callback.reports["val"].num_units == num_units
