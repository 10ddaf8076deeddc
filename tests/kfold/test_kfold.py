"""`cross_validate` with real Trainers."""

import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import (
    ConfusionMatrix,
    EvalCallback,
    EvalWarning,
    F1Score,
    FBetaScore,
    Report,
    compare,
    progress,
)
from lightning_evalkit.kfold.pooling import pooled_report
from tests.kfold.models import DATA, LABELS, QUICK, SAMPLES, SCORES, Factory, Model, Steps, assert_exact, crash, run
from tests.ranks import run_ranks


def test_folds_mean_spread_and_pooled_report_match_scikit_learn(capsys):
    result = run(trainer={**QUICK, "logger": True}, loader={"drop_last": True}, intervals=0.9)
    assert sorted(np.concatenate(result.indices)) == list(range(SAMPLES))
    for report, index in zip(result.folds, result.indices, strict=True):
        assert_exact(report, index)
    assert_exact(result.pooled)
    low, high = result.pooled.interval("auroc")
    assert low < result.pooled["auroc"] < high and result.pooled.confidence == 0.9
    values = [roc_auc_score(LABELS[index], SCORES[index]) for index in result.indices]
    assert result.mean["auroc"] == pytest.approx(np.mean(values), abs=1e-12)
    assert result.std["auroc"] == pytest.approx(np.std(values, ddof=1), abs=1e-12)
    assert f"{np.mean(values):.4f}" in repr(result)
    assert_exact(Report.load(f"{result.log_dir}/pooled.json"))
    assert "fold 2 (3 of 3)" in capsys.readouterr().out
    logged = {path.parts[2] for path in Path().rglob("events.out.*")}
    assert logged == {"fold_0", "fold_1", "fold_2"}


def test_a_held_out_fold_and_its_groups_are_seen_only_by_the_test():
    factory, groups = Factory(), np.array([f"patient {index // 4}" for index in range(SAMPLES)])
    result = run(factory, groups=groups)
    for model, index in zip(factory.models, result.indices, strict=True):
        assert model.seen["test"] == index.tolist()
        assert model.seen["validate"] and sorted(sum(model.seen.values(), [])) == list(range(SAMPLES))  # noqa: RUF017
        assert sum(len(set(groups[seen])) for seen in model.seen.values()) == len(set(groups))


def test_the_checkpoint_that_validation_picked_is_scored():
    class Decaying(Model):
        def on_train_epoch_start(self):
            self.bias.data.fill_(100 * self.current_epoch)

    callbacks = [ModelCheckpoint(), ModelCheckpoint(monitor="val/accuracy", mode="max")]
    assert_exact(run(Decaying, k=2, trainer={**QUICK, "max_epochs": 2, "callbacks": callbacks}).pooled)
    assert callbacks[1].best_model_path == ""
    assert run(Decaying, k=2, trainer={**QUICK, "max_epochs": 2}).pooled["recall"] == 1


def test_each_fold_applies_its_own_tuned_threshold_also_in_the_pooled_report():
    factory = Factory()
    result = run(factory, tune_threshold="f1")
    predicted = torch.zeros(SAMPLES, dtype=torch.bool)
    for model, report, index in zip(factory.models, result.folds, result.indices, strict=True):
        x, y = SCORES[model.seen["validate"]], LABELS[model.seen["validate"]]
        best = max(f1_score(y, x >= cut) for cut in x)
        assert f1_score(y, x.double().sigmoid() >= report.threshold - 1e-9) == pytest.approx(best)
        predicted[index] = SCORES[index].double().sigmoid() >= report.threshold
    assert len({report.threshold for report in result.folds}) > 1
    assert result.pooled["f1"] == pytest.approx(f1_score(LABELS, predicted), abs=1e-12)


def test_tuned_thresholds_per_label_pool_with_slices_and_are_not_compared_at_one_threshold():
    x, y = torch.stack([SCORES, SCORES.flip(0) + 1], 1), torch.stack([LABELS, LABELS.flip(0)], 1)

    class Tagger(Model):
        def validation_step(self, batch):
            index = batch[0]
            return {"logits": x[index], "target": y[index], "ids": index, "groups": {"odd": index % 2}}

    metrics = {"f1": "f1", "fixed": F1Score(threshold=0.5), "auroc": "auroc", "matrix": ConfusionMatrix()}
    result = run(Tagger, k=2, tune_threshold="f1", threshold=0.9, metrics=metrics)
    predicted = torch.zeros(SAMPLES, 2, dtype=torch.bool)
    for report, index in zip(result.folds, result.indices, strict=True):
        predicted[index] = x[index].double().sigmoid() >= torch.tensor(report.threshold, dtype=torch.float64)
    for report, rows in [(result.pooled, slice(None)), (result.pooled.slice("odd", 1), slice(1, None, 2))]:
        assert report["f1"] == pytest.approx(f1_score(y[rows], predicted[rows], average="macro"), abs=1e-12)
        assert report["fixed"] == pytest.approx(f1_score(y[rows], x[rows] >= 0, average="macro"), abs=1e-12)
        assert report["auroc"] == pytest.approx(roc_auc_score(y[rows], x[rows]), abs=1e-12)
    assert np.array_equal(result.pooled.confusion_matrix, sum(fold.confusion_matrix for fold in result.folds))
    assert all((predicted[mistake.id] != y[mistake.id]).any() for mistake in result.pooled.mistakes)
    assert list(compare(result.pooled, result.pooled)) == ["fixed", "auroc"]


