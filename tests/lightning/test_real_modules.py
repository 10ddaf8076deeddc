"""Sixteen kinds of validation step that public modules have, each unchanged, against scikit-learn."""

import re
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_evalkit import EvalCallback
from tests.lightning.kit import exactly, our_warnings, trainer

N = 23
generator = torch.Generator().manual_seed(0)


def noisy(target, classes, axis=-1):
    """Logits that predict most of the target."""
    one_hot = F.one_hot(target.clamp(min=0), classes).movedim(-1, axis)
    return 2 * one_hot + torch.randn(one_hot.shape, generator=generator)


CLASSES = torch.arange(N) % 3
LOGITS = noisy(CLASSES, 3)
TAGS = (torch.rand(N, 4, generator=generator) < 0.5).float()
TAG_LOGITS = 2 * TAGS - 1 + torch.randn(N, 4, generator=generator) + torch.tensor([-2, 0, 1, 2])
KNOWN = torch.rand(N, 4, generator=generator) < 0.7
PIXELS = torch.randint(3, (N, 5, 6), generator=generator)
PIXEL_LOGITS = noisy(PIXELS, 3, axis=1)
LESIONS = (PIXELS == 0).float()[:, None]
LESION_LOGITS = PIXEL_LOGITS[:, :1] - 1
TOKENS = torch.randint(3, (N, 7), generator=generator)
TOKENS[torch.arange(7) >= torch.randint(2, 8, (N, 1), generator=generator)] = -100
TOKEN_LOGITS = noisy(TOKENS, 3)


def multiclass(logits=LOGITS, target=CLASSES):
    rows, target = logits.flatten(0, -2), target.flatten()
    rows, target = rows[target >= 0], target[target >= 0]
    auroc = metrics.roc_auc_score(target, rows.double().softmax(1), multi_class="ovr")
    return "multiclass", metrics.f1_score(target, rows.argmax(1), average="macro"), auroc


def binary(logits, target):
    logits, target = logits.flatten(), target.flatten()
    return "binary", metrics.f1_score(target, logits >= 0), metrics.roc_auc_score(target, logits)


def known_tags():
    labels = [binary(TAG_LOGITS[rows, label], TAGS[rows, label]) for label, rows in enumerate(KNOWN.T)]
    return "multilabel", sum(f1 for _, f1, _ in labels) / 4, sum(auroc for *_, auroc in labels) / 4


def loader(columns, batch_size=8, collate_fn=None):
    is_dict = isinstance(columns, dict)
    rows = zip(*(columns.values() if is_dict else columns), strict=True)
    samples = [dict(zip(columns, row, strict=True)) if is_dict else row for row in rows]
    return DataLoader(samples, batch_size, collate_fn=collate_fn)


