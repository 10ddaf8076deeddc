"""A wrong set-up raises at once. Whatever shows later costs its own results, and the fit finishes."""

import math
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from sklearn.metrics import f1_score

from lightning_evalkit import CountMetric, EvalCallback, Report
from tests.lightning.kit import Echo, dataset, exactly, loader, on_ranks, our_warnings, pair, reference, trainer
from tests.ranks import run_ranks

DATA = dataset()


class Spoiled(Echo):
    """`spoil` changes what one batch of one validation returns. `history` has each epoch's logged values."""

    def __init__(self, spoil, epochs=(1,), batch_idx=3, returns=pair):
        super().__init__(returns)
        self.spoil, self.epochs, self.batch_idx, self.history = spoil, epochs, batch_idx, []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        is_last_rank = self.global_rank == self.trainer.world_size - 1
        if (self.current_epoch in self.epochs, batch_idx, dataloader_idx) == (True, self.batch_idx, 0) and is_last_rank:
            batch = [*self.spoil(batch[0].clone(), batch[1].clone()), batch[2]]
        return self.returns(batch)

    def on_train_epoch_end(self):
        self.history.append({key: value.item() for key, value in self.trainer.callback_metrics.items()})


def set_first(value, of_target=False):
    def spoil(logits, target):
        (target if of_target else logits).view(-1)[0] = value
        return logits, target

    return spoil


def fails(logits, target):
    return logits, target[1:]


LATE_FAULTS = {
    "1 NaN score": set_first(math.nan),
    "1 row with a logit of +inf": set_first(math.inf),
    "1 bad value (7)": set_first(7, of_target=True),
    "with 2 classes": lambda logits, target: (logits[:, :2], target % 2),
    "8 and 7 samples": fails,
}


def fit_through(cause, make_trainer=trainer):
    model = Spoiled(LATE_FAULTS[cause], epochs=(1, 2))
    with our_warnings() as warnings:
        make_trainer(EvalCallback(), max_epochs=4).fit(model, loader(), loader())
    return model.history, warnings


def check_history(history):
    good = exactly({f"val/{name}": value for name, value in reference(DATA).items()})
    assert history[0] == history[3] and history[0] == good
    for failed in history[1:3]:
        assert failed.keys() == history[0].keys() and np.isnan(list(failed.values())).all()


@pytest.mark.parametrize("cause", LATE_FAULTS)
def test_a_late_fault_costs_its_pass_and_one_warning(cause):
    history, warnings = fit_through(cause)
    check_history(history)
    assert len(warnings) == 1 and cause in warnings[0] and "NaN, and the fit goes on" in warnings[0]


@pytest.mark.parametrize("cause", LATE_FAULTS)
def test_validate_and_test_keep_their_error(cause):
    model = Spoiled(LATE_FAULTS[cause], epochs=(0,))
    model.test_step = model.validation_step
    for run in (trainer(EvalCallback()).validate, trainer(EvalCallback()).test):
        with pytest.raises(ValueError) as caught:
            run(model, loader(), verbose=False)
        assert cause in str(caught.value)


@pytest.mark.parametrize("monitor", ["val/f1", "val/f1_tuned", "val/f1_per_class/1", "val/worst_site/auroc"])
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_nan_from_the_very_first_step_has_every_key_that_can_be_monitored(tmp_path, monitor, sanity_steps):
    def returns(batch):
        return {"preds": batch[0], "target": batch[1], "groups": {"site": batch[2] % 2}}

    model = Spoiled(set_first(math.nan), epochs=(0,), batch_idx=0, returns=returns)
    callback, best = (
        EvalCallback(tune_threshold="f1", per_class=True),
        ModelCheckpoint(tmp_path, monitor=monitor, mode="max"),
    )
    options = {"enable_checkpointing": True, "max_epochs": 2, "num_sanity_val_steps": sanity_steps}
    with our_warnings():
        trainer(callback, best, **options).fit(model, loader(), loader(dataset(101, 1)))
    assert math.isnan(model.history[0][monitor]) and best.best_model_score == model.history[1][monitor]
    assert model.history[0].keys() >= model.history[1].keys()


def test_a_failed_pass_leaves_the_other_loaders_and_the_tuned_threshold():
    callback, data = EvalCallback(tune_threshold="f1"), dataset(101, 1)
    fitted, model = trainer(callback, max_epochs=2), Spoiled(set_first(math.nan))
    with our_warnings() as warnings:
        fitted.fit(model, loader(), {"a": loader(data), "b": loader(data)})
        fitted.test(model, loader(data), verbose=False)
    assert math.isnan(model.history[1]["val/a/f1"]) and model.history[1]["val/b/f1"] == exactly(reference(data)["f1"])
    assert list(callback.reports["val"]) == ["b"]
    assert callback.reports["test"].threshold == model.history[0]["val/a/threshold"]
    assert "other weights" in warnings[-1]