def test_without_validation_a_fold_trains_on_all_the_rest():
    class OwnLoader(Model):
        def val_dataloader(self):
            return DataLoader(DATA)

    class TestOnly(Steps, pytorch_lightning.LightningModule):
        test_step = Steps.training_step

    for factory, fraction in [(Factory(OwnLoader), 0), (Factory(TestOnly), 0.25)]:
        assert_exact(run(factory, k=2, val_fraction=fraction).pooled)
        for model in factory.models:
            assert not model.seen["validate"] and len(model.seen["train"] + model.seen["test"]) == SAMPLES


def test_a_compiled_module_is_tested_through_its_validation_step():
    class Returning(Model):
        def validation_step(self, batch):
            return SCORES[batch[0]], batch[1]

    assert_exact(run(lambda: torch.compile(Returning(), backend="eager"), k=2).pooled)


@pytest.mark.parametrize("enabled", [True, False])
def test_progress_bars_follow_the_trainer_arguments(enabled, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    # A list has no tensor of labels, so each sample is read.
    run(dataset=list(DATA), k=2, intervals=0.9, trainer={**QUICK, "enable_progress_bar": enabled})
    assert ("Reading labels" in capsys.readouterr().err) == enabled


@pytest.mark.parametrize("enabled", [True, False])
def test_the_progress_bar_of_pooling_follows_a_trainer_function(enabled, monkeypatch, capsys):
    def pooling_with_a_bar(*arguments):
        list(progress.progress(range(3), 3, "Pooling"))
        return pooled_report(*arguments)

    monkeypatch.setattr("lightning_evalkit.kfold.run.pooled_report", pooling_with_a_bar)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run(k=2, trainer=lambda folder: {**QUICK, "enable_progress_bar": enabled})
    assert ("Pooling" in capsys.readouterr().err) == enabled


def test_eval_dataset_is_what_gets_scored():
    assert_exact(run(dataset=TensorDataset(torch.zeros(SAMPLES).long(), LABELS), eval_dataset=DATA, k=2).pooled)


def test_metric_modules_and_per_class_values_reach_the_pooled_report_and_resume():
    options = {"metrics": {"f2": FBetaScore(beta=2), "accuracy": "accuracy"}, "k": 2, "log_dir": "cv"}
    run(**options)
    result = run(Factory(crash_at=0), **options)
    assert list(result.pooled) == ["f2", "accuracy"]
    assert result.pooled["accuracy"] == pytest.approx(accuracy_score(LABELS, SCORES >= 0), abs=1e-12)
    with pytest.raises(ValueError, match="metrics was"):
        run(**{**options, "metrics": {"f2": FBetaScore(beta=3), "accuracy": "accuracy"}})


def test_two_cross_validations_can_be_compared():
    a, b = run(k=2), run(Factory(lr=1.0), k=2)
    assert a.log_dir != b.log_dir
    difference = compare(a.pooled, b.pooled)["auroc"].difference
    assert difference == pytest.approx(b.pooled["auroc"] - a.pooled["auroc"], abs=1e-12)


@pytest.mark.parametrize("log_dir", [None, "my runs/a::b"])
def test_a_second_call_resumes_and_gives_what_one_call_would(log_dir):
    state = torch.get_rng_state()
    whole = run(Factory(lr=0.5), log_dir="whole")
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(RuntimeError, match="power cut"):
        run(Factory(crash_at=2, lr=0.5), log_dir=log_dir)
    factory = Factory(lr=0.5)
    resumed = run(factory, log_dir=log_dir, trainer={**QUICK, "log_every_n_steps": 1})
    assert len(factory.models) == 1
    assert np.array_equal(resumed.pooled.predictions.scores, whole.pooled.predictions.scores)


def test_resuming_refuses_another_experiment():
    crash(1, log_dir="cv")
    changes = {
        "k was 3 and is now 4": {"k": 4},
        "seed was": {"seed": 1},
        "samples was 61": {"dataset": TensorDataset(*DATA[:60])},
        "labels was": {"dataset": TensorDataset(torch.arange(SAMPLES), LABELS.roll(1))},
        "inputs was": {"dataset": TensorDataset(torch.arange(SAMPLES).flip(0), LABELS)},
        "groups was": {"groups": np.arange(SAMPLES) // 2},
        "threshold was 'not given'": {"threshold": 0.3},
        "batch_size was": {"batch_size": 4},
        "max_epochs was 1": {"trainer": {**QUICK, "max_epochs": 2}},
        "lr was 0.0": {"make_model": Factory(lr=0.1)},
    }
    for message, change in changes.items():
        with pytest.raises(ValueError, match=message):
            run(log_dir="cv", **change)
    assert_exact(run(log_dir="cv").pooled)


def test_a_finished_run_says_that_the_model_was_not_used():
    run(log_dir="cv", k=2)
    with pytest.warns(EvalWarning, match="make_model was not called"):
        assert_exact(run(Factory(crash_at=0), log_dir="cv", k=2).pooled)


def test_a_fold_is_scored_in_the_state_that_validation_hooks_set_up():
    class Swapping(Model):
        def on_fit_start(self):
            self.bias.data.fill_(100)

        def on_validation_start(self):
            self.bias.data.zero_()

        def on_validation_end(self):
            self.bias.data.fill_(100)

    assert_exact(run(Swapping, k=2).pooled)


def test_a_run_that_finished_no_fold_binds_nothing():
    crash(0, log_dir="cv")
    assert_exact(run(log_dir="cv", k=2).pooled)


def test_a_function_gives_each_fold_its_own_logger():
    def trainer(folder, epochs=1):
        return {**QUICK, "max_epochs": epochs, "logger": CSVLogger(folder)}

    crash(1, log_dir="cv", trainer=trainer, k=2)
    with pytest.raises(ValueError, match="max_epochs was 1"):
        run(log_dir="cv", trainer=lambda folder: trainer(folder, 2), k=2)
    run(log_dir="cv", trainer=trainer, k=2)
    assert {path.parts[1] for path in Path().rglob("metrics.csv")} == {"fold_0", "fold_1"}


def test_weights_that_an_earlier_fold_trained_are_refused():
    shared = nn.Linear(1, 1)

    def make_model():
        model = Model()
        model.backbone = shared
        return model

    with pytest.raises(ValueError, match=r"earlier fold has trained: 'backbone\.weight'"):
        run(make_model, k=2)
    shared.requires_grad_(False)
    assert_exact(run(make_model, k=2).pooled)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_model": Model()}, "pass a function"),
        ({"make_model": nn.Identity}, "must return a LightningModule"),
        ({"make_model": L.LightningModule}, "no test_step"),
        ({"dataset": DataLoader(DATA)}, "DataLoader cannot be split"),
        ({"eval_dataset": [0]}, "same samples"),
        ({"k": 1}, "at least 2"),
        ({"k": 62}, "61 samples cannot fill"),
        ({"seed": -1}, "not a valid seed"),
        ({"val_fraction": 1}, "out of range"),
        ({"val_fraction": 0, "tune_threshold": "f1"}, "needs a validation set"),
        (
            {
                "tune_threshold": "f1",
                "trainer": {"callbacks": ModelCheckpoint(monitor="val/f1", save_weights_only=True)},
            },
            "remove save_weights_only",
        ),
        ({"loader": {"shuffle": True}}, "Remove 'shuffle'"),
        ({"trainer": {"logger": CSVLogger("logs")}}, "One logger"),
        ({"trainer": {"default_root_dir": "logs"}}, "pass log_dir"),
        ({"trainer": {"callbacks": EvalCallback()}}, "Remove yours"),
        ({"trainer": lambda folder: L.Trainer()}, "give arguments"),
        ({"max_epochs": 3}, r"trainer=\{'max_epochs'"),
        ({"average": "mean"}, "average"),
    ],
)
def test_bad_arguments_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        run(**options)


