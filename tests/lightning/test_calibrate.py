"""A temperature is fitted on validation, travels in the checkpoint and is applied by the test."""

import json
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn import metrics
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback
from tests.lightning.kit import Echo, dataset, loader, on_ranks, our_warnings, trainer
from tests.ranks import run_ranks
from tests.reference import best_temperature

VAL, TEST = dataset(201, 1), dataset(301, 1, seed=1)


def temperature_of(data):
    return best_temperature(data.tensors[1].numpy(), data.tensors[0].double().numpy())


BEST = temperature_of(VAL)


def close(value):
    return pytest.approx(value, rel=1e-9)


def log_loss(data, temperature):
    return metrics.log_loss(data.tensors[1], (data.tensors[0].double() / temperature).sigmoid())


class Sharpening(Echo):
    """Each epoch doubles the logits, and so the best temperature."""

    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.ones(()))

    def on_train_epoch_start(self):
        self.factor.fill_(2**self.current_epoch)

    def validation_step(self, batch, batch_idx):
        self.log("second", float(self.current_epoch == 1), sync_dist=True)
        return batch[0] * self.factor, batch[1]

    def test_step(self, batch, batch_idx):
        return batch[0] * self.factor, batch[1]


def callback(**options):
    return EvalCallback(["f1", "log_loss"], **{"calibrate": "temperature", "intervals": None, **options})


def fit(folder, make_trainer=trainer, **options):
    own = callback(**options)
    best = ModelCheckpoint(folder, monitor="second", mode="max")
    fitted = make_trainer(own, best, max_epochs=3, enable_checkpointing=True)
    fitted.fit(Sharpening(), loader(batch_size=64), loader(VAL, 50))
    return fitted, own, best.best_model_path


def score(path, make_trainer=trainer, **options):
    own = callback(**options)
    make_trainer(own).test(Sharpening(), loader(TEST, 50), ckpt_path=path, verbose=False)
    return own.reports["test"]


def test_the_best_epochs_temperature_is_logged_stored_and_applied(tmp_path):
    fitted, own, path = fit(tmp_path, train=False)
    logged = {key: value.item() for key, value in fitted.callback_metrics.items()}
    assert logged["val/temperature"] == close(4 * BEST)
    assert logged["val/log_loss"] == close(logged["val/log_loss_uncalibrated"]) == close(log_loss(VAL, 1 / 4))
    assert logged["val/log_loss_calibrated"] == close(log_loss(VAL, BEST))
    with our_warnings() as warnings:
        (last,) = fitted.test(fitted.lightning_module, loader(TEST), verbose=False)
        report = score(path)
    assert warnings == []
    assert (last["test/temperature"], report.temperature) == (close(4 * BEST), close(2 * BEST))
    assert last["test/log_loss"] == close(last["test/log_loss_calibrated"]) == close(log_loss(TEST, BEST))
    assert report["log_loss"] == close(log_loss(TEST, BEST))
    assert report.calibration.before.log_loss == close(log_loss(TEST, 1 / 2))
    assert own.state_key in torch.load(path, weights_only=True)["callbacks"]


def test_a_checkpoint_with_both_serves_either_option(tmp_path):
    *_, path = fit(tmp_path, tune_threshold="f1")
    both = score(path, tune_threshold="f1")
    tuned = score(path, tune_threshold="f1", calibrate=None)
    calibrated = score(path)
    assert both.confusion_matrix.tolist() == tuned.confusion_matrix.tolist() != calibrated.confusion_matrix.tolist()
    assert both["log_loss"] == calibrated["log_loss"] == close(log_loss(TEST, BEST))
    assert (tuned["log_loss"], tuned.temperature, calibrated.threshold) == (close(log_loss(TEST, 1 / 2)), None, 0.5)


def test_a_test_never_fits(tmp_path):
    with pytest.raises(ValueError, match=r"no fitted temperature to apply: no validation.*never fitted on test data"):
        score(None)
    fitted, _, path = fit(tmp_path)
    stored = json.loads(Path(__file__).with_name("callback-state-v1.json").read_text())
    torch.save({**torch.load(path), "callbacks": stored}, path)
    with pytest.raises(ValueError, match=r"holds none.*saved without calibrate"):
        score(path, tune_threshold="f1")
    with torch.no_grad():
        fitted.lightning_module.weight += 1
    with our_warnings() as warnings:
        fitted.test(fitted.lightning_module, loader(TEST), verbose=False)
    assert ["changed since the temperature was fitted" in text for text in warnings] == [True]


def test_each_loader_has_its_own_and_the_tables_are_written(tmp_path):
    first, second, own = dataset(90), dataset(120, seed=3), callback()
    run = trainer(own, logger=CSVLogger(tmp_path))
    run.validate(Echo(), {"a": loader(first, 64), "b": loader(second, 64)}, verbose=False)
    run.test(Echo(), {"b": loader(first, 64), "other": loader(second, 64)}, verbose=False)
    applied = {name: report.temperature for name, report in own.reports["test"].items()}
    assert applied == {"b": close(temperature_of(second)), "other": close(temperature_of(first))}
    assert len(list(tmp_path.rglob("calibration_table.csv"))) == len(list(tmp_path.rglob("calibration_curve*"))) == 4


def test_a_fit_goes_on_without_a_best_temperature_and_without_scores():
    target = torch.arange(20) % 2
    for logits, wanted in ((4.0 * target - 2, 1), (torch.full((20,), math.nan), math.nan)):
        run = trainer(callback(train=True), max_epochs=2)
        module = Echo()
        module.training_step = lambda batch, _, weight=module.weight: {
            "loss": weight.sum(),
            "preds": batch[0],
            "target": batch[1],
        }
        with our_warnings() as warnings:
            run.fit(module, loader(VAL, 201), loader(TensorDataset(logits, target)))
        assert run.current_epoch == 2 and len(warnings) == 1 and "train/temperature" not in run.callback_metrics
        assert run.callback_metrics["val/temperature"].item() == pytest.approx(wanted, nan_ok=True)


def fit_and_test_on_ranks(folder):
    *_, path = fit(folder, on_ranks, tune_threshold="youden")
    return score(path, on_ranks, tune_threshold="youden")


def test_two_ranks_with_padding(tmp_path):
    alone = score(fit(tmp_path / "alone", tune_threshold="youden")[2], tune_threshold="youden")
    for report in run_ranks(fit_and_test_on_ranks, 2, tmp_path / "ranks"):
        assert report.temperature == close(2 * BEST)
        assert (report["f1"], report["log_loss"]) == (alone["f1"], close(log_loss(TEST, BEST)))
        assert report.calibration.before.log_loss == close(log_loss(TEST, 1 / 2))
