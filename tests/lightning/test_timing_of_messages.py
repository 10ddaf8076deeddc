"""When errors and warnings come: early enough to save an epoch, and never between two collectives."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from lightning_evalkit import EvalCallback, EvalWarning
from tests.lightning.kit import Echo, dataset, loader, logged, on_ranks, our_warnings, reference, trainer
from tests.ranks import run_ranks


class LogsInStep(Echo):
    key = "val/f1"

    def validation_step(self, batch, batch_idx):
        self.log(self.key, 0.3)
        return self.returns(batch)


class LogsAtTheEnd(Echo):
    def on_validation_epoch_end(self):
        self.log("val/f1", 0.3)


@pytest.mark.parametrize("module", [LogsInStep, LogsAtTheEnd])
def test_the_sanity_check_finds_a_key_of_ours(module):
    fitted = trainer(EvalCallback())
    with pytest.raises(ValueError, match=r"'val/f1', and so does the module.*prefix"):
        fitted.fit(module(), loader(), loader())
    assert fitted.global_step == 0


def test_without_a_sanity_check_the_first_step_finds_a_key_of_ours():
    seen = []
    model = LogsInStep(lambda batch: seen.append(batch) or batch[:2])
    with pytest.raises(ValueError, match=r"'val/f1', and so does the module.*prefix"):
        trainer(EvalCallback(), num_sanity_val_steps=0).fit(model, loader(), loader())
    assert len(seen) == 1


def test_the_sanity_check_allows_a_key_that_we_will_not_log():
    model, fitted = LogsInStep(lambda b: (b[0].argmax(1), b[1])), trainer(EvalCallback(num_classes=3))
    model.key = "val/auroc"
    with our_warnings():
        fitted.fit(model, loader(), loader())
    assert fitted.callback_metrics["val/auroc"].item() == pytest.approx(0.3)


def wrong_on_rank_one(batch):
    logits = -batch[0]
    F.cross_entropy(logits, batch[1])
    return logits, logits.argmax(1) if torch.distributed.get_rank() else batch[1]


def argmax_beside_its_loss(batch):
    F.cross_entropy(*batch[:2])
    return batch[0].argmax(1), batch[1]


def in_a_group():
    seen = {}
    if torch.distributed.get_rank() == 0:
        with our_warnings() as seen["advice"]:
            seen["alone"] = trainer(EvalCallback()).test(Echo(), loader(), verbose=False)
            trainer(EvalCallback(x_axis="epoch")).test(Echo(), loader(), verbose=False)
            trainer(EvalCallback(), max_epochs=2).fit(Echo(), loader(), loader())
    fitted = on_ranks(EvalCallback())
    with pytest.raises(ValueError, match="and so does the module"):
        fitted.fit(LogsInStep(), loader(), loader())
    seen["steps"] = fitted.global_step
    steps = []

    def wrong_shape_on_rank_one(batch):
        steps.append(batch)
        return batch[0], batch[1][torch.distributed.get_rank() :]

    with pytest.raises(ValueError, match="Take both from the same batch"):
        on_ranks(EvalCallback(), num_sanity_val_steps=0).fit(Echo(wrong_shape_on_rank_one), loader(), loader())
    seen["validation steps"] = len(steps)

    def own_threshold_on_rank_one(batch):
        F.binary_cross_entropy_with_logits(batch[0], batch[1].float())
        return batch[0] > -torch.distributed.get_rank(), batch[1]

    with our_warnings():
        for name, step in [("scores", argmax_beside_its_loss), ("labels", own_threshold_on_rank_one)]:
            data = dataset(classes=3 if name == "scores" else 1)
            (seen[name],) = on_ranks(EvalCallback()).validate(Echo(step), loader(data), verbose=False)
    callback = EvalCallback()
    with warnings.catch_warnings():
        warnings.simplefilter("error", EvalWarning)
        try:
            on_ranks(callback).validate(Echo(wrong_on_rank_one), [loader(), loader()], verbose=False)
        except EvalWarning as warning:
            seen["raised"] = str(warning)
    seen["samples"] = [report.num_samples for report in callback.reports["val"].values()]
    return seen


def test_in_a_process_group():
    first, second = run_ranks(in_a_group, 2)
    assert first["alone"] == [logged(reference(dataset()), "test")]
    assert first["advice"] == []
    assert first["steps"] == second["steps"] == 0
    assert first["validation steps"] == second["validation steps"] == 1
    assert first["scores"] == second["scores"] == logged(reference(dataset()))
    z, y, ids = dataset(classes=1).tensors
    assert first["labels"] == second["labels"]
    assert first["labels"]["val/accuracy"] == pytest.approx(((z > -(ids % 2)) == y).double().mean().item(), abs=1e-12)
    assert "val/auroc" not in first["labels"]
    assert "accuracy is 1.00 for the returned predictions" in first["raised"]
    assert first["samples"] == second["samples"] == [101, 101]