def in_own_folder(parent):
    folder = parent / str(torch.distributed.get_rank())
    with pytest.raises(ValueError, match="shared file system"):
        run(log_dir=folder, trainer={**QUICK, "strategy": "ddp", "devices": 2})


def test_ranks_that_do_not_share_the_folder_all_refuse_the_fold(tmp_path):
    run_ranks(in_own_folder, 2, tmp_path)
    assert not list(tmp_path.rglob("report.json"))


def on_two_processes(strategy, crash_at=None):
    """This file as a script. Two calls, as the second meets a process group that is already up."""
    trainer = {**QUICK, "strategy": strategy, "devices": 2, "callbacks": [ModelCheckpoint(monitor="val/f1")]}
    for _ in range(2 if strategy == "ddp" else 1):
        result = run(Factory(crash_at=crash_at), k=2, trainer=trainer)
        assert_exact(result.pooled)
        for report, index in zip(result.folds, result.indices, strict=True):
            assert_exact(report, index)
        with open("done", "a") as file:
            print(result.log_dir, file=file)


def launch(*arguments):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def crash_on_two_processes(folder):
    os.chdir(folder)
    with pytest.raises(RuntimeError, match="power cut"):
        on_two_processes("ddp", crash_at=1)


def test_the_ddp_launcher_which_runs_the_script_again_resumes(tmp_path):
    run_ranks(crash_on_two_processes, 2, tmp_path)
    finished = launch("ddp")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("finished earlier") == 1
    assert sorted(Path("done").read_text().split()) == [f"lightning_logs/cross_validation_{n}" for n in "0011"]


def test_forked_processes_hand_their_folds_to_the_parent():
    finished = launch("ddp_fork")
    assert finished.returncode == 0, finished.stderr
    assert Path("done").read_text().split() == ["lightning_logs/cross_validation_0"]


if __name__ == "__main__":
    on_two_processes(sys.argv[1])
