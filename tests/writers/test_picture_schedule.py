"""Which validations get figures and PR curves when they come quickly. The tests set the clock."""

from contextlib import suppress

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from written import STRICT, events

from lightning_evalkit import EvalCallback, Report
from lightning_evalkit.writers import picture_schedule

pytestmark = STRICT
EPOCHS = 20
FIRST = list(range(10))


class Model(pl.LightningModule):
    """Its accuracy rises until epoch 14, and its log loss and its own value are best at 11 and 16."""

    def __init__(self, error=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.error = error

    def training_step(self, batch):
        if self.error and self.current_epoch == 18:
            raise self.error
        return self.weight**2

    def validation_step(self, batch):
        epoch = self.current_epoch
        self.log("own", abs(epoch - 16.0), batch_size=1)
        target = torch.arange(40) % 2
        is_right = torch.arange(40) >= 2 + abs(epoch - 14)
        return torch.where(is_right == target, 1.0, -1.0) * (2 if epoch == 11 else 9), target

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, monkeypatch, seconds_apart, checkpoint=None, error=None):
    """The epochs that have pictures, after checking that all have the rest."""
    model = Model(error)
    monkeypatch.setattr(picture_schedule, "monotonic", lambda: model.current_epoch * seconds_apart)
    trainer = pl.Trainer(
        accelerator="cpu",
        logger=pl.loggers.TensorBoardLogger(folder, name="", version=""),
        callbacks=[EvalCallback(["accuracy", "auroc", "log_loss"]), checkpoint or ModelCheckpoint()],
        max_epochs=EPOCHS,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with suppress(SystemExit, ZeroDivisionError):
        trainer.fit(model, DataLoader([0]), DataLoader([0]))

    epochs = list(range(18 if error else EPOCHS))
    found = events(folder)
    assert list(found["val/accuracy"]) == sorted(found["val/metric_table"]) == epochs
    assert sorted(step for tag in found if tag.startswith("evalkit/") for step in found[tag]) == epochs
    assert [len(Report.load(file).curves) for file in (folder / "reports/val").iterdir()] == [1] * len(epochs)
    # Pictures that are written late must not make TensorBoard drop the later steps.
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("val/accuracy")] == epochs
    # In the order of writing: TensorBoard drops what lies after a step that comes late.
    assert list(found["val/roc_curve"]) == list(found["val/confusion_matrix"]) == list(found["val/pr_curve/1"])
    return list(found["val/roc_curve"])


def test_slow_validations_all_have_pictures(tmp_path, monkeypatch):
    assert fit(tmp_path, monkeypatch, seconds_apart=10) == list(range(EPOCHS))


def test_quick_ones_keep_the_best_of_each_metric_and_the_last(tmp_path, monkeypatch):
    assert fit(tmp_path, monkeypatch, seconds_apart=0) == [*FIRST, 11, 14, 19]
    assert len(list(tmp_path.glob("events.out*"))) == 1


def test_the_best_so_far_is_written_with_the_next_due_ones(tmp_path, monkeypatch):
    assert fit(tmp_path, monkeypatch, seconds_apart=2.5) == [*FIRST, 11, 13, 14, 17, 19]


@pytest.mark.parametrize(
    ("options", "best"),
    [
        ({"monitor": "own", "filename": "best"}, 16),
        ({"monitor": "own", "save_on_train_epoch_end": False}, 16),
        ({"monitor": "val/accuracy", "mode": "max", "every_n_epochs": 4}, 15),
    ],
)
def test_a_checkpoint_says_which_is_best(tmp_path, monkeypatch, options, best):
    assert fit(tmp_path, monkeypatch, 0, ModelCheckpoint(**options)) == [*FIRST, best, 19]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_and_errors_lose_neither_the_best_nor_the_last(tmp_path, monkeypatch, error):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore Ctrl-C from now on.
    assert fit(tmp_path, monkeypatch, 0, ModelCheckpoint(monitor="own"), error) == [*FIRST, 16, 17]