class Broken(CountMetric):
    def formula(self, counts):
        return counts.true_positives


WRONG_SETUPS = {
    "bad values": ({}, lambda batch: (batch[0], batch[1] + 1)),
    "8 and 7 samples": ({}, lambda batch: fails(*batch[:2])),
    "scores='logits'": ({"scores": "probabilities"}, pair),
    "true_positives": ({"metrics": [Broken()]}, pair),
    "300 distinct values": (
        {},
        lambda _: {"preds": torch.rand(300), "y": torch.ones(300), "groups": {"g": range(300)}},
    ),
}


@pytest.mark.parametrize("cause", WRONG_SETUPS)
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_wrong_setup_raises_in_the_sanity_check_or_at_the_first_step(cause, sanity_steps):
    (options, returns), steps = WRONG_SETUPS[cause], []
    fitted = trainer(EvalCallback(**options), num_sanity_val_steps=sanity_steps)
    with pytest.raises((ValueError, AttributeError), match=cause):
        fitted.fit(Echo(lambda batch: steps.append(1) or returns(batch)), loader(), loader())
    assert len(steps) <= max(sanity_steps, 1)
    assert fitted.global_step == (0 if sanity_steps else 13)


def many_sites(batch):
    return {"preds": batch[0], "target": batch[1], "groups": {"user": batch[2], "half": batch[2] % 2}}


@pytest.mark.parametrize("max_score_bytes", [2**30, 6000])
def test_too_many_slices_cost_only_those_slices(tmp_path, max_score_bytes, monkeypatch):
    monkeypatch.setattr("lightning_evalkit.inputs.buffer.BUFFER_SIZE", 100)
    data = dataset(300)
    callback = EvalCallback(["accuracy", "f1"], intervals=0.9, max_score_bytes=max_score_bytes)
    fitted = trainer(callback, max_epochs=2, logger=[TensorBoardLogger(tmp_path), CSVLogger(tmp_path)])
    with our_warnings() as warnings:
        fitted.fit(Echo(many_sites), loader(), loader(data))
    assert len(warnings) == 1 and "groups['user']" in warnings[0]
    assert math.isnan(fitted.callback_metrics["val/worst_user/f1"])
    for report in (callback.reports["val"], Report.load(max(tmp_path.rglob("epoch=*.json")))):
        assert report["f1"] == exactly(reference(data)["f1"]) and "user" in str(report)
        assert report.slice("half", 1)["f1"] == exactly(reference(data, slice(1, None, 2))["f1"])
    with pytest.raises(ValueError, match="at most 256 slices"):
        fitted.validate(Echo(many_sites), loader(data), verbose=False)


@pytest.mark.parametrize("lacking", [{}, {"site": [None, "a"] * 4}, {"site": np.array([None, "a"] * 4)}])
@pytest.mark.parametrize("is_returned", [False, True])
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_group_that_a_later_batch_lacks_costs_only_its_slices(lacking, is_returned, sanity_steps):
    data = dataset(48)
    batches = [{"x": x, "y": y, "half": ids % 2, "site": ids % 3} for x, y, ids in loader(data)]
    del batches[4]["site"]
    batches[4] |= lacking

    def returns(batch):
        groups = {name: batch[name] for name in ("half", "site") if name in batch}
        return {"preds": batch["x"], "target": batch["y"], "groups": groups if is_returned else None}

    callback = EvalCallback(["f1"], groups=None if is_returned else ["half", "site"])
    fitted = trainer(callback, max_epochs=2, num_sanity_val_steps=sanity_steps)
    batches = loader(batches, batch_size=None)
    with our_warnings() as warnings:
        fitted.fit(Echo(returns), loader(), batches)
    report = callback.reports["val"]
    assert len(warnings) == 1 and "groups['site'] is missing" in warnings[0]
    assert (report["f1"], report.slices["site"]) == (exactly(reference(data)["f1"]), {})
    assert report.slice("half", 1)["f1"] == exactly(reference(data, slice(1, None, 2))["f1"])
    with pytest.raises(ValueError, match="site"):
        fitted.validate(Echo(returns), batches, verbose=False)


