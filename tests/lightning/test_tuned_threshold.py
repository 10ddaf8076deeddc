"""A threshold is tuned on validation, travels in the checkpoint and is applied by the test."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from sklearn import metrics
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback
from tests.lightning.kit import Echo, dataset, exactly, loader, our_warnings, trainer
from tests.ranks import run_ranks

VAL, TEST = dataset(200, 1), dataset(300, 1, seed=1)


def best_cut(logits, target):
    """By brute force: the F1 at the best logit, and the open range of cuts that give it."""
    cuts = np.unique(logits)
    scores = [metrics.f1_score(target, logits >= cut) for cut in cuts]
    best = int(np.argmax(scores))
    return scores[best], cuts[best - 1], cuts[best]


BEST_F1, BELOW, AT = best_cut(*(tensor.numpy() for tensor in VAL.tensors[:2]))


def check(report, shift=0.0):
    threshold = report.threshold
    cut = np.log(threshold / (1 - threshold)) - shift
    assert BELOW - 1e-5 < cut < AT + 1e-5
    assert report["f1"] == exactly(metrics.f1_score(TEST.tensors[1], TEST.tensors[0] >= cut))


class Drifting(Echo):
    """Each epoch shifts the logits by one more, so each has another best threshold."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(()))

    def on_train_epoch_start(self):
        self.shift.fill_(self.current_epoch)

    def validation_step(self, batch, batch_idx):
        self.log("second", float(self.current_epoch == 1))
        return batch[0] + self.shift, batch[1]

    def test_step(self, batch, batch_idx):
        return batch[0] + self.shift, batch[1]


def tuning(**options):
    return EvalCallback(["f1"], tune_threshold="f1", intervals=None, **options)


def fit(folder, callback, **saving):
    best = ModelCheckpoint(folder, **(saving or {"monitor": "second", "mode": "max"}))
    fitted = trainer(callback, best, max_epochs=3, enable_checkpointing=True)
    fitted.fit(Drifting(), loader(), loader(VAL, 50))
    return fitted, best.best_model_path


def score(own, model, loaders, **options):
    own.test(model, loaders, verbose=False, **options)
    return next(callback for callback in own.callbacks if isinstance(callback, EvalCallback)).reports["test"]


def score_checkpoint(path, callback=None):
    return score(trainer(callback or tuning()), Drifting(), loader(TEST, 50), ckpt_path=path)


def test_the_best_epochs_threshold_is_applied_also_in_a_new_process(tmp_path):
    fitted, path = fit(tmp_path, tuning())
    assert fitted.callback_metrics["val/f1_tuned"].item() == exactly(BEST_F1)
    assert fitted.callback_metrics["val/f1"].item() < BEST_F1
    with our_warnings() as warnings:
        check(score(fitted, fitted.lightning_module, loader(TEST)), shift=2)
        check(score(fitted, None, loader(TEST), ckpt_path="best"), shift=1)
    assert warnings == []
    check(run_ranks(score_checkpoint, 1, path)[0], shift=1)


def test_the_state_is_versioned_and_loads_with_weights_only(tmp_path):
    callback = tuning()
    _, path = fit(tmp_path, callback)
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["callbacks"][callback.state_key]["version"] == 2
    checkpoint["callbacks"][callback.state_key]["version"] = 3
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        score_checkpoint(path)


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_of_the_state_opens(tmp_path, version):
    fitted, path = trainer(), tmp_path / "old.ckpt"
    fitted.fit(Drifting(), loader(), loader(VAL))
    fitted.save_checkpoint(path)
    stored = json.loads(Path(__file__).with_name(f"callback-state-v{version}.json").read_text())
    torch.save({**torch.load(path), "callbacks": stored}, path)
    with our_warnings() as warnings:
        check(score_checkpoint(path))
    assert not warnings


def warnings_of_a_test(fitted, model, **options):
    with our_warnings() as warnings:
        fitted.test(model, loader(TEST), verbose=False, **options)
    return [text for text in warnings if "other weights" in text]


def test_weight_averaging_makes_the_threshold_stale(tmp_path):
    fitted, model = trainer(tuning(), StochasticWeightAveraging(0.01, swa_epoch_start=1), max_epochs=4), Echo()
    fitted.fit(model, loader(), loader(VAL))
    fitted.save_checkpoint(path := tmp_path / "averaged.ckpt")
    assert len(warnings_of_a_test(fitted, model)) == 1
    assert len(warnings_of_a_test(trainer(tuning()), Echo(), ckpt_path=path)) == 1
    fitted.validate(model, loader(VAL), verbose=False)
    assert not warnings_of_a_test(fitted, model)


