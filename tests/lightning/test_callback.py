"""What the callback reads from a step, and what it logs."""

import copy
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from sklearn import metrics
from torch.utils.data import IterableDataset, TensorDataset

from lightning_evalkit import EvalCallback, F1Score, Report
from lightning_evalkit.report import Conditions
from tests.lightning.kit import (
    FIVE,
    Echo,
    dataset,
    exactly,
    loader,
    logged,
    our_info_lines,
    our_warnings,
    reference,
    trainer,
)

DATA = dataset()
Backwards = namedtuple("Backwards", "target preds")


def validate(callback, returns=None, loaders=None, **options):
    model = Echo() if returns is None else Echo(returns)
    return trainer(callback, **options).validate(model, loaders or loader(), verbose=False)


def loss_of(batch):
    return F.cross_entropy(batch[0], batch[1])


RETURNS = {
    "tuple": lambda b: (b[0], b[1]),
    "list": lambda b: [b[0], b[1]],
    "numpy": lambda b: (b[0].numpy(), b[1].numpy()),
    "named tuple": lambda b: Backwards(b[1], b[0]),
    "preds, target": lambda b: {"preds": b[0], "target": b[1]},
    "logits, labels": lambda b: {"logits": b[0], "labels": b[1], "loss": loss_of(b)},
    "probs, targets": lambda b: {"probs": b[0].double().softmax(1), "targets": b[1]},
    "scores, y": lambda b: {"scores": b[0], "y": b[1]},
    "scores beside their argmax": lambda b: {"preds": b[0].argmax(1), "logits": b[0], "y": b[1]},
    "loss and accuracy": lambda b: (loss_of(b), torch.tensor(1.0)),
    "loss and accuracy with an axis": lambda b: (loss_of(b)[None], torch.ones(1)),
    "loss and logits": lambda b: (loss_of(b), -b[0]),
    "dict of losses": lambda b: {"loss": loss_of(b), "scores": torch.tensor(0.5), "target": torch.tensor(1.0)},
}


@pytest.mark.parametrize("returns", RETURNS.values(), ids=RETURNS)
def test_reads_the_step(returns):
    with our_warnings() as warnings:
        assert validate(EvalCallback(), returns) == [logged(reference(DATA))]
    assert warnings == []


def test_test_has_its_own_keys_and_report():
    callback, other = EvalCallback(), dataset(50, seed=1)
    validate(callback)
    assert trainer(callback).test(Echo(), loader(other), verbose=False) == [logged(reference(other), "test")]
    assert dict(callback.reports["val"]) == exactly(reference(DATA))
    assert isinstance(callback.reports["test"], Report)
    assert (callback.reports["val"].num_samples, callback.reports["test"].num_samples) == (101, 50)


def test_extract_wins():
    callback = EvalCallback(extract=lambda outputs, batch: (-outputs[0], batch[1]))
    assert validate(callback, lambda b: (-b[0], b[1] * 0)) == [logged(reference(DATA))]


def test_extract_of_the_wrong_form_is_named():
    with pytest.raises(ValueError, match=r"extract returned a tensor of shape \(8, 3\). Return \(preds, target\)"):
        validate(EvalCallback(extract=lambda outputs, batch: batch[0]))


def test_no_predictions_shows_the_line_to_add():
    with pytest.raises(ValueError, match=r'(?s)keys \[.total.\].*return \{"preds": logits, "target": y\}'):
        validate(EvalCallback(), lambda b: {"total": b[0].sum()})


@pytest.mark.parametrize("classes", [1, 3])
def test_a_squeezed_last_batch_of_one(classes):
    data = dataset(33, classes)
    result = validate(EvalCallback(), lambda b: (b[0].squeeze(), b[1].squeeze()), loader(data))
    assert result == [logged(reference(data))]


def test_binary_batches_of_one_with_float_targets():
    data = dataset(30, 1)
    assert validate(EvalCallback(), lambda b: (b[0], b[1].float()), loader(data, 1)) == [logged(reference(data))]


def test_the_key_says_that_small_scores_are_logits():
    data = TensorDataset(torch.tensor([0.1, 0.2, 0.3, 0.9]), torch.tensor([1, 1, 1, 0]))
    for options, accuracy in (({}, 0.75), ({"scores": "probabilities"}, 0)):
        callback = EvalCallback(["accuracy"], **options)
        assert validate(callback, lambda b: {"logits": b[0], "y": b[1]}, loader(data)) == [{"val/accuracy": accuracy}]


