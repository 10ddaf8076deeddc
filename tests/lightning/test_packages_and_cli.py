"""`lightning.pytorch` and `pytorch_lightning`, each with its LightningCLI."""

import inspect
import subprocess
import sys
from importlib import import_module

import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import yaml
from sklearn import metrics
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback
from tests.lightning.kit import QUIET, Echo, Steps, dataset, exactly, loader, logged, reference

BINARY = dataset(classes=1)


class StandaloneEcho(Steps, pytorch_lightning.LightningModule):
    pass


class Configured(Echo):
    def __init__(self):
        super().__init__()


class StandaloneConfigured(StandaloneEcho):
    def __init__(self):
        super().__init__()


def test_a_fit_with_the_standalone_package(tmp_path):
    best = pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, monitor="val/f1", mode="max")
    options = {**QUIET, "logger": True, "enable_checkpointing": True, "default_root_dir": tmp_path}
    trainer = pytorch_lightning.Trainer(callbacks=[EvalCallback(), best], **options)
    trainer.fit(StandaloneEcho(), loader(), loader())
    assert best.best_model_score.item() == exactly(reference(dataset())["f1"])
    assert trainer.test(dataloaders=loader(), ckpt_path="best") == [logged(reference(dataset()), "test")]
    assert len(list(tmp_path.rglob("*.json"))) == 2


EVERY_OPTION = yaml.safe_load("""
metrics:
  - f1
  - class_path: lightning_evalkit.FBetaScore
    init_args: {beta: 2.0}
task: binary
num_classes: 2
num_labels: null
threshold: 0.3
average: default
ignore_index: -1
zero_division: 1
scores: logits
class_names: [ham, spam]
class_dim: 1
intervals: 0.9
tune_threshold: precision>=0.8
calibrate: null
aggregate: null
labels: null
save_predictions: true
max_score_bytes: 1000000
seed: 3
preds: 0
target: '1'
mask: false
weights: null
ids: 2
groups: [1]
unit: null
inputs: 0
loss: 0
prefix: head
prog_bar: [f1]
per_class: true
train: false
x_axis: epoch
""")


@pytest.fixture(params=[("lightning.pytorch", Configured), ("pytorch_lightning", StandaloneConfigured)])
def from_yaml(request, tmp_path, monkeypatch):
    package, model = request.param
    monkeypatch.setattr("sys.argv", ["train.py"])

    def build(options):
        callback = {"class_path": "lightning_evalkit.EvalCallback", "init_args": options}
        path = tmp_path / "given.yaml"
        path.write_text(
            yaml.safe_dump({"trainer": {**QUIET, "callbacks": [callback], "default_root_dir": str(tmp_path)}})
        )
        cli = import_module(f"{package}.cli").LightningCLI(
            model, args=["--config", str(path)], run=False, seed_everything_default=False
        )
        return cli, next(own for own in cli.trainer.callbacks if isinstance(own, EvalCallback))

    return build


def test_every_option_that_is_no_function_can_come_from_yaml(from_yaml):
    assert set(inspect.signature(EvalCallback).parameters) == {*EVERY_OPTION, "extract", "decode"}
    cli, callback = from_yaml(EVERY_OPTION)
    (result,) = cli.trainer.validate(cli.model, loader(BINARY), verbose=False)
    logits, target, _ = BINARY.tensors
    assert result["head/val/f1"] == exactly(reference(BINARY, threshold=0.3)["f1"])
    report = callback.reports["val"]
    assert list(report.values())[1] == exactly(metrics.fbeta_score(target, logits.sigmoid() >= 0.3, beta=2))
    assert (report.confidence, report.class_names) == (0.9, ["ham", "spam"])
    assert report.predictions.ids.tolist() == list(range(len(target)))
    assert list(report.slices["1"]) == ["0", "1"]
    assert report.mistakes[0].text == f"{logits[report.mistakes[0].id]:.4g}"


def test_paths_nan_and_a_dict_of_class_names_arrive_as_written(from_yaml):
    options = {"ignore_index": float("nan"), "class_names": {"tumour": 1, "benign": 0}, "average": "binary"}
    cli, callback = from_yaml({**options, "preds": "z", "target": 1, "mask": "known", "groups": {"half": "odd"}})
    cli.model.returns = lambda b: {"z": b[0], "known": b[2] >= 10, "odd": b[2] % 2}
    cli.trainer.validate(cli.model, loader(BINARY), verbose=False)
    report = callback.reports["val"]
    assert dict(report) == exactly(reference(BINARY, slice(10, None)))
    assert (report.class_names, list(report.slices)) == (["benign", "tumour"], ["half"])


def test_a_dict_of_metrics_and_null_options_arrive_as_written(from_yaml):
    options = {"average": None, "intervals": None, "loss": "nll_loss", "prog_bar": True}
    cli, callback = from_yaml({**options, "metrics": {"mine": "f1", "mcc": "mcc"}})
    cli.model.returns = lambda b: F.nll_loss(b[0].log_softmax(1), b[1]) + F.cross_entropy(-b[0], b[1])
    (result,) = cli.trainer.test(cli.model, loader(), verbose=False)
    logits, target, _ = dataset().tensors
    per_class = [result[f"test/mine_per_class/{index}"] for index in range(3)]
    assert per_class == exactly(list(metrics.f1_score(target, logits.argmax(1), average=None)))
    assert callback.reports["test"].confidence is None
    assert set(cli.trainer.progress_bar_metrics) == {key for key in result if "_per_class/" not in key} != set()


def test_a_list_of_thresholds_and_nan_arrive_as_written(from_yaml):
    options = {"task": "multilabel", "num_labels": 2, "threshold": [0.2, 0.4], "zero_division": float("nan")}
    cli, callback = from_yaml({**options, "metrics": ["precision"], "train": True})
    # At these thresholds the first label is always predicted, and the second never.
    data = TensorDataset(torch.full((4, 2), 0.3), torch.tensor([[1.0, 0], [1, 1], [1, 0], [0, 1]]))
    cli.model.training_step = lambda batch: F.binary_cross_entropy(batch[0] * cli.model.weight**0, batch[1])
    cli.trainer.fit(cli.model, loader(data), loader(data))
    assert [callback.reports[stage]["precision"] for stage in ("train", "val")] == [0.75, 0.75]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightnings_messages_stay_with_the_package_that_the_user_imported(package):
    code = f"""
import {package}
from lightning_utilities.core import rank_zero
logger = rank_zero.log
from lightning_evalkit import EvalCallback
assert rank_zero.log is logger
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
