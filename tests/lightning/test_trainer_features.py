"""The callback among the Trainer's other features, in one process."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback, Report
from tests.lightning.kit import Echo, Steps, dataset, exactly, loader, logged, our_warnings, reference, trainer

DATA = dataset()


def numbers(fitted):
    return {key: value.item() for key, value in fitted.callback_metrics.items()}


def events(logger):
    return EventAccumulator(logger.log_dir).Reload()


class BestInSecondEpoch(Echo):
    def validation_step(self, batch, batch_idx):
        return batch[0] * (1 if self.current_epoch == 1 else -1), batch[1]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/f1"}}


@pytest.mark.parametrize("x_axis", ["step", "epoch"])
def test_values_reach_checkpoint_early_stopping_and_scheduler(tmp_path, x_axis):
    best = ModelCheckpoint(tmp_path, monitor="val/f1", mode="max")
    stop = EarlyStopping("val/f1", mode="max", patience=2)
    fitted = trainer(stop, best, EvalCallback(x_axis=x_axis), max_epochs=9, enable_checkpointing=True)
    fitted.fit(BestInSecondEpoch(), loader(), loader())
    assert "epoch=1-" in best.best_model_path
    assert best.best_model_score.item() == reference(DATA)["f1"] == pytest.approx(stop.best_score.item())
    assert stop.stopped_epoch == 3
    assert fitted.optimizers[0].param_groups[0]["lr"] == 0.0025


def test_the_sanity_check_leaves_no_trace(tmp_path):
    callback, logger = EvalCallback(), TensorBoardLogger(tmp_path)
    with our_warnings() as warnings:
        fitted = trainer(callback, logger=logger, check_val_every_n_epoch=5)
        fitted.fit(Echo(), loader(), loader())
    assert (callback.reports, fitted.callback_metrics, warnings) == ({}, {}, [])
    assert not [
        tag for tags in events(logger).Tags().values() if isinstance(tags, list) for tag in tags if "val" in tag
    ]


def test_the_sanity_check_finds_a_step_without_predictions():
    fitted = trainer(EvalCallback())
    with pytest.raises(ValueError, match="no predictions"):
        fitted.fit(Echo(lambda batch: None), loader(), loader())
    assert fitted.global_step == 0


class Training(Echo):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(batch[0] * self.weight**0, batch[1])

    def on_validation_epoch_end(self):
        self.log("own", 1.0)


@pytest.mark.parametrize(
    ("x_axis", "val_steps", "train_steps"), [("step", [5, 11, 18, 24], [12, 25]), ("epoch", [0, 0, 1, 1], [0, 1])]
)
def test_validation_within_an_epoch_and_training_metrics(tmp_path, x_axis, val_steps, train_steps):
    other, logger = dataset(40, seed=1), TensorBoardLogger(tmp_path)
    callback = EvalCallback(train=True, x_axis=x_axis)
    with our_warnings() as warnings:
        fitted = trainer(callback, logger=logger, max_epochs=2, val_check_interval=6)
        fitted.fit(Training(), loader(shuffle=True), loader(other))
    assert warnings == []
    assert dict(callback.reports["train"]) == exactly(reference(DATA))
    assert dict(callback.reports["val"]) == exactly(reference(other))
    log = events(logger)
    assert [event.step for event in log.Scalars("own")] == [5, 11, 18, 24]
    for stage, steps in (("val", val_steps), ("train", train_steps)):
        assert [event.step for event in log.Scalars(f"{stage}/f1")] == steps
        curve = next(tag for tag in log.Tags()["tensors"] if tag.startswith(f"{stage}/"))
        assert {event.step for event in log.Tensors(curve)} == set(steps)
    assert len([Report.load(path) for path in tmp_path.rglob("val/*.json")]) == 4


def test_the_epoch_is_the_x_axis_of_a_test_too(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    fitted = trainer(EvalCallback(["f1"], x_axis="epoch"), logger=logger, max_epochs=2)
    fitted.fit(Echo(), loader(), loader())
    assert fitted.test(Echo(), loader(), verbose=False) == [exactly({"test/f1": reference(DATA)["f1"], "step": 2})]
    assert [event.step for event in events(logger).Scalars("test/f1")] == [2]


def test_a_training_batch_of_none_is_left_out():
    batches = loader([DATA[:50], None, DATA[50:]], None)
    callback = EvalCallback(train=True)
    with our_warnings() as warnings:
        trainer(callback).fit(Training(), batches)
    assert dict(callback.reports["train"]) == exactly(reference(DATA))
    assert "no predictions for some batches" in warnings[0]


def test_curves_follow_the_modules_own_step_key(tmp_path):
    class Stepping(Echo):
        def on_validation_epoch_end(self):
            self.log("step", 700.0)

    logger = TensorBoardLogger(tmp_path)
    trainer(EvalCallback(), logger=logger).validate(Stepping(), loader(), verbose=False)
    log = events(logger)
    curve = next(tag for tag in log.Tags()["tensors"] if tag.startswith("val/"))
    assert log.Scalars("val/f1")[0].step == log.Tensors(curve)[0].step == 700


def test_many_per_class_scalars_reach_the_logger_and_the_monitors(tmp_path):
    callback, logger = EvalCallback(["recall"], per_class=True), TensorBoardLogger(tmp_path)
    fitted = trainer(callback, logger=logger)
    fitted.fit(Echo(), loader(), loader(dataset(3000, 120), 500))
    wanted = callback.reports["val"].per_class("recall")["119"]
    (event,) = events(logger).Scalars("val/recall_per_class/119")
    assert (event.step, event.value) == (12, pytest.approx(wanted))
    assert fitted.callback_metrics["val/recall_per_class/119"].item() == wanted


def test_a_partial_pass_warns_once_a_run():
    fitted = trainer(EvalCallback(), limit_val_batches=4, max_epochs=3)
    with our_warnings() as warnings:
        fitted.fit(Echo(), loader(), loader())
    assert numbers(fitted) == logged(reference(DATA, slice(32)))
    assert len(warnings) == 1
    assert "32 of 101 samples: the pass ended after 4 of 13 batches" in warnings[0]


def test_fast_dev_run_writes_nothing(tmp_path):
    fitted = trainer(EvalCallback(), fast_dev_run=True, logger=True, default_root_dir=tmp_path)
    with our_warnings() as warnings:
        fitted.fit(Echo(), loader(), loader(batch_size=40))
    assert numbers(fitted) == logged(reference(DATA, slice(40)))
    assert "40 of 101 samples" in warnings[0]
    assert not list(tmp_path.iterdir())


def test_validate_then_fit_then_validate_other_data():
    callback, other = EvalCallback(), dataset(40, seed=1)
    fitted = trainer(callback)
    fitted.validate(Echo(), loader(other), verbose=False)
    fitted.fit(Echo(), loader(), loader())
    assert numbers(fitted) == logged(reference(DATA))
    with our_warnings() as warnings:
        assert fitted.validate(Echo(), loader(other), verbose=False) == [logged(reference(other))]
    assert warnings == []


def test_predict_and_a_fit_without_validation_are_left_alone():
    class Predicting(Echo):
        def predict_step(self, batch):
            return batch[2]

    callback = EvalCallback()
    assert len(trainer(callback).predict(Predicting(), loader())) == 13
    trainer(callback, limit_val_batches=0).fit(Echo(), loader(), loader())
    assert callback.reports == {}


class Crashing(Echo):
    def validation_step(self, batch, batch_idx):
        loss = F.cross_entropy(batch[0], batch[1])
        if batch_idx == 5:
            self.returns(self.trainer)
            raise OSError("disk full")
        return loss


def test_an_exception_leaves_nothing_behind():
    callback, original = EvalCallback(), torch._C._nn.cross_entropy_loss
    with pytest.raises(OSError, match="disk full"):
        trainer(callback).validate(Crashing(lambda _: None), loader())
    assert torch._C._nn.cross_entropy_loss is original
    assert callback.reports == {}
    assert trainer(callback).validate(Echo(), loader(), verbose=False) == [logged(reference(DATA))]


def test_resuming_in_the_middle_of_validation(tmp_path):
    path = tmp_path / "middle.ckpt"
    with pytest.raises(OSError, match="disk full"):
        trainer(EvalCallback()).fit(Crashing(lambda own: own.save_checkpoint(path)), loader(), loader())
    seen, callback = [], EvalCallback()

    def returns(batch):
        seen.extend(batch[2].tolist())
        return batch[:2]

    with our_warnings() as warnings:
        trainer(callback).fit(Echo(returns), loader(), loader(), ckpt_path=path)
    assert dict(callback.reports["val"]) == exactly(reference(DATA, seen))
    assert [f"{len(seen)} of 101 samples" in text for text in warnings] == [True] * (len(seen) < 101)


def test_two_callbacks(tmp_path):
    callbacks = EvalCallback(["f1"]), EvalCallback(["recall"]), EvalCallback(["f1"], prefix="b")
    (result,) = trainer(*callbacks, logger=TensorBoardLogger(tmp_path)).validate(Echo(), loader(), verbose=False)
    wanted = reference(DATA)
    assert result == exactly({"val/f1": wanted["f1"], "val/recall": wanted["recall"], "b/val/f1": wanted["f1"]})
    assert sorted(list(Report.load(path)) for path in tmp_path.rglob("*.json")) == [["f1"], ["f1"], ["recall"]]
    with pytest.raises(ValueError, match=r"'val/f1'.*another callback.*prefix="):
        trainer(EvalCallback(["f1"]), EvalCallback()).validate(Echo(), loader())


@pytest.mark.parametrize("hook", ["on_validation_epoch_start", "on_validation_batch_start", "on_validation_epoch_end"])
def test_a_key_that_the_module_logs_too(hook):
    model = type("Logging", (Echo,), {hook: lambda self, *_: self.log("val/f1", 0.0)})()
    with pytest.raises((ValueError, MisconfigurationException), match=r"val/f1.*prefix="):
        trainer(EvalCallback()).validate(model, loader())
    (result,) = trainer(EvalCallback(["f1"], prefix="eval")).validate(model, loader(), verbose=False)
    assert result == exactly({"val/f1": 0, "eval/val/f1": reference(DATA)["f1"]})


def test_a_key_that_is_no_longer_logged_does_not_go_stale():
    class LabelsLater(Echo):
        def validation_step(self, batch, batch_idx):
            return batch[0].argmax(1) if self.current_epoch else batch[0], batch[1]

    fitted = trainer(EvalCallback(num_classes=3), max_epochs=2)
    with our_warnings():
        fitted.fit(LabelsLater(), loader(), loader())
    assert "val/f1" in fitted.callback_metrics
    assert "val/auroc" not in fitted.callback_metrics


def test_a_module_without_validation_step():
    class Bare(L.LightningModule):
        training_step, configure_optimizers = Steps.training_step, Steps.configure_optimizers

    model = Bare()
    model.weight = torch.nn.Parameter(torch.ones(1))
    with our_warnings() as warnings:
        trainer(EvalCallback()).fit(model, loader())
    assert len(warnings) == 1
    assert "Bare has no validation_step" in warnings[0]


def test_a_step_that_takes_the_iterator():
    class Pulling(Echo):
        def validation_step(self, dataloader_iter):
            batch, _, _ = next(dataloader_iter)
            return F.cross_entropy(batch[0], batch[1])

    (result, _) = trainer(EvalCallback(["f1"])).validate(Pulling(), [loader(), loader()], verbose=False)
    assert result == exactly(dict.fromkeys(["val/0/f1", "val/1/f1"], reference(DATA)["f1"]))


class Linear(Echo):
    def __init__(self):
        super().__init__()
        self.layer, self.outputs = torch.nn.Linear(3, 3), []
        self.layer.weight.data += torch.eye(3)

    def validation_step(self, batch, batch_idx):
        return self.layer(batch[0]), batch[1]

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.outputs.append(outputs[0])


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"precision": "bf16-mixed"}, torch.bfloat16),
        ({"precision": "bf16-true"}, torch.bfloat16),
        ({"precision": "16-true"}, torch.float16),
        ({"precision": "64-true"}, torch.float64),
        ({"deterministic": True}, torch.float32),
        ({"inference_mode": False}, torch.float32),
        ({"compiled": True}, torch.float32),
    ],
    ids=str,
)
def test_precisions_and_modes(options, dtype):
    torch.manual_seed(0)
    model = Linear()
    runnable = torch.compile(model, backend="eager") if options.pop("compiled", False) else model
    try:
        result = trainer(EvalCallback(), **options).validate(runnable, loader(), verbose=False)
    finally:
        torch.use_deterministic_algorithms(False)
    logits = torch.cat(model.outputs)
    assert logits.dtype == dtype
    assert result == [logged(reference(TensorDataset(logits.double(), DATA.tensors[1])))]


@pytest.mark.parametrize(
    "accelerator",
    [
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
        pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
    ],
)
def test_on_an_accelerator(accelerator):
    fitted = trainer(EvalCallback(), EarlyStopping("val/f1"), accelerator=accelerator, max_epochs=2)
    fitted.fit(Echo(), loader(), loader())
    assert numbers(fitted) == logged(reference(DATA))