class Net(nn.Module):
    """Returns its input, so that the tests know the scores."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.gain * x


class Base(L.LightningModule):
    batch_size = 8
    collate_fn = None
    columns = (LOGITS, CLASSES)
    expected = staticmethod(multiclass)

    def __init__(self):
        super().__init__()
        self.net = Net()

    @classmethod
    def data(cls):
        return loader(cls.columns, cls.batch_size, cls.collate_fn)


class LogsItsLoss(Base):
    def validation_step(self, batch):
        x, y = batch
        self.log("val_loss", F.nll_loss(self.net(x).log_softmax(1), y))


class MoleculesWithAMask(Base):
    columns = {"features": TAG_LOGITS, "targets": TAGS * KNOWN, "is_measured": KNOWN}  # noqa: RUF012
    expected = staticmethod(known_tags)

    def validation_step(self, batch):
        losses = F.binary_cross_entropy_with_logits(self.net(batch["features"]), batch["targets"], reduction="none")
        return (losses * batch["is_measured"]).sum() / batch["is_measured"].sum()


class AudioTagsWithZeroWeights(Base):
    columns = (TAG_LOGITS, TAGS * KNOWN, KNOWN.float())
    expected = staticmethod(known_tags)

    def validation_step(self, batch):
        audio, tags, weight = batch
        return {"val_loss": F.binary_cross_entropy_with_logits(self.net(audio), tags, weight=weight)}


class SelectsTheKnownLabels(Base):
    columns = (TAG_LOGITS, TAGS.masked_fill(~KNOWN, torch.nan))
    expected = staticmethod(known_tags)

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4, bias=False)
        nn.init.eye_(self.net.weight)

    def validation_step(self, batch):
        x, y = batch
        known = ~y.isnan()
        return nn.BCEWithLogitsLoss()(self.net(x)[known], y[known])


class GraphsWithAMetric(Base):
    columns = {"x": LOGITS, "y": CLASSES}  # noqa: RUF012
    collate_fn = staticmethod(lambda samples: SimpleNamespace(**default_collate(samples)))

    def __init__(self):
        super().__init__()
        self.val_acc = torchmetrics.Accuracy(task="multiclass", num_classes=3)

    def validation_step(self, data):
        self.val_acc(self.net(data.x).softmax(-1), data.y)
        self.log("val_acc", self.val_acc, batch_size=len(data.y))


class TemplateWithACollection(Base):
    def __init__(self):
        super().__init__()
        members = [torchmetrics.F1Score("multiclass", num_classes=3), torchmetrics.AUROC("multiclass", num_classes=3)]
        self.metrics = torchmetrics.MetricCollection(members)

    def validation_step(self, batch):
        self.metrics.update(preds=self.net(batch[0]), target=batch[1])


class AccuracyByHand(Base):
    def validation_step(self, batch):
        images, labels = batch
        self.log("val_acc", (self.net(images).argmax(-1) == labels).float().mean())


class SoftDice(nn.Module):
    def forward(self, logits, masks):
        probabilities = logits.sigmoid()
        return 1 - 2 * (probabilities * masks).sum() / (probabilities.sum() + masks.sum())


class SegmentsWithDice(Base):
    columns = {"image": LESION_LOGITS, "mask": LESIONS}  # noqa: RUF012
    expected = staticmethod(lambda: binary(LESION_LOGITS, LESIONS))

    def __init__(self):
        super().__init__()
        self.criterion = SoftDice()

    def validation_step(self, batch):
        logits = self.net.forward(batch["image"])
        return {"loss": self.criterion(logits, batch["mask"]), "tp": ((logits > 0) * batch["mask"]).sum((2, 3))}


class Jaccard(nn.Module):
    def forward(self, logits, one_hot):
        probabilities = logits.softmax(1)
        overlap = (probabilities * one_hot).sum((0, 2, 3))
        return 1 - (overlap / ((probabilities + one_hot).sum((0, 2, 3)) - overlap)).mean()


class SegmentsOneHotMasks(Base):
    columns = (PIXEL_LOGITS, F.one_hot(PIXELS).movedim(-1, 1).float())
    expected = staticmethod(lambda: multiclass(PIXEL_LOGITS.movedim(1, -1), PIXELS))

    def validation_step(self, batch):
        return Jaccard()(self.net(batch[0]), batch[1])


class Smoothed(nn.Module):
    def forward(self, x, target):
        log_probabilities = x.log_softmax(-1)
        return -(0.9 * log_probabilities.gather(1, target[:, None]).mean() + 0.1 * log_probabilities.mean())


class SmoothsItsLabels(Base):
    def __init__(self):
        super().__init__()
        self.objective = Smoothed()

    def validation_step(self, batch):
        self.log("val_loss", self.objective(self.net(batch[0]), target=batch[1]))


def focal_for_each_class(logits, target):
    total = 0
    for index in range(logits.shape[1]):
        losses = F.binary_cross_entropy_with_logits(logits[:, index], (target == index).float(), reduction="none")
        total += ((1 - torch.exp(-losses)) ** 2 * losses).mean()
    return total


class FocalLoss(nn.Module):
    def forward(self, y_pred, y_true):
        return focal_for_each_class(y_pred, y_true)


class FocalForEachClass(Base):
    columns = (PIXEL_LOGITS, PIXELS)
    expected = SegmentsOneHotMasks.__dict__["expected"]

    def __init__(self):
        super().__init__()
        self.loss_fn = FocalLoss()

    def validation_step(self, batch):
        return self.loss_fn(self.net(batch[0]), batch[1])


class ReturnsOtherKeys(Base):
    def validation_step(self, batch):
        logits = self.net(batch[0])
        return {"y_pred": logits.argmax(1), "y_hat": logits, "y_true": batch[1]}


class ReturnsItsArgmax(Base):
    def validation_step(self, batch):
        logits = self.net(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "preds": logits.argmax(1), "targets": batch[1]}


class ClassifiesTokens(Base):
    columns = {"embeddings": TOKEN_LOGITS, "attention_mask": (TOKENS >= 0).long(), "labels": TOKENS}  # noqa: RUF012
    expected = staticmethod(lambda: multiclass(TOKEN_LOGITS, TOKENS))

    def validation_step(self, batch):
        return F.cross_entropy(self.net(batch["embeddings"]).view(-1, 3), batch["labels"].view(-1))


class SqueezesItsMasks(Base):
    batch_size = 1
    columns = (LESION_LOGITS, LESIONS)
    expected = SegmentsWithDice.__dict__["expected"]

    def validation_step(self, batch):
        return F.binary_cross_entropy_with_logits(self.net(batch[0]).squeeze(), batch[1].squeeze())


class LogsOurKey(Base):
    def validation_step(self, batch):
        self.log("val/f1", 0.5)
        return {"logits": self.net(batch[0]), "label": batch[1]}


class FocalAsAFunction(FocalForEachClass):
    def validation_step(self, batch):
        return focal_for_each_class(self.net(batch[0]), batch[1])


WITHOUT_ARGUMENTS = [
    *(LogsItsLoss, MoleculesWithAMask, AudioTagsWithZeroWeights, SelectsTheKnownLabels, GraphsWithAMetric),
    *(TemplateWithACollection, SegmentsWithDice, SegmentsOneHotMasks, SmoothsItsLabels, FocalForEachClass),
    *(ReturnsOtherKeys, ReturnsItsArgmax, ClassifiesTokens, SqueezesItsMasks),
]


def assert_right(module, callback):
    with our_warnings() as warnings:
        trainer(callback).validate(module(), module.data(), verbose=False)
    report = callback.reports["val"]
    task, *values = module.expected()
    assert (report.task, report.num_samples, warnings) == (task, N, [])
    assert [report["f1"], report["auroc"]] == exactly(values)


@pytest.mark.parametrize("module", WITHOUT_ARGUMENTS)
def test_it_is_right_without_an_argument(module):
    assert_right(module, EvalCallback())


@pytest.mark.parametrize("module", [AccuracyByHand, LogsOurKey, FocalAsAFunction])
def test_the_error_has_a_line_that_makes_it_right(module):
    with pytest.raises(ValueError, match="EvalCallback") as error:
        trainer(EvalCallback()).validate(module(), module.data(), verbose=False)
    first_line = re.search(r"EvalCallback\([^()]*\)", str(error.value))[0]
    assert_right(module, eval(first_line))


def test_flattened_tokens_get_intervals():
    callback = EvalCallback(intervals=0.9)
    trainer(callback).validate(ClassifiesTokens(), ClassifiesTokens.data(), verbose=False)
    report = callback.reports["val"]
    low, high = report.interval("f1")[:2]
    assert low < report["f1"] < high
