"""What users of torchmetrics do with a metric: `self.log`, `clone` and `MetricCollection`."""

import pickle
import subprocess
import sys

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader

from lightning_evalkit import AUROC, EvalCallback, Evaluator, F1Score, Recall
from tests.lightning import kit
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = {"train": kit.dataset(64, classes=1, seed=1), "val": kit.dataset(48, classes=1, seed=2)}


def of_epoch(stage, epoch):
    """Each epoch has other scores, so that a missing reset shows."""
    logits, *rest = DATA[stage].tensors
    return torch.utils.data.TensorDataset(logits + epoch, *rest)


class LogsMetrics:
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.train_f1 = F1Score()
        self.val_f1 = self.train_f1.clone()
        self.auroc = AUROC()
        self.several = torchmetrics.MetricCollection({"recall": Recall(), "other": Recall(threshold=0.99)}, prefix="m_")
        self.steps = []
        self.epochs = []

    def training_step(self, batch, batch_idx):
        self.train_f1(batch[0] + self.current_epoch, batch[1])
        self.log("train_f1", self.train_f1, on_step=True, on_epoch=True, prog_bar=True)
        return self.weight.square().sum()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.steps.append((self.current_epoch, batch[2], self.trainer.callback_metrics["train_f1_step"].item()))

    def validation_step(self, batch, batch_idx):
        logits = batch[0] + (-9 if self.trainer.sanity_checking else self.current_epoch)
        for metric in (self.val_f1, self.auroc, self.several):
            metric.update(logits, batch[1])
        self.log("f1", self.val_f1)
        self.log_dict({"auroc": self.auroc})
        self.log_dict(self.several)
        return logits, batch[1]

    def on_train_epoch_end(self):
        self.epochs.append({key: value.item() for key, value in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Unified(LogsMetrics, lightning.pytorch.LightningModule):
    pass


class Standalone(LogsMetrics, pytorch_lightning.LightningModule):
    pass


def fit_and_check(package, model, callbacks=(), first_epoch=0, ckpt_path=None, **options):
    trainer = package.Trainer(callbacks=list(callbacks), **{**kit.QUIET, "max_epochs": first_epoch + 2, **options})
    trainer.fit(model, kit.loader(DATA["train"]), kit.loader(DATA["val"]), ckpt_path=ckpt_path)
    assert len(model.steps) == 16 // trainer.world_size and len(model.epochs) == 2
    for epoch, rows, value in model.steps:
        assert value == kit.exactly(kit.reference(of_epoch("train", epoch), rows)["f1"])
    for epoch, logged in enumerate(model.epochs, first_epoch):
        val = kit.reference(of_epoch("val", epoch))
        wanted = {"f1": val["f1"], "auroc": val["auroc"], "m_recall": val["recall"]}
        wanted["m_other"] = kit.reference(of_epoch("val", epoch), threshold=0.99)["recall"]
        wanted["train_f1_epoch"] = kit.reference(of_epoch("train", epoch))["f1"]
        assert {key: logged[key] for key in wanted} == kit.exactly(wanted)
    return trainer


@pytest.mark.parametrize(("package", "module"), [(lightning.pytorch, Unified), (pytorch_lightning, Standalone)])
def test_self_log_per_step_and_per_epoch_and_after_a_resume(package, module, tmp_path):
    checkpoint = package.callbacks.ModelCheckpoint(tmp_path, monitor="f1", mode="max")
    trainer = fit_and_check(package, module(), [checkpoint], enable_checkpointing=True)
    assert checkpoint.best_model_score == max(logged["f1"] for logged in trainer.lightning_module.epochs)

    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert list(torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"]) == ["weight"]
    fit_and_check(package, module(), first_epoch=2, ckpt_path=tmp_path / "last.ckpt")


def test_self_log_beside_the_callback():
    model = Unified()
    fit_and_check(lightning.pytorch, model, [EvalCallback()])
    assert [logged["val/f1"] for logged in model.epochs] == [logged["f1"] for logged in model.epochs]


def fit_on_ranks():
    for package, module in [(lightning.pytorch, Unified), (pytorch_lightning, Standalone)]:
        trainer = fit_and_check(package, module(), strategy="ddp", devices=2)
    return trainer.world_size


def test_self_log_on_two_ranks():
    assert run_ranks(fit_on_ranks, 2) == [2, 2]


def test_a_metric_that_was_used_before_lightning_was_imported():
    code = """
import sys, torch
from lightning_evalkit import Recall
recall = Recall()
recall([0.9], [1])
recall.reset()
assert "torchmetrics" not in sys.modules
import lightning as L

class Model(L.LightningModule):
    def validation_step(self, batch):
        self.recall.update(*batch)
        self.log("recall", self.recall)

model = Model()
model.recall = recall
trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
batches = torch.utils.data.DataLoader([(0.9, 1), (0.1, 1)])
assert trainer.validate(model, batches, verbose=False) == [{"recall": 0.5}]
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_step_never_gets_the_value_of_an_earlier_batch():
    class Model(kit.Echo):
        def training_step(self, batch, batch_idx):
            (self.f1.update if batch_idx else self.f1)(batch[0], batch[1])
            self.log("f1", self.f1)
            return super().training_step(batch, batch_idx)

    class Steps(lightning.pytorch.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            steps.extend([step] * ("f1" in metrics))

    steps = []
    model = Model()
    model.f1 = F1Score()
    kit.trainer(logger=Steps(), log_every_n_steps=1, limit_val_batches=0).fit(model, kit.loader(DATA["train"]))
    assert steps == [0]


def test_torchmetrics_own_code_works_beside_ours():
    theirs = torchmetrics.classification.BinaryRecall()
    collection = torchmetrics.MetricCollection({"ours": Recall(), "theirs": theirs})
    for _ in range(2):
        values = collection(torch.tensor([0.9, 0.1, 0.1]), torch.tensor([1, 1, 1]), mask=torch.tensor([1, 1, 0]))
    assert values == collection.compute() == pytest.approx({"ours": 1 / 2, "theirs": 1 / 3})
    assert list(pickle.loads(pickle.dumps(collection.clone(prefix="a_"))).compute()) == ["a_ours", "a_theirs"]
    by_class = torchmetrics.ClasswiseWrapper(Recall(average="none"))
    by_class.update(torch.tensor([0.9, 0.1, 0.1]), torch.tensor([1, 1, 0]))
    assert by_class.compute() == {"recall_0": 1, "recall_1": 0.5}
    assert not isinstance(torch.nn.Identity(), torchmetrics.Metric)
    assert not isinstance(Recall(), type(theirs))


def test_the_clone_of_a_metric_is_independent():
    metric = Recall(threshold=0.3)
    metric.update([0.4], [1])
    clone = metric.clone()
    clone.update([0.1], [1])
    assert (metric.compute(), clone.compute()) == (1, 0.5)


def test_the_clone_of_an_evaluator_has_its_prefix():
    evaluator = Evaluator(["acc", "f1"], tune_threshold="f1", intervals=0.9)
    evaluator.update([0.9, 0.1], [1, 0], groups={"site": [0, 0]})
    val = evaluator.clone(prefix="val/")
    val.update([0.1, 0.9], [1, 0], groups={"site": [1, 1]})
    report = val.compute()
    assert list(report) == list(val.compute()) == ["val/acc", "val/f1", "val/f1_tuned"]
    assert (report["val/acc"], report.worst_slice("site", "val/acc")) == (0.5, ("1", 0))
    assert report.interval("val/acc")[0] < 0.5
    assert evaluator.compute()["acc"] == 1
    assert "val/acc" in val.clone().compute()
    assert "test_acc_2" in val.clone("test_", "_2").compute()


def test_the_clone_of_an_evaluator_shares_its_loader():
    sampler = torch.utils.data.DistributedSampler(DATA["val"], num_replicas=1, rank=0)
    loader = DataLoader(DATA["val"], 16, sampler=sampler)
    clone = Evaluator(loader=loader, save_predictions=True).clone("val/")
    for logits, target, _ in loader:
        clone.update(logits, target)
    report = clone.compute()
    assert dict(report) == kit.logged(kit.reference(DATA["val"]))
    assert report.predictions.ids.tolist() == list(sampler)
    with pytest.raises(ValueError, match=r"after reset\(\)"):
        clone.clone()


def test_log_dict_takes_a_report():
    class Model(kit.Echo):
        metrics = Evaluator().clone(prefix="val/")

        def validation_step(self, batch, batch_idx):
            self.metrics.update(batch[0], batch[1])

        def on_validation_epoch_end(self):
            self.log_dict(self.metrics.compute())
            self.metrics.reset()

    (logged,) = kit.trainer().validate(Model(), kit.loader(), verbose=False)
    assert logged == pytest.approx({f"val/{name}": value for name, value in kit.reference(kit.dataset()).items()})