def test_another_precision_is_no_change_of_weights_but_another_model_is():
    fitted, model = trainer(tuning()), Echo()
    fitted.fit(model, loader(), loader(VAL))
    assert not warnings_of_a_test(fitted, model)
    assert not warnings_of_a_test(fitted, model.bfloat16())
    assert len(warnings_of_a_test(fitted, Echo())) == 1


def test_averaged_weights_that_were_validated_are_not_stale():
    averaging = pytest.importorskip("lightning.pytorch.callbacks.weight_averaging")
    for order in (1, -1):
        fitted, model = trainer(*[tuning(), averaging.WeightAveraging()][::order], max_epochs=2), Echo()
        fitted.fit(model, loader(), loader(VAL))
        assert not warnings_of_a_test(fitted, model)


def test_a_resumed_fit_keeps_tuning(tmp_path):
    _, path = fit(tmp_path, tuning())
    resumed, model = trainer(tuning(), max_epochs=4), Drifting()
    resumed.fit(model, loader(), loader(VAL), ckpt_path=path)
    check(score(resumed, model, loader(TEST)), shift=3)


def test_a_test_never_tunes():
    with pytest.raises(ValueError, match=r"no validation has run.*never tuned on test"):
        score_checkpoint(None)


def test_a_checkpoint_without_a_threshold_never_gets_another_epochs(tmp_path):
    callback = tuning()
    _, path = fit(tmp_path, callback, monitor="second", mode="max", save_weights_only=True)
    with pytest.raises(ValueError, match=r"holds none.*same ckpt_path"):
        score_checkpoint(path, callback)
    trainer(callback).validate(Drifting(), loader(VAL), ckpt_path=path, verbose=False)
    check(score_checkpoint(path, callback), shift=1)


def test_a_threshold_from_an_earlier_step_is_pointed_out(tmp_path):
    _, path = fit(tmp_path, tuning(), every_n_train_steps=30)
    with our_warnings() as warnings:
        score_checkpoint(path)
    assert len(warnings) == 1
    assert "saved at step 30, and its threshold was tuned at step 26" in warnings[0]


def test_each_loader_gets_its_namesakes_threshold_or_the_firsts():
    def shifted(data):
        return loader(TensorDataset(data.tensors[0] + 1, *data.tensors[1:]))

    own = trainer(tuning())
    own.validate(Echo(), {"plain": loader(VAL), "shifted": shifted(VAL)}, verbose=False)
    reports = score(own, Echo(), {"shifted": shifted(TEST), "new": loader(TEST)})
    check(reports["shifted"], shift=1)
    check(reports["new"])


def test_one_threshold_per_label_and_per_head(tmp_path):
    def labels(batch):
        return torch.stack([batch[0], batch[0] + 1], 1), torch.stack([batch[1]] * 2, 1)

    def heads():
        return tuning(prefix="a"), tuning(prefix="b", extract=lambda outputs, batch: labels(batch))

    fitted = trainer(*heads())
    fitted.fit(Echo(), loader(), loader(VAL))
    fitted.save_checkpoint(tmp_path / "last.ckpt")
    first, second = callbacks = heads()
    (result,) = trainer(*callbacks).test(Echo(), loader(TEST), ckpt_path=tmp_path / "last.ckpt", verbose=False)
    check(first.reports["test"])
    assert result["b/test/f1"] == exactly(result["a/test/f1"])
    assert np.diff(torch.tensor(second.reports["test"].threshold).logit()) == pytest.approx([1], abs=1e-4)


def test_a_fit_that_went_on_after_the_last_validation_is_pointed_out():
    fitted, model = trainer(tuning(), max_epochs=3, check_val_every_n_epoch=2), Drifting()
    fitted.fit(model, loader(), loader(VAL))
    with our_warnings() as warnings:
        score(fitted, model, loader(TEST))
        fitted.validate(model, loader(VAL), verbose=False)
        check(score(fitted, model, loader(TEST)), shift=2)
    assert len(warnings) == 1
    assert "ended at step 39, and the threshold was tuned at step 26" in warnings[0]


def test_a_callback_from_configure_callbacks():
    class Configures(Drifting):
        kept = None

        def configure_callbacks(self):
            return self.kept or tuning()

    fitted, model = trainer(), Configures()
    fitted.fit(model, loader(), loader(VAL))
    with pytest.raises(ValueError, match=r"configure_callbacks\(\) constructs.*__init__"):
        score(fitted, model, loader(TEST))
    fitted, model.kept = trainer(), tuning()
    fitted.fit(model, loader(), loader(VAL))
    check(score(fitted, model, loader(TEST)))