def fit_with_late_group(make_trainer=trainer):
    """Only the last rank's first validation has the group, from its fourth batch on. The second has it everywhere."""

    class Late(Spoiled):
        def validation_step(self, batch, batch_idx):
            has_site = self.current_epoch or (batch_idx >= 3 and self.global_rank == self.trainer.world_size - 1)
            return {"preds": batch[0], "target": batch[1], "groups": {"site": batch[2] % 2} if has_site else None}

    model = Late(None)
    with our_warnings() as warnings:
        make_trainer(EvalCallback(["f1"]), max_epochs=2).fit(model, loader(), loader())
    return model.history, warnings


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_group_that_only_later_batches_have_costs_only_its_slices(num_ranks):
    history, warnings = fit_with_late_group() if num_ranks == 1 else run_ranks(fit_with_late_group, 2, on_ranks)[0]
    f1, worst = reference(DATA)["f1"], min(reference(DATA, slice(site, None, 2))["f1"] for site in (0, 1))
    assert history == [exactly({"val/f1": f1}), exactly({"val/f1": f1, "val/worst_site/f1": worst})]
    assert len(warnings) == 1 and "groups['site'] is missing" in warnings[0]


class Training(Echo):
    """Its training step calls a loss on `logits(batch, batch_idx)`, and skips the batch if that is not finite."""

    def __init__(self, logits, labels=lambda target: target):
        super().__init__()
        self.logits, self.labels = logits, labels

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.logits(batch, batch_idx), self.labels(batch[1])) + self.weight.sum()
        return loss if loss.isfinite() else None