@pytest.mark.parametrize(
    "returns",
    [lambda b: {"logits": b[0], "y": b[1]}, lambda b: F.binary_cross_entropy_with_logits(b[0], b[1].float())],
    ids=["key", "loss"],
)
def test_scores_auto_lets_the_values_decide(returns):
    data = TensorDataset(torch.tensor([0.1, 0.2, 0.3, 0.9]), torch.tensor([1, 1, 1, 0]))
    assert validate(EvalCallback(["accuracy"]), returns, loader(data)) == [{"val/accuracy": 0.75}]
    assert validate(EvalCallback(["accuracy"], scores="auto"), returns, loader(data)) == [{"val/accuracy": 0}]


def test_a_skipped_batch_is_left_out_with_a_warning():
    with our_warnings() as warnings:
        result = validate(EvalCallback(), lambda b: None if b[2][0] == 8 else b[:2])
    assert result == [logged(reference(DATA, [i for i in range(101) if not 8 <= i < 16]))]
    assert len(warnings) == 1
    assert "93 of 101 samples: the step gave no predictions" in warnings[0]


def test_predictions_for_some_batches_and_the_loss_for_others():
    assert validate(EvalCallback(), lambda b: b[:2] if b[2][0] == 8 else loss_of(b)) == [logged(reference(DATA))]
    with pytest.raises(ValueError, match="for every batch"):
        validate(EvalCallback(), lambda b: b[:2] if b[2][0] == 0 else loss_of(b))


def test_a_modules_own_option_wins_over_the_loss():
    callback = EvalCallback([F1Score(ignore_index=0)])
    validate(callback, loss_of)
    assert callback.reports["val"].num_rows == (DATA.tensors[1] != 0).sum()


def test_labels_give_the_count_metrics_and_say_so_once():
    callback = EvalCallback(num_classes=3)
    with our_warnings() as warnings:
        fitted = trainer(callback, max_epochs=3)
        fitted.fit(Echo(lambda b: (b[0].argmax(1), b[1])), loader(), loader())
    assert set(fitted.callback_metrics) == {f"val/{name}" for name in FIVE[:4]}
    assert len(warnings) == 1
    assert "auroc" in warnings[0].lower()


def test_says_once_what_it_took_from_the_loss():
    with our_info_lines() as lines:
        trainer(EvalCallback(), max_epochs=2).fit(Echo(loss_of), loader(), loader())
    assert ["cross_entropy(scores (8, 3)" in line for line in lines] == [True]


def test_a_step_that_returns_predictions_is_searched_for_a_loss_on_few_steps_only():
    original, patched = torch._C._nn.cross_entropy_loss, []

    def returns(batch):
        patched.append(torch._C._nn.cross_entropy_loss is not original)
        return batch[:2]

    validate(EvalCallback(), returns, [loader(), loader()])
    assert patched == [step in (1, 2, 3, 4, 8) for step in range(1, 14)] * 2


def test_weights_ids_and_groups():
    def returns(b):
        sites = ["A" if i % 3 else "B" for i in b[2].tolist()]
        return {"preds": b[0], "y": b[1], "weights": b[2] % 4 + 1.0, "ids": b[2], "groups": {"site": sites}}

    callback = EvalCallback(["accuracy"])
    (result,) = validate(callback, returns)
    logits, target, ids = (tensor.numpy() for tensor in DATA.tensors)
    overall, *sites = (
        metrics.accuracy_score(target[rows], logits[rows].argmax(1), sample_weight=ids[rows] % 4 + 1)
        for rows in (ids >= 0, ids % 3 > 0, ids % 3 == 0)
    )
    assert result == exactly({"val/accuracy": overall, "val/worst_site/accuracy": min(sites)})
    assert callback.reports["val"].slice("site", "B").num_samples == 34


def test_ids_beside_a_loss_count_each_sample_once():
    twice = TensorDataset(*DATA[[*range(101), *range(20)]])
    callback = EvalCallback()
    with our_warnings() as warnings:
        result = validate(callback, lambda b: {"loss": loss_of(b), "ids": b[2]}, loader(twice))
    assert result == [logged(reference(DATA))]
    assert "101 of 121 samples" in warnings[0]


def test_one_id_for_all_tokens_of_a_sample_is_refused():
    def returns(b):
        return {"preds": b[0].flatten(0, 1), "y": b[1][:, 0].repeat_interleave(4), "ids": b[2].repeat_interleave(4)}

    with pytest.raises(ValueError, match="Keep the sample axis"):
        validate(EvalCallback(), returns, loader(dataset(tokens=(4,))))


