"""Predictions from what a step passes to a torchmetrics object or to a loss module."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback, EvalWarning
from tests.lightning.kit import Echo, dataset, exactly, loader, our_warnings, reference, trainer

ONE, THREE, TOKENS = dataset(41, 1), dataset(41, 3), dataset(41, tokens=(4,))
ONE_HOT = TensorDataset(THREE.tensors[0], F.one_hot(THREE.tensors[1]).float())


def run(step, data=THREE, options=None, **parts):
    """`step(module, logits, target)`, in a module that has these parts."""
    module = Echo(lambda batch: step(module, *batch[:2]))
    for name, part in parts.items():
        setattr(module, name, part)
    callback = EvalCallback(**options or {})
    with our_warnings() as warnings:
        trainer(callback).validate(module, loader(data, 10), verbose=False)
    report = callback.reports["val"]
    assert [text for text in warnings if not any(note in text for note in report.notes.values())] == []
    return report


def accuracy(**options):
    return tm.Accuracy("multiclass", num_classes=3, **options)


def in_chunks(self, z, y):
    for rows in torch.arange(len(y)).split(3):
        self.a.update(z[rows], y[rows])


def changes_them_afterwards(self, z, y):
    z = z.clone()
    self.a(z, y)
    z.zero_()


METRIC_STEPS = {
    "labels and scores": lambda self, z, y: self.a(z.argmax(1), y) + self.b(z, y),
    "logits and probabilities": lambda self, z, y: self.a(z, y) + self.b(z.softmax(1), y),
    "in chunks": in_chunks,
    "changed afterwards": changes_them_afterwards,
    "in a plain dict": lambda self, z, y: self.by_stage["val"].update(z, y),
    "wrapped": lambda self, z, y: self.wrapped.update(z, y),
    "beside an auxiliary loss": lambda self, z, y: F.cross_entropy(z, y) + F.cross_entropy(-z, y) + self.a(z, y),
    "labels, and a loss module": lambda self, z, y: self.a(z.argmax(1), y) + GeneralizedLoss()(z, y),
}


class GeneralizedLoss(nn.Module):
    def forward(self, output, target):
        return output.mean() + target.sum()


@pytest.mark.parametrize("step", METRIC_STEPS.values(), ids=METRIC_STEPS)
def test_metric_styles(step):
    wrapped = tm.ClasswiseWrapper(accuracy(average=None))
    report = run(step, a=accuracy(), b=accuracy(), by_stage={"val": accuracy()}, wrapped=wrapped)
    assert (report.num_samples, dict(report)) == (41, exactly(reference(THREE)))


def test_scores_that_do_not_predict_the_labels_of_another_metric_are_not_used():
    report = run(lambda self, z, y: self.a(z.argmax(1), y) + self.b(-z, y), a=accuracy(), b=accuracy())
    assert (report["f1"], "auroc" in report) == (exactly(reference(THREE)["f1"]), False)


def test_a_metric_that_is_made_anew_for_each_epoch():
    class Rebuilds(Echo):
        def on_validation_epoch_start(self):
            self.a = accuracy()

    module, callback = Rebuilds(lambda batch: module.a(*batch[:2])), EvalCallback()
    trainer(callback, max_epochs=2).fit(module, loader(), loader(THREE))
    assert dict(callback.reports["val"]) == exactly(reference(THREE))


def test_the_metric_tells_the_task_and_ignore_index():
    z, y, _ = TOKENS.tensors
    report = run(lambda self, z, y: self.a(z.argmax(2), y), TOKENS, a=accuracy(ignore_index=0))
    assert report["accuracy"] == exactly(metrics.accuracy_score(y[y != 0], z.argmax(2)[y != 0]))
    report = run(lambda self, z, y: self.a(z, y.long()), ONE_HOT, a=tm.Accuracy("binary"))
    assert (report.task, report.num_rows) == ("binary", 123)


def test_a_loss_of_torch_comes_before_a_metric_and_a_metric_before_a_loss_module():
    assert dict(run(lambda self, z, y: self.a(-z, y) + F.cross_entropy(z, y), a=accuracy())) == exactly(
        reference(THREE)
    )
    assert dict(run(lambda self, z, y: self.a(z, y) + GeneralizedLoss()(-z, y), a=accuracy())) == exactly(
        reference(THREE)
    )


class ContrastiveLoss(nn.Module):
    def forward(self, embeddings, labels):
        return embeddings.mean()


class TripletLoss(GeneralizedLoss):
    pass


class Pool(nn.Module):
    def forward(self, x, graph_of_node):
        return torch.zeros(3, 3).index_add(0, graph_of_node, x)


REFUSED = {
    "two heads": (lambda self, z, y: self.a(z, y) + self.b(z, (y + 1) % 3), "different predictions or targets"),
    "two models": (lambda self, z, y: self.a(z, y) + self.b(-z, y), "different predictions or targets"),
    "two loss modules": (lambda self, z, y: GeneralizedLoss()(z, y) + GeneralizedLoss()(-z, y), "loss modules on"),
    "regression": (lambda self, z, y: GeneralizedLoss()(z, z / 2) + nn.MSELoss()(z[:, 0], y.float()), "no loss module"),
    "one metric, two inputs": (
        lambda self, z, y: self.a(z, y) + self.a(-z, y),
        "other predictions for the same target",
    ),
    "a triplet loss": (lambda self, z, y: TripletLoss()(z, y), "no loss module"),
    "a pooling layer": (lambda self, z, y: self.pool(z, y).sum(), "no loss module"),
    "embeddings": (lambda self, z, y: ContrastiveLoss()(z, y), "no loss module"),
    "other heads' losses": (
        lambda self, z, y: F.cross_entropy(z, y) + F.cross_entropy(-z, y) + GeneralizedLoss()(2 * z, y),
        "2 losses on different",
    ),
}


@pytest.mark.parametrize(("step", "text"), REFUSED.values(), ids=REFUSED)
def test_what_could_be_several_things_or_none_is_an_error(step, text):
    with pytest.raises(ValueError, match=text):
        run(step, a=accuracy(), b=accuracy(), pool=Pool())


class TargetFirstLoss(nn.Module):
    def forward(self, y_true, y_pred):
        return y_pred.mean()


class CombinedLoss(nn.Module):
    def forward(self, logits, target):
        target += 1
        return GeneralizedLoss()(logits, target) + GeneralizedLoss()(logits.exp(), target)


class AppliesLoss(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x, target):
        return (self.activation(x) * target).mean()


class SmoothedBCE(nn.Module):
    def forward(self, x, target):
        return F.binary_cross_entropy_with_logits(x, 0.9 * F.one_hot(target, 3) + 0.03)


def test_a_named_target_replaces_a_smoothed_one():
    step = lambda self, z, y: F.binary_cross_entropy_with_logits(z, 0.9 * F.one_hot(y, 3) + 0.03)  # noqa: E731
    with pytest.raises(ValueError, match="30 soft targets"):
        run(step)
    assert dict(run(step, options={"target": 1})) == exactly(reference(THREE))


LOSS_STEPS = {
    "smooths for a loss of torch": (THREE, lambda self, z, y: SmoothedBCE()(z, y)),
    "target first": (ONE, lambda self, z, y: TargetFirstLoss()(y.float(), z)),
    "forward itself": (THREE, lambda self, z, y: GeneralizedLoss().forward(z, y)),
    "combined, and in place": (THREE, lambda self, z, y: CombinedLoss()(z, y.clone())),
    "the same twice": (THREE, lambda self, z, y: GeneralizedLoss()(z, y) + TargetFirstLoss()(y, z)),
    "beside a regression": (THREE, lambda self, z, y: GeneralizedLoss()(z, z / 2) + GeneralizedLoss()(z, y)),
    "a hinge loss of torch": (THREE, lambda self, z, y: nn.MultiMarginLoss()(z, y)),
    "tokens": (TOKENS, lambda self, z, y: GeneralizedLoss()(z, y)),
    "a channel for the labels": (TOKENS, lambda self, z, y: GeneralizedLoss()(z.transpose(1, 2), y[:, None].float())),
    "one-hot": (THREE, lambda self, z, y: AppliesLoss(nn.LogSoftmax(1))(z, F.one_hot(y, 3))),
    "one-hot probabilities": (THREE, lambda self, z, y: GeneralizedLoss()(z.double().softmax(1), F.one_hot(y, 3))),
}


@pytest.mark.parametrize(("data", "step"), LOSS_STEPS.values(), ids=LOSS_STEPS)
def test_loss_module_styles(data, step):
    report = run(step, data)
    assert (report.num_samples, dict(report)) == (41, exactly(reference(data)))


def test_a_loss_module_that_makes_its_classes_one_hot_for_a_bce():
    class SigmoidFocalLoss(nn.Module):
        def forward(self, x, target):
            return F.binary_cross_entropy_with_logits(x, F.one_hot(target, 3).float())

    with pytest.warns(EvalWarning, match="passes them one-hot to a BCE"):
        trainer(EvalCallback()).validate(Echo(lambda b: SigmoidFocalLoss()(*b[:2])), loader(THREE), verbose=False)
    report = run(lambda self, z, y: SigmoidFocalLoss()(z, y), options={"task": "multiclass"})
    assert dict(report) == exactly(reference(THREE))


def test_a_step_may_script_or_vectorize_its_loss_module():
    def step(self, z, y):
        torch.jit.script(self.net)
        torch.jit.script(ScriptableLoss())
        torch.vmap(ScriptableLoss())(z[None], y[None])
        torch.vmap(F.cross_entropy)(z[None], y[None])
        return self.net(z), y

    assert run(step, net=nn.Linear(3, 3), options={"zero_division": 0}).num_samples == 41


class ScriptableLoss(nn.Module):
    def forward(self, x, target):
        return F.softplus(x).mean() + target.sum()


def test_a_sigmoid_makes_one_hot_targets_independent_labels():
    report = run(lambda self, z, y: AppliesLoss(torch.sigmoid)(z, y), ONE_HOT)
    assert report["auroc"] == exactly(metrics.roc_auc_score(*ONE_HOT.tensors[::-1]))
    assert report.task == "multilabel"


def test_a_loss_module_tells_ignore_index():
    criterion = GeneralizedLoss()
    criterion.ignore_index = 0
    assert run(lambda self, z, y: criterion(z, y)).num_rows == (THREE.tensors[1] != 0).sum()
