"""Modules in the styles that people write, unchanged, in a real Trainer, against scikit-learn."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import EvalCallback, EvalWarning
from tests.lightning.kit import our_info_lines

SAMPLES = 41
ORIGINAL = torch._C._nn.cross_entropy_loss
generator = torch.Generator().manual_seed(0)
LABELS = torch.randint(3, (SAMPLES,), generator=generator)
ONE_HOT = F.one_hot(LABELS).float()
LOGITS = torch.randn(SAMPLES, 3, generator=generator) + ONE_HOT
MASKS = torch.randint(4, (SAMPLES, 3, 3), generator=generator)
PIXELS = torch.randn(SAMPLES, 3, 3, 3, generator=generator)


class Module(L.LightningModule):
    """Its network returns its input, so that the tests know the scores. `step(self, x, y)` is the style."""

    def __init__(self, step):
        super().__init__()
        self.step, self.gain = step, nn.Parameter(torch.ones(()))
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x):
        return self.gain * x

    def validation_step(self, batch):
        return self.step(self, **batch) if isinstance(batch, dict) else self.step(self, *batch)

    def training_step(self, batch):
        return self.step(self, *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def loader(*tensors):
    """The last batch has one sample."""
    return DataLoader(TensorDataset(*tensors), batch_size=10)


def trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    return L.Trainer(accelerator="cpu", logger=False, callbacks=list(callbacks), max_epochs=1, **quiet, **options)


def validate(step, data=None, precision=None, **options):
    callback = EvalCallback(**options)
    model = step if isinstance(step, nn.Module) else Module(step)
    trainer(callback, precision=precision).validate(model, data or loader(LOGITS, LABELS), verbose=False)
    return callback.reports["val"]


def assert_multiclass(report, logits=LOGITS, labels=LABELS):
    assert report["accuracy"] == pytest.approx(accuracy_score(labels, logits.argmax(1)), abs=1e-12)
    assert report["f1"] == pytest.approx(f1_score(labels, logits.argmax(1), average="macro"), abs=1e-12)
    expected = roc_auc_score(labels, logits.double().softmax(1), multi_class="ovr")
    assert report["auroc"] == pytest.approx(expected, abs=1e-12)


def logs_only(self, x, y):
    self.log("val_loss", self.criterion(self(x), y))


def returns_losses(self, x, y):
    main, penalty = cross_entropy(self(x), y), self(x).square().mean()
    return {"val_loss": main + penalty, "penalty": penalty}


def returns_loss_and_accuracy(self, x, y):
    return F.cross_entropy(self(x), y), (self(x).argmax(1) == y).float().mean()


def changes_scores_afterwards(self, x, y):
    logits = self(x)
    loss = F.cross_entropy(logits, y)
    logits.sigmoid_().round_()
    return loss


def focal(self, x, y):
    losses = F.cross_entropy(self(x), y, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def plain(self, x, y):
    return F.cross_entropy(self(x), y)


def two_heads(self, x, y):
    return F.cross_entropy(self(x), y) + F.binary_cross_entropy_with_logits(self(x)[:, 0], (y == 0).float())


STYLES = {
    "returns the loss": plain,
    "returns nothing": logs_only,
    "returns a dict of losses": returns_losses,
    "returns loss and accuracy": returns_loss_and_accuracy,
    "changes the scores afterwards": changes_scores_afterwards,
    "focal loss": focal,
    "log_softmax and NLL": lambda self, x, y: nn.NLLLoss()(self(x).log_softmax(1), y),
    "label smoothing": lambda self, x, y: F.cross_entropy(self(x), y, label_smoothing=0.2),
    "one-hot targets": lambda self, x, y: F.cross_entropy(self(x), F.one_hot(y, 3).float()),
    "squeezes": lambda self, x, y: F.cross_entropy(self(x).squeeze(), y.squeeze()),
    "computes the loss twice": lambda self, x, y: {"a": plain(self, x, y), "b": plain(self, x, y)},
    "a regression loss beside": lambda self, x, y: plain(self, x, y) + F.mse_loss(self(x), x),
}


@pytest.mark.filterwarnings("error::lightning_evalkit.EvalWarning")
@pytest.mark.parametrize("style", STYLES)
def test_multiclass_styles(style):
    report = validate(STYLES[style])
    assert (report.num_samples, report.scores) == (SAMPLES, "logits")
    assert_multiclass(report)


def test_dict_batches():
    samples = [{"label": y, "image": x, "path": "a.png"} for x, y in zip(LOGITS, LABELS, strict=True)]
    assert_multiclass(validate(lambda self, label, image, path: plain(self, image, label), DataLoader(samples, 10)))


def test_a_shared_step_serves_training_and_validation_and_is_described_once():
    callback, data = EvalCallback(train=True), loader(LOGITS, LABELS)
    with our_info_lines() as lines:
        trainer(callback).fit(Module(plain), data, data)
    assert_multiclass(callback.reports["train"])
    assert_multiclass(callback.reports["val"])
    # Once for each stage.
    assert ["cross_entropy(scores (10, 3), target (10,))" in line for line in lines] == [True, True]


@pytest.mark.parametrize(
    "step",
    [
        lambda self, x, y: F.binary_cross_entropy_with_logits(self(x), y),
        lambda self, x, y: nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))(self(x)[:, None], y[:, None]),
        lambda self, x, y: nn.BCELoss()(self(x).sigmoid(), y),
    ],
)
@pytest.mark.parametrize("columns", [0, slice(None)], ids=["binary", "multilabel"])
def test_bce_styles(step, columns):
    x, y = LOGITS[:, columns], ONE_HOT[:, columns]
    report = validate(step, loader(x, y))
    assert report["accuracy"] == pytest.approx(accuracy_score(y.flatten(), x.flatten() >= 0), abs=1e-12)
    if report.task == "binary":  # (N, 1, L) is one channel of L places.
        x, y = x.flatten(), y.flatten()
    assert report["auroc"] == pytest.approx(roc_auc_score(y, x), abs=1e-12)


def test_the_loss_tells_that_small_positive_scores_are_logits():
    x, y = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.ones(4)
    step = lambda self, x, y: F.binary_cross_entropy_with_logits(self(x), y)  # noqa: E731
    assert validate(step, loader(x, y), metrics=["accuracy"])["accuracy"] == 1
    assert validate(step, loader(x, y), metrics=["accuracy"], scores="probabilities")["accuracy"] == 0


def test_two_columns_are_two_classes_unless_the_user_says_binary():
    x, y = LOGITS[:, :2], (LABELS == 1).long()
    for options, average in [({}, "macro"), ({"task": "binary"}, "binary"), ({"threshold": 0.5}, "binary")]:
        expected = f1_score(y, x.argmax(1), average=average)
        assert validate(plain, loader(x, y), **options)["f1"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("flatten", [False, True])
def test_segmentation_with_ignore_index(flatten):
    def step(self, x, y):
        if flatten:
            x, y = x.movedim(1, -1).reshape(-1, 3), y.flatten()
        return F.cross_entropy(self(x), y, ignore_index=3)

    assert_multiclass(validate(step, loader(PIXELS, MASKS)), PIXELS.movedim(1, -1)[MASKS < 3], MASKS[MASKS < 3])


def test_multilabel_segmentation():
    y = (PIXELS.roll(1, 0) + PIXELS > 0).float()
    report = validate(lambda self, x, y: F.binary_cross_entropy_with_logits(self(x), y), loader(PIXELS, y))
    rows = [tensor.movedim(1, -1).reshape(-1, 3) for tensor in (y, PIXELS)]
    assert report["auroc"] == pytest.approx(roc_auc_score(*rows), abs=1e-12)


def test_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=20, num_labels=3, initializer_range=0.5, **size)
    bert, tokens = transformers.BertForSequenceClassification(config).eval(), torch.randint(20, (SAMPLES, 5))
    report = validate(lambda self, x, y: bert(input_ids=x, labels=y).loss, loader(tokens, LABELS))
    with torch.no_grad():
        assert_multiclass(report, torch.cat([bert(part).logits for part in tokens.split(10)]))


def test_what_the_step_returns_or_extract_gives_wins():
    assert_multiclass(validate(lambda self, x, y: {"loss": plain(self, -x, y), "logits": x, "y": y}))
    assert_multiclass(validate(lambda self, x, y: plain(self, -x, y), extract=lambda outputs, batch: batch))


def test_an_auxiliary_loss_needs_a_pick():
    def step(self, x, y):
        return plain(self, x, y) + 0.4 * plain(self, -x, y)

    with pytest.raises(ValueError, match=r"(?s)loss=0: cross_entropy.*loss=1: cross_entropy"):
        validate(step)
    assert_multiclass(validate(step, loss=0))
    assert_multiclass(validate(step, loss=1), -LOGITS)


def test_two_callbacks_serve_two_heads():
    callbacks = EvalCallback(loss=0, prefix="kind"), EvalCallback(loss=1, prefix="flag")
    (logged,) = trainer(*callbacks).validate(Module(two_heads), loader(LOGITS, LABELS), verbose=False)
    assert_multiclass(callbacks[0].reports["val"])
    assert logged["flag/val/auroc"] == pytest.approx(roc_auc_score(LABELS == 0, LOGITS[:, 0]), abs=1e-12)


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_a_softmax_before_the_loss_warns_once_and_is_not_applied_twice(loss):
    with pytest.warns(EvalWarning, match="passes probabilities") as caught:
        report = validate(lambda self, x, y: loss(self(x).softmax(1), y))
    assert sum("passes probabilities" in str(warning.message) for warning in caught) == 1
    assert_multiclass(report)


def test_soft_targets_in_a_late_batch_are_refused():
    targets = ONE_HOT.clone()
    targets[-1] = torch.tensor([0.6, 0.4, 0.0])
    with pytest.raises(ValueError, match="Soft targets"):
        validate(plain, loader(LOGITS, targets))


def test_nothing_stays_patched_between_steps_or_after_an_exception():
    patched = []

    def step(self, x, y):
        patched.append(torch._C._nn.cross_entropy_loss is not ORIGINAL)
        if len(patched) > 2:
            raise RuntimeError("out of memory")
        return plain(self, x, y)

    class Between(Module):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert torch._C._nn.cross_entropy_loss is ORIGINAL
            return batch

    with pytest.raises(RuntimeError, match="out of memory"):
        validate(Between(step))
    assert patched == [True] * 3 and torch._C._nn.cross_entropy_loss is ORIGINAL


def test_mixed_precision():
    report = validate(lambda self, x, y: F.cross_entropy(x @ torch.eye(3), y), precision="bf16-mixed")
    assert_multiclass(report, LOGITS.bfloat16())


def test_a_compiled_module_through_fit():
    torch.compiler.reset()
    callback, data = EvalCallback(train=True), loader(LOGITS, LABELS)
    trainer(callback).fit(torch.compile(Module(plain), backend="aot_eager"), data, data)
    assert_multiclass(callback.reports["val"])
    assert_multiclass(callback.reports["train"])
