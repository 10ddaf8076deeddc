"""What a step returns, held against its loss; skipped batches; squeezed batches of one."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch.utils.data import IterableDataset, TensorDataset

from lightning_evalkit import EvalCallback, F1Score
from tests.lightning.kit import Echo, dataset, exactly, loader, our_info_lines, our_warnings, reference, trainer

ONE, TWO, THREE = dataset(41, 1), dataset(41, 2), dataset(41, 3)
LABELS = TensorDataset(THREE.tensors[0], F.one_hot(THREE.tensors[1]))


def run(returns, data=THREE, batch_size=20, **options):
    """The report, and the warnings that are not its notes."""
    callback = EvalCallback(**options)
    with our_warnings() as warnings:
        trainer(callback).validate(Echo(returns), loader(data, batch_size), verbose=False)
    report = callback.reports["val"]
    return report, [text for text in warnings if not any(note in text for note in report.notes.values())]


def loss(z, y, **options):
    if z.ndim == y.ndim:
        return F.binary_cross_entropy_with_logits(z, y.float(), **options)
    return F.cross_entropy(z, y, **options)


def after_loss(returns, **options):
    def step(batch):
        loss(*batch[:2], **options)
        return returns(*batch[:2])

    return step


def sigmoid_as_logits(batch):
    p = batch[0].sigmoid()
    return {"loss": F.binary_cross_entropy(p, batch[1].float()), "logits": p, "labels": batch[1]}


MISTAKES = {
    "argmax as target": (THREE, lambda z, y: (z, z.argmax(1)), "with itself"),
    "argmax as labels": (THREE, lambda z, y: {"probs": z.softmax(1), "labels": z.argmax(1)}, "with itself"),
    "sign as target": (ONE, lambda z, y: (z.sigmoid(), z > 0), "with itself"),
    "swapped": (TWO, lambda z, y: (y, z.argmax(1)), "swaps"),
    "swapped, binary": (ONE, lambda z, y: (y, z > 0), "swaps"),
    "confidence": (TWO, lambda z, y: {"preds": z.argmax(1), "scores": z.softmax(1).amax(1), "y": y}, "confidence"),
    "top logit": (TWO, lambda z, y: (z.amax(1), y), "confidence"),
    "binary confidence": (ONE, lambda z, y: (z.abs().sigmoid(), y), "confidence"),
    "losses": (TWO, lambda z, y: (loss(z, y, reduction="none", label_smoothing=0.2), y), "each sample's loss"),
    "losses by hand": (TWO, lambda z, y: (-z.log_softmax(1).gather(1, y[:, None]), y), "each sample's loss"),
    "binary losses": (ONE, lambda z, y: (loss(z, y, reduction="none"), y), "each sample's loss"),
    "embeddings": (THREE, lambda z, y: (z.repeat(1, 2), y), "embeddings"),
    "embeddings, binary": (ONE, lambda z, y: (z[:, None] * torch.arange(5), y), "embeddings"),
    "sigmoid as logits": (ONE, lambda z, y: {"logits": z.sigmoid(), "y": y}, '"probs"'),
    "softmax as logits": (THREE, lambda z, y: {"logits": z.softmax(1), "y": y}, '"probs"'),
}


@pytest.mark.parametrize(("data", "returns", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_evaluated_with_one_warning(data, returns, cause):
    report, warnings = run(after_loss(returns), data)
    assert len(warnings) == 1
    assert cause in warnings[0]
    extracted, warnings = run(after_loss(returns), data, extract=lambda outputs, batch: outputs)
    assert dict(report) == exactly(dict(extracted))
    assert warnings == []


def test_probabilities_called_logits_beside_their_loss():
    assert '"probs"' in run(sigmoid_as_logits, ONE)[1][0]
    report, warnings = run(sigmoid_as_logits, ONE, scores="probabilities")
    assert (dict(report), warnings) == (exactly(reference(ONE)), [])


LEGITIMATE = {
    "probabilities": (THREE, lambda z, y: (z.softmax(1), y)),
    "log-probabilities": (THREE, lambda z, y: {"logits": z.log_softmax(1), "y": y}),
    "argmax": (THREE, lambda z, y: (z.argmax(1), y)),
    "cast and reshaped": (THREE, lambda z, y: (z.bfloat16(), y.float()[:, None])),
    "positive class": (TWO, lambda z, y: (z.softmax(1)[:, 1], y)),
    "margin": (TWO, lambda z, y: (z[:, 1] - z[:, 0], y)),
    "two columns of one logit": (ONE, lambda z, y: (torch.stack([-z, z], 1), y)),
    "sigmoid": (ONE, lambda z, y: {"probs": z.sigmoid(), "y": y}),
    "another head": (THREE, lambda z, y: (z.flip(1) * 2, y)),
    "another head and target": (THREE, lambda z, y: (z[:, 0], y == 0)),
    "spare classes cut off": (
        TensorDataset(F.pad(THREE.tensors[0], (0, 2)), THREE.tensors[1]),
        lambda z, y: (z[:, :3], y),
    ),
    "a perfect model": (TensorDataset(THREE.tensors[0], THREE.tensors[0].argmax(1)), lambda z, y: (z, y.clone())),
    "one target twice": (THREE, lambda z, y: {"logits": z, "labels": y, "y": y.float()}),
    "multilabel": (LABELS, lambda z, y: (z.sigmoid(), y)),
}


@pytest.mark.parametrize(("data", "returns"), LEGITIMATE.values(), ids=LEGITIMATE)
def test_a_legitimate_return_gets_no_warning(data, returns):
    assert run(after_loss(returns), data)[1] == []


def test_two_targets_that_differ_are_refused():
    with pytest.raises(ValueError, match="'labels' and 'y', which differ"):
        run(lambda b: {"logits": b[0], "labels": b[0].argmax(1), "y": b[1]})


def test_weights_are_announced_once():
    with our_info_lines() as lines:
        report, _ = run(lambda b: {"loss": loss(*b[:2]), "weights": b[2] + 1.0})
    z, y, ids = THREE.tensors
    assert report["accuracy"] == exactly(metrics.accuracy_score(y, z.argmax(1), sample_weight=ids + 1))
    assert [text.count("use the returned 'weights'") for text in lines] == [1]


@pytest.mark.parametrize("data", [THREE, dataset(41, tokens=(4,))], ids=["samples", "tokens"])
def test_the_loss_tells_the_classes_of_labels_in_every_pass(data):
    def step(b):
        return {"loss": loss(b[0].flatten(0, -2), b[1].flatten()), "preds": b[0].argmax(-1), "targets": b[1]}

    callback = EvalCallback(["f1"])
    trainer(callback, max_epochs=2).fit(Echo(step), loader(), loader(data))
    assert callback.reports["val"]["f1"] == exactly(reference(data)["f1"])


def test_labels_of_two_classes_stay_binary_unless_the_user_says():
    step = after_loss(lambda z, y: (z.argmax(1), y))
    assert run(step, TWO)[0].task == "binary"
    assert run(step, TWO, task="multiclass")[0]["f1"] == exactly(reference(TWO)["f1"])


@pytest.mark.parametrize("ignored", [-100, 0])
def test_the_loss_tells_ignore_index(ignored):
    z, y, ids = THREE.tensors
    y = y.masked_fill(ids % 5 == 0, ignored)
    report, _ = run(after_loss(lambda z, y: (z, y), ignore_index=ignored), TensorDataset(z, y))
    assert report["accuracy"] == exactly(metrics.accuracy_score(y[y != ignored], z.argmax(1)[y != ignored]))


@pytest.mark.parametrize("options", [{"ignore_index": 1}, {"metrics": [F1Score(ignore_index=1)]}])
def test_the_users_ignore_index_wins(options):
    report, _ = run(after_loss(lambda z, y: (z, y), ignore_index=0), **options)
    assert report.num_rows == (THREE.tensors[1] != 1).sum()


def test_another_heads_loss_tells_nothing_though_the_first_targets_agree():
    z, y, ids = THREE.tensors
    data = TensorDataset(z, y * (ids >= 20), -z, y.flip(0) * (ids >= 20))
    report, _ = run(lambda b: {"loss": loss(b[0], b[1], ignore_index=0), "preds": b[2], "y": b[3]}, data)
    assert report.num_rows == 41


@pytest.mark.parametrize("first", [0, 20])
@pytest.mark.parametrize("gives", [lambda b: loss(*b[:2]), lambda b: b[:2]], ids=["loss", "returned"])
def test_a_skipped_batch(gives, first):
    report, _ = run(lambda b: None if b[2][0] == first else gives(b))
    assert dict(report) == exactly(reference(THREE, [i for i in range(41) if not first <= i < first + 20]))
    assert "21 of 41 samples: the step gave no predictions" in "".join(report.notes.values())


def test_a_skipped_training_batch():
    class Skips(Echo):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else loss(batch[0] + 0 * self.weight, batch[1])

    callback = EvalCallback(train=True)
    with our_warnings() as warnings:
        trainer(callback).fit(Skips(), loader(THREE, 20), loader(THREE))
    assert dict(callback.reports["train"]) == exactly(reference(THREE, [*range(20), 40]))
    assert len(warnings) == 1


def test_steps_that_never_give_anything_show_the_line_to_add():
    for batch_size in (20, 1):
        with pytest.raises(ValueError, match=r'return \{"preds": logits'):
            run(lambda b: None, batch_size=batch_size)
    fitted = trainer(EvalCallback())
    with pytest.raises(ValueError, match=r'return \{"preds": logits'):
        fitted.fit(Echo(lambda b: None), loader(), loader())
    assert fitted.global_step == 0


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


FORMS = {"loss": loss, "tuple": lambda z, y: (z, y), "dict": lambda z, y: {"logits": z, "y": y}}


@pytest.mark.parametrize("batch_size", [1, 20])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("data", [ONE, THREE, LABELS, Stream(LABELS)], ids=["binary", "classes", "labels", "stream"])
def test_squeezed_batches_of_one(data, form, batch_size):
    whole, _ = run(lambda b: b[:2], data, 41)
    report, warnings = run(lambda b: form(b[0].squeeze(), b[1].squeeze()), data, batch_size)
    assert (report.task, report.num_samples, dict(report)) == (whole.task, 41, exactly(dict(whole)))
    assert warnings == []


def test_flattened_rows_of_one_sample_stay_rows():
    def flat(b):
        return loss(b[0].flatten(), b[1].flatten())

    tokens = TensorDataset(*LABELS.tensors, torch.arange(123).view(41, 3) + 2)
    for report, _ in (run(flat, LABELS), run(flat, tokens, 1), run(flat, LABELS, 1, task="binary")):
        assert (report.task, report.num_rows) == ("binary", 123)


def test_one_samples_loss_and_accuracy_are_no_predictions():
    report, _ = run(lambda b: (loss(*b[:2]), (b[0].argmax(1) == b[1]).sum()), batch_size=1)
    assert dict(report) == exactly(reference(THREE))


def test_the_loss_tells_the_same_when_the_step_drops_the_ignored_rows():
    z, y, _ = THREE.tensors
    report, _ = run(after_loss(lambda z, y: (z.argmax(1)[y != 0], y[y != 0]), ignore_index=0))
    wanted = metrics.f1_score(y[y != 0], z.argmax(1)[y != 0], labels=[1, 2], average="macro")
    assert report["f1"] == exactly(wanted)
