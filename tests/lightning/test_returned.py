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
    "argmax as target": (THREE, lambda z, y: (z, z.argmax(1)), "accuracy is 1.00 for the returned"),
    "argmax as labels": (
        THREE,
        lambda z, y: {"probs": z.softmax(1), "labels": z.argmax(1)},
        "accuracy is 1.00 for the returned",
    ),
    "sign as target": (ONE, lambda z, y: (z.sigmoid(), z > 0), "accuracy is 1.00 for the returned"),
    "swapped": (TWO, lambda z, y: (y, z.argmax(1)), "disagrees"),
    "swapped, binary": (ONE, lambda z, y: (y, z > 0), "disagrees"),
    "confidence": (TWO, lambda z, y: {"preds": z.argmax(1), "scores": z.softmax(1).amax(1), "y": y}, "disagrees"),
    "top logit": (TWO, lambda z, y: (z.amax(1), y), "disagrees"),
    "binary confidence": (ONE, lambda z, y: (z.abs().sigmoid(), y), "disagrees"),
    "losses": (TWO, lambda z, y: (loss(z, y, reduction="none", label_smoothing=0.2), y), "disagrees"),
    "losses by hand": (TWO, lambda z, y: (-z.log_softmax(1).gather(1, y[:, None]), y), "disagrees"),
    "binary losses": (ONE, lambda z, y: (loss(z, y, reduction="none"), y), "disagrees"),
    "embeddings": (THREE, lambda z, y: (z.repeat(1, 2), y), "disagrees"),
    "embeddings, binary": (ONE, lambda z, y: (z[:, None] * torch.arange(5), y), "disagrees"),
    "another head": (THREE, lambda z, y: (z.flip(1) * 2, y), "If they differ on purpose, add preds=0."),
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
    "a temperature": (THREE, lambda z, y: (z * 1.1, y)),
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


LM_TOKENS = torch.randint(5, (40, 10), generator=torch.Generator().manual_seed(0))
# A perfect language model: each position predicts the next token.
LANGUAGE = TensorDataset(4.0 * F.one_hot(LM_TOKENS.roll(-1, 1)), LM_TOKENS)


def causal_step(batch):
    z, y = batch
    return {"loss": F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten()), "logits": z, "labels": y}


def test_unshifted_labels_get_both_numbers_and_the_line_that_uses_the_loss():
    report, (warning,) = run(causal_step, LANGUAGE, 40)
    assert f"accuracy is {report['accuracy']:.2f} for the returned predictions and 1.00 for the loss's" in warning
    assert 'add preds="loss"' in warning
    report, warnings = run(causal_step, LANGUAGE, preds="loss")
    assert (report["accuracy"], warnings) == (1, [])
    assert len(run(causal_step, LANGUAGE, preds="logits")[1]) == 1


def test_one_of_two_columns_gets_both_numbers():
    z, y, _ = TWO.tensors
    data = TensorDataset(z + 5, y)
    _, (warning,) = run(after_loss(lambda z, y: (z[:, 1], y)), data, 41)
    ours, theirs = metrics.accuracy_score(y, z[:, 1] + 5 >= 0), metrics.accuracy_score(y, z.argmax(1))
    assert f"accuracy is {ours:.2f} for the returned predictions and {theirs:.2f} for the loss's" in warning
    assert run(after_loss(lambda z, y: (z[:, 1], y)), data, preds=0)[1] == []


def test_a_mistake_that_only_a_trained_model_shows_is_found_in_a_later_pass():
    class Learns(Echo):
        def validation_step(self, batch, batch_idx):
            z, y = batch[:2]
            z = z * self.current_epoch
            return {"loss": loss(z, y), "preds": -z, "y": y}

    with our_warnings() as warnings:
        trainer(EvalCallback(zero_division=0), max_epochs=2).fit(Learns(), loader(), loader(THREE))
    assert ["disagrees" in text for text in warnings] == [True]


@pytest.mark.parametrize("flatten", [False, True])
def test_a_time_first_loss_tells_ignore_index(flatten):
    z, y, _ = dataset(40, tokens=(10,)).tensors

    def step(batch):
        z, y = (tensor.transpose(0, 1) for tensor in batch)
        arguments = (z.flatten(0, 1), y.flatten()) if flatten else (z.transpose(1, 2), y)
        F.cross_entropy(*arguments, ignore_index=0)
        return batch

    report, warnings = run(step, TensorDataset(z, y))
    assert (report.num_rows, warnings) == ((y != 0).sum(), [])


@pytest.mark.parametrize("batch_size", [1, 20])
@pytest.mark.parametrize("constant", [False, True])
def test_the_loss_tells_that_small_scores_are_logits(batch_size, constant):
    z, y, _ = ONE.tensors
    small = torch.full_like(z, 0.3) if constant else 0.25 + z / 30
    report, warnings = run(after_loss(lambda z, y: (z, y)), TensorDataset(small, y), batch_size)
    assert (report.scores, report["recall"], warnings) == ("logits", 1, [])