@pytest.mark.parametrize("names", [None, ("clean", "noisy")])
def test_several_loaders_are_conditions(names):
    other, callback = dataset(40, seed=1), EvalCallback()
    loaders = [loader(), loader(other)]
    results = validate(callback, loaders=dict(zip(names, loaders, strict=True)) if names else loaders)
    first, second = names or ("0", "1")
    wanted = {f"val/{first}/{k}": v for k, v in reference(DATA).items()}
    wanted |= {f"val/{second}/{k}": v for k, v in reference(other).items()}
    assert results == [exactly(wanted)] * 2
    reports = callback.reports["val"]
    assert isinstance(reports, Conditions)
    assert reports.drop(second, "f1") == exactly(reference(DATA)["f1"] - reference(other)["f1"])


def test_loader_names_stay_text():
    names = ["a/b", "a_b", "<b>|$\n", "шум", "x/dataloader_idx_0"]
    callback = EvalCallback(["f1"])
    result = validate(callback, loaders={name: loader() for name in names})[0]
    assert list(callback.reports["val"]) == names
    assert [key.count("/") for key in result] == [2] * 5


def test_intervals_are_on_for_the_test_only():
    for options, levels in (({}, (None, 0.95)), ({"intervals": 0.9}, (0.9, 0.9)), ({"intervals": None}, (None, None))):
        callback = EvalCallback(["accuracy"], **options)
        validate(callback)
        trainer(callback).test(Echo(), loader(), verbose=False)
        assert (callback.reports["val"].confidence, callback.reports["test"].confidence) == levels


@pytest.mark.parametrize("kind", ["map-style", "stream", "combined"])
def test_no_interval_treats_flattened_tokens_as_samples(kind):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(tokens)

    def returns(batch):
        logits, target, _ = batch["a"] if kind == "combined" else batch
        return logits[:, [3, 0, 2]].flatten(0, 1), target[
            :, [3, 0, 2]
        ].flatten()  # The batch does not show this choice.

    tokens, callback = dataset(tokens=(4,)), EvalCallback(["accuracy"], intervals=0.95)
    batches = loader(Stream() if kind == "stream" else tokens)
    if kind == "combined":
        batches = CombinedLoader({"a": batches, "b": loader(tokens)}, "max_size")
    trainer(callback).validate(Echo(returns), batches, verbose=False)
    with pytest.raises(ValueError, match="has no interval"):
        callback.reports["val"].interval("accuracy")


def test_save_predictions():
    callback = EvalCallback(save_predictions=True)
    validate(callback)
    np.testing.assert_array_equal(callback.reports["val"].predictions.scores, DATA.tensors[0])


def test_modules_prefix_and_per_class():
    callback = EvalCallback(
        {"micro": F1Score(average="micro"), "recall": "recall"}, prefix="head", per_class=True, class_names=list("abc")
    )
    (result,) = validate(callback)
    recalls = metrics.recall_score(DATA.tensors[1], DATA.tensors[0].argmax(1), average=None)
    assert result["head/val/micro"] == exactly(reference(DATA)["accuracy"])
    assert [result[f"head/val/recall_per_class/{name}"] for name in "abc"] == exactly(list(recalls))


def test_progress_bar():
    for chosen, shown in ((False, []), (["f1"], ["f1"]), (True, FIVE)):
        fitted = trainer(EvalCallback(prog_bar=chosen))
        fitted.fit(Echo(), loader(), loader())
        assert set(fitted.progress_bar_metrics) == {f"val/{name}" for name in shown}
    with our_warnings() as warnings:
        validate(EvalCallback(prog_bar=["f2"]))
    assert "prog_bar names 'f2'" in warnings[0]


def test_the_report_is_printed_after_a_test(capsys):
    callback = EvalCallback(class_names=["cat", "dog", "fox"])
    trainer(callback).test(Echo(), loader(), verbose=False)
    trainer(callback).validate(Echo(), loader())
    assert "fox" not in capsys.readouterr().out
    trainer(callback).test(Echo(), {"a": loader(), "b": loader()})
    printed = capsys.readouterr().out
    assert repr(callback.reports["test"]["b"]) in printed
    assert repr(callback.reports["test"]) in printed


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda callback: pickle.loads(pickle.dumps(callback))])
def test_a_copy_is_a_callback_of_its_own(clone):
    callback = EvalCallback()
    validate(callback)
    twin = clone(callback)
    assert dict(twin.reports["val"]) == exactly(reference(DATA))
    validate(twin, loaders=loader(dataset(40)))
    assert (callback.reports["val"].num_samples, twin.reports["val"].num_samples) == (101, 40)


@pytest.mark.parametrize(
    "options",
    [
        {"x_axis": "time"},
        {"extract": "logits"},
        {"prefix": 1},
        {"prog_bar": 3},
        {"loss": "mse"},
        {"task": "multi"},
        {"intervals": 95},
    ],
)
def test_a_wrong_option_fails_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EvalCallback(**options)
