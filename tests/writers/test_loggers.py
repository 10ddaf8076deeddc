"""Each logger through a real Trainer, read back from its own store."""

import json
import threading
from pathlib import Path

import lightning.fabric.loggers
import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import loggers
from sklearn.metrics import f1_score, precision_score, recall_score
from torch.utils.data import DataLoader, TensorDataset
from written import STRICT, csv_rows, evaluate, events, picture, sample

from lightning_evalkit import EvalCallback, EvalWarning, Report
from lightning_evalkit.writers import background
from lightning_evalkit.writers.log_folder import choose_log_folder
from lightning_evalkit.writers.names import ascii_key
from lightning_evalkit.writers.publisher import Publisher

pytestmark = STRICT

NAMES = ["cat", 'a/b, "c"', "猫"]
PREDS, TARGET = sample()
F1 = f1_score(TARGET, PREDS.argmax(1), average=None)
# Two epochs of two batches.
STEPS = [1, 3]


def fit(logger, folder, package=lightning.pytorch, loaders=None, callbacks=(), **options):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, index):
            return self.weight**2

        def validation_step(self, batch, index, dataloader_idx=0):
            return tuple(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    loader = DataLoader(TensorDataset(PREDS, TARGET), 150)
    trainer = package.Trainer(
        accelerator="cpu",
        logger=logger,
        callbacks=[*callbacks, EvalCallback(class_names=NAMES, **options)],
        max_epochs=2,
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(), loader, dict.fromkeys(loaders, loader) if loaders else loader)


@pytest.fixture
def mlflow_logger(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    # The logger sets this variable; this way it is put back.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"file:{tmp_path}/mlruns")
    return loggers.MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")


@pytest.fixture
def wandb_logger(tmp_path, monkeypatch, request):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb-home"))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True, silent=True)
    yield loggers.WandbLogger(save_dir=tmp_path, offline=True, settings=settings, **getattr(request, "param", {}))
    wandb.finish()
    wandb.teardown()


def check_tensorboard(logger, key="val"):
    found = events(Path(logger.log_dir))
    for name in ("f1", "roc_curve", "confusion_matrix", "class_table", "pr_curve/猫"):
        assert list(found[f"{key}/{name}"]) == STEPS
    assert found[f"{key}/f1"][3].simple_value == pytest.approx(F1.mean())


def check_table_files(folder):
    rows = csv_rows(folder / "class_table.csv")
    assert {row["class"]: float(row["f1"]) for row in rows} == pytest.approx(dict(zip(NAMES, F1, strict=True)))
    point = next(row for row in csv_rows(folder / "curve_table.csv") if row["threshold"] == "0.5")
    pair = TARGET == 0, PREDS[:, 0] >= 0.5
    expected = [1 - recall_score(*pair, pos_label=0), recall_score(*pair), precision_score(*pair)]
    assert [float(point[name]) for name in ("fpr", "recall", "precision")] == pytest.approx(expected, abs=1e-6)


def check_csv(logger, key="val"):
    folder = Path(logger.log_dir)
    assert [int(row["step"]) for row in csv_rows(folder / "metrics.csv") if row[f"{key}/f1"]] == STEPS
    for epoch, step in enumerate(STEPS):
        check_table_files(folder / f"tables/{key}/epoch={epoch}-step={step}")


def check_mlflow(logger, key="val"):
    client, run = logger.experiment, logger.run_id
    history = client.get_metric_history(run, ascii_key(f"{key}/f1"))
    assert {point.step: point.value for point in history} == pytest.approx(dict.fromkeys(STEPS, F1.mean()))
    folder = Path(client.download_artifacts(run, f"evalkit/{key}"))
    for epoch, step in enumerate(STEPS):
        epoch_folder = folder / f"epoch={epoch}-step={step}"
        check_table_files(epoch_folder)
        for name in ("roc_curve", "pr_curve", "confusion_matrix"):
            assert picture((epoch_folder / f"{name}.png").read_bytes()).std() > 10
    table = client.load_table(logger.experiment_id, f"evalkit/{key}/class_table.json", [run])
    assert (list(table["class"]), list(table["step"])) == (NAMES, [3] * 3)


def check_wandb(logger, key="val"):
    run = logger.experiment
    folder, summary = Path(run.dir), dict(run.summary)
    run.finish()

    def rows(name):
        table = json.loads((folder / summary[f"{key}/{name}"]["path"]).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]

    assert (summary[f"{key}/f1"], summary["trainer/global_step"]) == (pytest.approx(F1.mean()), 3)
    assert [row["f1"] for row in rows("class_table")] == pytest.approx(F1)
    assert {row["class"] for row in rows("roc_curve_table")} == set(NAMES)
    assert sum(row["nPredictions"] for row in rows("confusion_matrix_table")) == len(TARGET)
    assert b"wandb/area-under-curve/v0" in next(folder.parent.glob("*.wandb")).read_bytes()


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_tensorboard_alone_with_the_report_files_beside_it(package, tmp_path):
    class Subclass(package.loggers.TensorBoardLogger):
        pass

    logger = Subclass(tmp_path, prefix="run")
    fit(logger, tmp_path, package)
    check_tensorboard(logger, "run-val")
    files = sorted(Path(logger.log_dir).rglob("*.json"))
    names = [file.relative_to(logger.log_dir).as_posix() for file in files]
    assert names == ["reports/val/epoch=0-step=1.json", "reports/val/epoch=1-step=3.json"]
    assert Report.load(files[-1])["f1"] == pytest.approx(F1.mean())


def test_csv_alone(tmp_path):
    logger = loggers.CSVLogger(tmp_path)
    fit(logger, tmp_path)
    check_csv(logger)


def test_mlflow_alone_with_per_class_keys(mlflow_logger, tmp_path):
    fit(mlflow_logger, tmp_path, per_class=True)
    check_mlflow(mlflow_logger)
    logged = mlflow_logger.experiment.get_run(mlflow_logger.run_id).data.metrics
    assert sorted(value for key, value in logged.items() if "f1_per_class" in key) == pytest.approx(sorted(F1))


def test_mlflow_keys_get_a_file_each_where_case_is_ignored(mlflow_logger, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_evalkit.lightning.key_logging._FILE_NAMES_IGNORE_CASE", True)
    monkeypatch.setattr(f"{__name__}.NAMES", ["a", "A", "B", *NAMES[3:]])
    fit(mlflow_logger, tmp_path, metrics=["f1"], per_class=True)
    logged = mlflow_logger.experiment.get_run(mlflow_logger.run_id).data.metrics
    per_class = {key.lower(): value for key, value in logged.items() if "f1_per_class" in key}
    assert sorted(per_class.values()) == pytest.approx(sorted(F1))
    assert [logged[f"val/f1_per_class/{name}"] for name in "aB"] == pytest.approx([F1[0], F1[2]])


def test_mlflow_keeps_two_evaluations_of_one_step(mlflow_logger):
    publisher = Publisher()
    for _ in range(2):
        publisher.publish([mlflow_logger], evaluate(PREDS, TARGET), stage="test", step=0, epoch=None, folder=None)
        publisher.close()
    listed = mlflow_logger.experiment.list_artifacts(mlflow_logger.run_id, "evalkit/test")
    assert [Path(item.path).name for item in listed if item.is_dir] == ["step=0", "step=0-v1"]


def test_wandb_alone_with_odd_loader_names(wandb_logger, tmp_path):
    fit(wandb_logger, tmp_path, loaders=["昼", "night" * 40], metrics=["f1", "auroc", "calibration_error"])
    check_wandb(wandb_logger, "val/昼")


@pytest.mark.parametrize("has_finish_hooks", [True, False])
def test_finishing_wandb_before_our_hooks_loses_no_chart(wandb_logger, tmp_path, monkeypatch, has_finish_hooks):
    import wandb

    release = threading.Event()

    class Finish(lightning.pytorch.Callback):
        def on_train_start(self, trainer, module):
            background.current_queue().submit(lambda: release.wait(60))

        def on_train_end(self, trainer, module):
            threading.Timer(0.5, release.set).start()
            wandb.finish()

    run = wandb_logger.experiment
    if not has_finish_hooks:
        monkeypatch.delattr("wandb.sdk.wandb_run.TeardownHook")
    folder = Path(run.dir)
    fit(wandb_logger, tmp_path, callbacks=[Finish()])
    assert len(list(folder.rglob("roc_curve_table_*.table.json"))) == len(STEPS)


@pytest.mark.parametrize(
    "wandb_logger", [{"id": "r" * 64, "prefix": "p" * 20}, {"id": "r" * 100}], indirect=True, ids=["prefix", "id"]
)
def test_wandb_with_a_long_run_id(wandb_logger, tmp_path):
    fit(wandb_logger, tmp_path, loaders=["a", "night" * 8])
    folder = Path(wandb_logger.experiment.dir)
    columns = [json.loads(path.read_text())["columns"] for path in folder.rglob("*.table.json")]
    # Two loaders in two epochs, each with a ROC and a precision-recall curve.
    assert columns.count(["class", "x", "y"]) == 8
    assert columns.count(["true", "predicted", "count"]) == 4


@pytest.mark.parametrize("wandb_logger", [{"id": "r" * 64}], indirect=True)
def test_wandb_keys_that_fit_stay_as_they_are(wandb_logger, tmp_path):
    fit(wandb_logger, tmp_path, loaders=["a", "n" * 22])
    check_wandb(wandb_logger, "val/" + "n" * 22)


@pytest.mark.parametrize("wandb_logger", [{"id": "r" * 120}], indirect=True)
def test_a_wandb_run_id_that_leaves_no_room_gets_advice(wandb_logger, tmp_path):
    with pytest.warns(EvalWarning, match="shorter id"):
        fit(wandb_logger, tmp_path)
    assert wandb_logger.experiment.summary["val/f1"] == pytest.approx(F1.mean())


class ServerLogger(loggers.Logger):
    """As `CometLogger` without an offline folder: no `log_dir`, no `save_dir`, and a key as its version."""

    name = None
    version = "4f2a"

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        pass


def test_the_folder_for_reports_belongs_to_one_run(tmp_path, mlflow_logger):
    server, sheet = ServerLogger(), loggers.CSVLogger(tmp_path)
    offline = type("Offline", (ServerLogger,), {"save_dir": "comet", "name": "project"})()
    assert choose_log_folder([], "root") is None
    assert choose_log_folder([server], "root") == "root/lightning_logs/4f2a"
    assert choose_log_folder([loggers.logger.DummyLogger()], "root") == "root/lightning_logs/DummyLogger"
    assert choose_log_folder([server, mlflow_logger], "root") == f"root/lightning_logs/{mlflow_logger.run_id}"
    assert choose_log_folder([mlflow_logger, offline], "root") == "comet/project/4f2a"
    assert choose_log_folder([offline, sheet], "root") == sheet.log_dir


def test_a_logger_without_a_folder_gets_report_files(tmp_path):
    fit(ServerLogger(), tmp_path)
    report = Report.load(tmp_path / "lightning_logs/4f2a/reports/val/epoch=1-step=3.json")
    assert report["f1"] == pytest.approx(F1.mean())


def test_all_together_with_several_loaders(wandb_logger, mlflow_logger, tmp_path):
    board, sheet = loggers.TensorBoardLogger(tmp_path, "board"), loggers.CSVLogger(tmp_path, "sheet")
    fit([board, sheet, wandb_logger, mlflow_logger], tmp_path, loaders=["clean", "noisy"])
    check_tensorboard(board, "val/noisy")
    check_csv(sheet, "val/noisy")
    check_mlflow(mlflow_logger, "val/noisy")
    check_wandb(wandb_logger, "val/noisy")
    rows = csv_rows(Path(sheet.log_dir, "tables/val/epoch=1-step=3/condition_table.csv"))
    assert [row["loader"] for row in rows] == ["clean", "noisy"]


def test_any_other_logger_gets_the_scalars_only(tmp_path):
    class Memory(loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            logged.append(metrics)

    logged = []
    fit(Memory(), tmp_path, metrics=["f1"])
    assert logged == [{"val/f1": pytest.approx(F1.mean()), "epoch": epoch} for epoch in (0, 1)]


def test_tables_that_cannot_be_written_leave_the_run_and_the_other_loggers_alone(tmp_path):
    board, sheet = loggers.TensorBoardLogger(tmp_path, "board"), loggers.CSVLogger(tmp_path, "sheet")
    Path(sheet.experiment.log_dir, "tables").touch()
    with pytest.warns(EvalWarning, match="CSVLogger") as caught:
        fit([sheet, board], tmp_path)
    assert sum(warning.category is EvalWarning for warning in caught) == 1
    check_tensorboard(board)
    assert len(csv_rows(Path(sheet.log_dir, "metrics.csv"))) == 2


def test_fabrics_loggers(tmp_path):
    board = lightning.fabric.loggers.TensorBoardLogger(tmp_path, "board")
    sheet = lightning.fabric.loggers.CSVLogger(tmp_path, "sheet")
    publisher, report = Publisher(), evaluate(PREDS, TARGET, class_names=NAMES)
    publisher.publish([board, sheet], report, stage="val", step=2, epoch=None, folder=None)
    publisher.close()
    board.finalize("success")
    assert list(events(tmp_path)["val/roc_curve"]) == [2]
    check_table_files(Path(sheet.log_dir, "tables/val/step=2"))
