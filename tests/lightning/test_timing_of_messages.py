"""When errors and warnings come: early enough to save an epoch, and never between two collectives."""

import csv
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger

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


class LogsLate(Echo):
    """From `first_epoch` on, `hook` logs two of our keys. In a step, it leaves out the first batch."""

    def __init__(self, hook, first_epoch=0, only_on_rank=None):
        super().__init__()
        self.hook, self.first_epoch, self.only_on_rank, self.history = hook, first_epoch, only_on_rank, []

    def log_in(self, hook, stage="val"):
        if (
            hook == self.hook
            and self.current_epoch >= self.first_epoch
            and self.only_on_rank in (None, self.global_rank)
        ):
            self.log_dict({f"{stage}/f1": 0.25, f"{stage}/recall": 0.5})

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(*batch[:2]) + self.weight.sum()

    def validation_step(self, batch, batch_idx):
        self.log_in("step" if batch_idx else None)
        return batch[:2]

    def on_validation_epoch_end(self):
        self.log_in("validation end")

    def on_train_epoch_end(self):
        self.log_in("training end", "train")
        self.history.append({key: value.item() for key, value in self.trainer.callback_metrics.items()})


@pytest.mark.parametrize("hook", ["step", "validation end", "training end"])
@pytest.mark.parametrize(("first_epoch", "epochs", "x_axis"), [(0, 1, "step"), (1, 3, "step"), (1, 3, "epoch")])
def test_a_key_of_ours_that_shows_late_stays_the_modules(tmp_path, hook, first_epoch, epochs, x_axis):
    stage, model = "train" if hook == "training end" else "val", LogsLate(hook, first_epoch)
    callback = EvalCallback(train=True, x_axis=x_axis)
    fitted = trainer(callback, num_sanity_val_steps=0, max_epochs=epochs, logger=CSVLogger(tmp_path))
    with our_warnings() as texts:
        fitted.fit(model, loader(), loader())
    ours = reference(dataset())
    for epoch, values in enumerate(model.history):
        of_stage = {key: value for key, value in values.items() if key.startswith(stage)}
        assert of_stage == logged(ours if epoch < first_epoch else {**ours, "f1": 0.25, "recall": 0.5}, stage)
    assert len(texts) == 1 and f"'{stage}/f1'" in texts[0] and 'EvalCallback(prefix="eval")' in texts[0]
    assert callback.reports[stage]["f1"] == pytest.approx(ours["f1"])
    with open(f"{fitted.logger.log_dir}/metrics.csv") as file:
        written = [float(row[f"{stage}/f1"]) for row in csv.DictReader(file) if row[f"{stage}/f1"]]
    if (stage, x_axis) != ("train", "epoch"):  # There, ours is written before the module's hook first runs.
        assert written == pytest.approx([ours["f1"]] * first_epoch + [0.25] * (epochs - first_epoch))
    assert "log" not in vars(fitted.fit_loop.epoch_loop.val_loop._results) | vars(fitted.fit_loop.epoch_loop._results)


def test_the_second_callback_leaves_a_key_to_the_first():
    fitted = trainer(EvalCallback(["f1"]), EvalCallback(), max_epochs=2)
    with our_warnings() as texts:
        fitted.fit(Echo(), loader(), loader())
    assert fitted.callback_metrics == logged(reference(dataset()))
    assert len(texts) == 1 and "'val/f1'" in texts[0]


def fit_with_a_wrong_second_loader(make_trainer):
    """Its labels are wrong on the last rank only."""
    fitted = make_trainer(EvalCallback(), num_sanity_val_steps=0, max_epochs=2)
    logits, target, ids = dataset().tensors
    wrong = list(zip(logits, target + 3 * (fitted.global_rank == fitted.world_size - 1), ids, strict=True))
    with our_warnings() as texts:
        fitted.fit(Echo(), loader(), {"a": loader(), "b": loader(wrong)})
    assert fitted.callback_metrics["val/a/f1"].item() == pytest.approx(reference(dataset())["f1"])
    assert math.isnan(fitted.callback_metrics["val/b/f1"]) and fitted.current_epoch == 2
    assert ["loader 'b'" in text and "bad value" in text for text in texts] == [True] * fitted.is_global_zero


def test_a_wrong_second_loader_costs_only_its_own_results():
    fit_with_a_wrong_second_loader(trainer)


@pytest.mark.parametrize("batch_size", [2, 8])
def test_steps_that_all_give_nothing_cost_only_the_results(batch_size):
    fitted = trainer(EvalCallback(), num_sanity_val_steps=0, max_epochs=2)
    with our_warnings() as texts:
        fitted.fit(Echo(lambda batch: None), loader(), loader(batch_size=batch_size))
    assert math.isnan(fitted.callback_metrics["val/f1"]) and fitted.current_epoch == 2
    assert len(texts) == 1 and "no predictions" in texts[0]


class ChangesItsLoaders(Echo):
    """From `first_epoch` on, rank 1 names its second loader differently."""

    first_epoch = 0

    def val_dataloader(self):
        differs = self.global_rank and self.current_epoch >= self.first_epoch
        return {"a": loader(), "c" if differs else "b": loader()}


def late_faults_on_two_ranks():
    fit_with_a_wrong_second_loader(on_ranks)
    for rank in (None, 1):
        fitted = on_ranks(EvalCallback(), num_sanity_val_steps=0, max_epochs=2)
        with our_warnings() as texts:
            fitted.fit(LogsLate("validation end", only_on_rank=rank), loader(), loader())
        assert sum("prefix" in text for text in texts) == fitted.is_global_zero
        assert rank not in (None, fitted.global_rank) or fitted.callback_metrics["val/f1"] == 0.25
    for sanity_steps in (0, 2):
        fitted = on_ranks(EvalCallback(), num_sanity_val_steps=sanity_steps)
        with pytest.raises(ValueError, match="different val loaders"):
            fitted.fit(ChangesItsLoaders(), loader())
        assert fitted.global_step == (0 if sanity_steps else 7)
    model, fitted = ChangesItsLoaders(), on_ranks(EvalCallback(), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    model.first_epoch = 1
    with our_warnings() as texts:
        fitted.fit(model, loader())
    assert math.isnan(fitted.callback_metrics["val/a/f1"])
    assert ["different val loaders" in text for text in texts] == [True] * fitted.is_global_zero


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
    late_faults_on_two_ranks()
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