class ManualTraining(Training):
    """It steps its optimizer after every second batch."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if loss is not None:
            self.manual_backward(loss)
            if batch_idx % 2:
                self.optimizers().step()


@pytest.mark.parametrize("module", [Training, ManualTraining])
@pytest.mark.parametrize("skipped", [0, 5])
def test_an_overflowed_batch_that_the_step_skips_does_not_count(skipped, module):
    fitted = trainer(EvalCallback(train=True))
    with our_warnings() as warnings:
        fitted.fit(module(lambda batch, index: batch[0] * (math.inf if index == skipped else 1)), loader(), loader())
    rows = [row for row in range(101) if row // 8 != skipped]
    assert fitted.callback_metrics["train/auroc"].item() == pytest.approx(reference(DATA, rows)["auroc"])
    assert len(warnings) == 1 and "93 of 101" in warnings[0]


@pytest.mark.parametrize("module", [Training, ManualTraining])
def test_an_overflow_to_minus_infinity_is_told_from_a_masked_class(module):
    def logits(batch, index):
        masked = F.pad(batch[0], (0, 1), value=-math.inf)
        return masked - (math.inf if index == 5 else 0)

    callback = EvalCallback(["accuracy"], train=True)
    with our_warnings() as warnings:
        trainer(callback).fit(module(logits), loader(), loader())
    rows = [row for row in range(101) if row // 8 != 5]
    assert callback.reports["train"]["accuracy"] == exactly(reference(DATA, rows)["accuracy"])
    assert len(warnings) == 1 and "93 of 101" in warnings[0]


class Scaled(Training):
    """It leaves the skipping to `GradScaler`."""

    def training_step(self, batch, batch_idx):
        overflow = math.inf if (self.current_epoch, batch_idx) == (0, 5) else 1
        self.last_auroc = self.trainer.callback_metrics.get("train/auroc")
        return F.cross_entropy(self.logits(batch, overflow), batch[1]) + overflow * self.weight.sum()


@pytest.mark.parametrize("in_logits", [False, True])
def test_an_overflow_that_grad_scaler_skips_costs_the_epoch_only_if_it_is_in_the_logits(in_logits):
    model = Scaled(lambda batch, overflow: batch[0] * (overflow if in_logits else 1))
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    fitted = trainer(EvalCallback(train=True), max_epochs=2, plugins=[precision])
    with our_warnings() as warnings:
        fitted.fit(model, loader(), loader())
    auroc = reference(DATA)["auroc"]
    epochs = [model.last_auroc.item(), fitted.callback_metrics["train/auroc"].item()]
    assert epochs == pytest.approx([math.nan if in_logits else auroc, auroc], nan_ok=True)
    assert ["8 rows" in text for text in warnings] == [True] * in_logits
    assert model.weight.isfinite()


def test_two_logits_mean_the_same_in_every_stage():
    data, callback = dataset(101, 2), EvalCallback(train=True, tune_threshold="f1")
    fitted = trainer(callback)
    fitted.fit(Training(lambda batch, _: batch[0]), loader(data), loader(data))
    binary = f1_score(data.tensors[1], data.tensors[0].argmax(1))
    assert fitted.callback_metrics["train/f1"] == fitted.callback_metrics["val/f1"] == exactly(binary)


def test_a_slice_of_ignored_rows_is_left_out_of_a_default_test():
    def returns(batch):
        return {"preds": batch[0], "target": batch[1].where(batch[2] > 9, -1), "groups": {"site": batch[2] > 9}}

    callback = EvalCallback(ignore_index=-1)
    trainer(callback).test(Echo(returns), loader(), verbose=False)
    (only,) = callback.reports["test"].slices["site"].values()
    assert dict(only) == exactly(reference(DATA, slice(10, None))) and only.interval("auroc")


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("terminal", [False, True])
def test_progress_bars_follow_the_trainer(enabled, terminal, monkeypatch, capsys):
    monkeypatch.setattr("lightning_evalkit.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    trainer(EvalCallback(), enable_progress_bar=enabled).test(Echo(), loader(), verbose=False)
    assert ("Bootstrap" in capsys.readouterr().err) == enabled


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_mask_that_empties_the_first_batches_is_no_wrong_setup(as_dict):
    def returns(batch):
        counts = batch[2] >= 40
        masked = batch[0][counts], batch[1][counts]
        return dict(zip(["logits", "target"], masked, strict=True)) if as_dict else masked

    callback = EvalCallback()
    with our_warnings():
        trainer(callback).fit(Echo(returns), loader(), loader())
    assert dict(callback.reports["val"]) == exactly(reference(DATA, slice(40, None)))


def test_a_mask_that_leaves_one_logit_in_the_first_batch():
    data, callback = dataset(101, 1), EvalCallback()
    model = Echo(lambda batch: (batch[0][batch[2] % 8 == 0].flatten(), batch[1][batch[2] % 8 == 0]))
    with our_warnings():
        trainer(callback).validate(model, loader(data, 8), verbose=False)
    assert dict(callback.reports["val"]) == exactly(reference(data, slice(0, None, 8)))


def on_two_ranks():
    seen = {cause: fit_through(cause, on_ranks) for cause in LATE_FAULTS}
    wrong_on_one_rank = {
        "sanity check": (Echo(lambda batch: (batch[0], batch[1] + dist.get_rank())), {}),
        "classes": (Echo(lambda batch: (F.pad(batch[0], (0, dist.get_rank())), batch[1])), {}),
        "first validation": (Echo(lambda batch: (batch[0], batch[1] + dist.get_rank())), {"num_sanity_val_steps": 0}),
        "training": (Training(lambda b, _: b[0], lambda y: F.one_hot(y, 3) * (1 - dist.get_rank() / 2)), {}),
    }
    for name, (model, options) in wrong_on_one_rank.items():
        fitted = on_ranks(EvalCallback(train=name == "training"), max_epochs=2, **options)
        with pytest.raises(ValueError, match="rank 1"):
            fitted.fit(model, loader(), loader())
        seen[name] = fitted.global_step
    return seen


def test_all_ranks_go_on_or_raise_together():
    for rank, seen in enumerate(run_ranks(on_two_ranks, 2)):
        for cause in LATE_FAULTS:
            history, warnings = seen[cause]
            check_history(history)
            assert [cause in text for text in warnings] == ([] if rank else [True])
        assert (seen["sanity check"], seen["first validation"], seen["training"], seen["classes"]) == (0, 7, 1, 0)


class LogsLate(Echo):
    def __init__(self, hook):
        super().__init__()
        self.hook, self.num_pickles = hook, 0

    def on_validation_epoch_end(self):
        if self.hook == "validation":
            self.log("val/f1", 0.125)

    def on_train_epoch_end(self):
        if self.hook == "training":
            self.log("val/f1", 0.125)
        # A DataModule's `collate_fn` takes the Trainer along to spawned workers.
        self.num_pickles += bool(pickle.dumps(self.trainer.fit_loop.epoch_loop.val_loop._results))


@pytest.mark.parametrize("hook", ["validation", "training"])
def test_a_late_key_stays_the_modules_in_every_fit_of_a_trainer(hook):
    model = LogsLate(hook)
    run = trainer(EvalCallback(), num_sanity_val_steps=0)
    for max_epochs in (2, 4):
        run.fit_loop.max_epochs = max_epochs
        with our_warnings() as texts:
            run.fit(model, loader(), loader())
        assert run.callback_metrics["val/f1"] == 0.125
        assert len(texts) == 1 and 'prefix="eval"' in texts[0]
    assert model.num_pickles == 4