def test_a_sigmoid_that_went_to_a_loss_for_logits_stays_probabilities_with_a_warning():
    z, y, _ = dataset(300, 1).tensors
    report, (warning,) = run(after_loss(lambda z, y: (z, y)), TensorDataset(z.sigmoid(), y))
    assert dict(report) == exactly(reference(TensorDataset(z, y)))
    assert "disagrees" in warning


@pytest.mark.parametrize("data", [THREE, dataset(41, tokens=(4,))], ids=["samples", "tokens"])
def test_the_loss_tells_that_the_target_is_one_hot(data):
    def step(batch):
        z, one_hot = batch[0], F.one_hot(batch[1], 3).float()
        return {"loss": F.cross_entropy(z.flatten(0, -2), one_hot.flatten(0, -2)), "logits": z, "y": one_hot}

    report, warnings = run(step, data)
    assert (dict(report), warnings) == (exactly(reference(data)), [])


LABELS_OF_THE_LOSS = {
    "three classes": (THREE, lambda z, y: (z.argmax(1), y)),
    "one logit": (ONE, lambda z, y: (z > 0, y)),
    "rounded probabilities": (ONE, lambda z, y: {"preds": z.sigmoid().round().long(), "y": y}),
}


@pytest.mark.parametrize(("data", "returns"), LABELS_OF_THE_LOSS.values(), ids=LABELS_OF_THE_LOSS)
def test_returned_labels_get_the_scores_of_their_loss(data, returns):
    report, warnings = run(after_loss(returns), data)
    assert (dict(report), warnings) == (exactly(reference(data)), [])
    assert run(after_loss(returns), data, metrics=["auroc"])[0]["auroc"] == exactly(reference(data)["auroc"])


def test_labels_as_floats_get_the_scores_of_their_loss_and_both_numbers():
    report, (warning,) = run(after_loss(lambda z, y: ((z > 0).float(), y)), ONE, 41)
    z, y, _ = ONE.tensors
    assert dict(report) == exactly(reference(ONE))
    assert f"auroc is {metrics.roc_auc_score(y, z > 0):.2f} for the returned predictions" in warning


@pytest.mark.parametrize("options", [{"threshold": 0.2}, {"num_classes": 3, "average": "micro"}])
def test_options_that_would_read_the_scores_otherwise_keep_the_labels(options):
    z, y, _ = ONE.tensors
    report, _ = run(after_loss(lambda z, y: ((z > 0).long(), y)), ONE, **options)
    assert report["accuracy"] == exactly(metrics.accuracy_score(y, z > 0))


@pytest.mark.parametrize("batch_size", [1, 20])
def test_the_loss_of_another_binary_head_neither_masks_nor_warns(batch_size):
    def step(batch):
        z, y = batch[:2]
        return {"loss": loss(z.mean(1), torch.ones(len(z))), "preds": z > 0, "y": y}

    report, warnings = run(step, LABELS, batch_size, task="binary")
    assert (report.num_rows, warnings) == (123, [])


def test_the_argmax_of_two_tied_logits_keeps_its_values():
    z, y, _ = TWO.tensors
    z = z.round()
    report, _ = run(after_loss(lambda z, y: (z.argmax(1), y)), TensorDataset(z, y))
    assert report["f1"] == exactly(metrics.f1_score(y, z.argmax(1)))
    assert report["auroc"] == exactly(metrics.roc_auc_score(y, z[:, 1] - z[:, 0]))


def test_labels_at_another_threshold_stay_labels_though_the_first_batch_hides_it():
    z, y, _ = ONE.tensors
    z = torch.cat([5 * z[:20].sign(), z[20:]])
    report, warnings = run(after_loss(lambda z, y: (z > -1, y)), TensorDataset(z, y))
    assert report["f1"] == exactly(metrics.f1_score(y, z > -1))
    assert "auroc" not in report
    assert ["no longer those" in text for text in warnings] == [True]


def test_a_module_that_returns_labels_may_log_its_own_auroc():
    class LogsAuroc(Echo):
        def on_validation_epoch_end(self):
            self.log("val/auroc", 0.25)

    fitted = trainer(EvalCallback())
    with our_warnings():
        fitted.fit(LogsAuroc(after_loss(lambda z, y: (z.argmax(1), y))), loader(), loader(THREE))
    assert fitted.callback_metrics["val/auroc"] == 0.25
    assert fitted.callback_metrics["val/f1"].item() == exactly(reference(THREE)["f1"])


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


@pytest.mark.parametrize(
    ("returns", "words"),
    [
        (lambda z, y: (z, y), "macro average over the two classes. For"),
        (lambda z, y: (z.argmax(1), y), "'1' alone. For"),
    ],
)
def test_the_first_message_says_which_average_two_classes_get(returns, words):
    with our_info_lines() as lines:
        run(after_loss(returns), TWO)
    assert [words in line for line in lines] == [True]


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
