"""Where no loss can be followed, a mask in the batch gets a warning, and tensors that only look like one do not."""

import re

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader

from lightning_evalkit import EvalCallback
from tests.lightning.kit import Echo, exactly, our_warnings, trainer
from tests.lightning.test_masked_losses import KNOWN, LABELS, LOGITS, TRUTH, expected, run, values

generator = torch.Generator().manual_seed(0)
LENGTHS = torch.randint(2, 10, (61,), generator=generator)
REAL = torch.arange(9) < LENGTHS[:, None]
TAGS = torch.randint(3, (61, 9), generator=generator)
TAG_LOGITS = torch.randn(61, 9, 3, generator=generator) + F.one_hot(TAGS)
TOKEN_IDS = torch.randint(2, 99, (61, 9), generator=generator) * REAL
PIXELS = torch.randint(3, (61, 5, 6), generator=generator)
PIXEL_LOGITS = torch.randn(61, 3, 5, 6, generator=generator)
VALID = torch.rand(61, 5, 6, generator=generator) < 0.7


def by_hand(x, y, known):
    return ((F.softplus(x) - x * y) * known).sum()


def returns(x, y, **others):
    return x, y


def option_in(warning):
    return re.search(r'add mask="?([~\w]+)"? to EvalCallback', warning)[1]


class MaskedLoss(nn.Module):
    def forward(self, x, y, known):
        return by_hand(x, y, known)


@pytest.mark.parametrize("loss", [by_hand, torch.compile(MaskedLoss(), backend="eager")], ids=["function", "compiled"])
@pytest.mark.parametrize("mask", [KNOWN, KNOWN.float(), ~KNOWN])
def test_the_line_in_the_warning_gives_the_masked_value(loss, mask):
    def step(x, y, m):
        return {"loss": loss(x, y, m if mask[0, 0] else ~m), "logits": x, "y": y}

    columns = {"x": LOGITS, "y": LABELS, "m": mask}
    report, (warning,) = run(step, columns)
    assert values(report) == expected(torch.ones_like(KNOWN))
    report, warnings = run(step, columns, mask=option_in(warning))
    assert (values(report), warnings) == (expected(), [])
    assert run(step, columns, mask=False)[1] == []


@pytest.mark.parametrize("batch_size", [1, 61])
def test_any_batch_may_be_the_first_to_show_the_mask(batch_size):
    assert option_in(*run(returns, {"x": LOGITS, "y": LABELS, "m": KNOWN}, batch_size)[1]) == "m"


def test_a_name_or_a_boolean_matrix_is_enough_where_the_masked_labels_look_real():
    assert option_in(*run(returns, {"x": LOGITS, "y": TRUTH, "m": KNOWN})[1]) == "m"
    assert option_in(*run(returns, {"x": LOGITS, "y": TRUTH, "known": KNOWN.long()})[1]) == "known"
    assert option_in(*run(returns, {"x": LOGITS, "y": TRUTH, "is_unknown": ~KNOWN})[1]) == "~is_unknown"
    columns = {"x": LOGITS, "y": TRUTH, "m": KNOWN.long()}
    assert option_in(*run(lambda x, y, m: {"logits": x, "y": y, "valid": m}, columns)[1]) == "valid"


class SkipsPaddingLoss(nn.Module):
    def forward(self, x, y):
        return -(x.log_softmax(2).gather(2, y[..., None])[..., 0] * (y != 0)).sum()


def test_a_loss_module_that_masks_by_itself():
    columns = {"x": TAG_LOGITS, "y": TAGS * REAL, "m": REAL.long()}
    _, (warning,) = run(lambda x, y, m: SkipsPaddingLoss()(x, y), columns)
    assert "add ignore_index=0 to EvalCallback" in warning
    report, warnings = run(lambda x, y, m: SkipsPaddingLoss()(x, y), columns, ignore_index=0)
    assert (report.num_rows, warnings) == ((TAGS * REAL).count_nonzero(), [])


class WithAMetric(Echo):
    def __init__(self):
        super().__init__()
        self.net = nn.Identity()
        self.f1 = torchmetrics.F1Score("multilabel", num_labels=4)

    def validation_step(self, batch):
        self.f1.update(self.net(batch[0]), batch[1])
        return by_hand(*batch)


@pytest.mark.parametrize("options", [{}, {"preds": "net", "target": 1}, {"extract": lambda _, batch: batch[:2]}])
def test_other_sources_warn_too_and_once_in_a_fit(options):
    batches = DataLoader(list(zip(LOGITS, LABELS, KNOWN, strict=True)), 16)
    with our_warnings() as warnings:
        trainer(EvalCallback(**options), max_epochs=2).fit(WithAMetric(), batches, batches)
    assert option_in(*warnings) == "2"


TOKEN_STEPS = {
    "whole": returns,
    "flattened": lambda x, y, **others: (x.flatten(0, 1), y.flatten()),
    "time first": lambda x, y, **others: (x.transpose(0, 1).flatten(0, 1), y.T.flatten()),
}


@pytest.mark.parametrize("step", TOKEN_STEPS.values(), ids=TOKEN_STEPS)
def test_padding_that_has_a_class_warns_and_ignored_padding_does_not(step):
    columns = {"x": TAG_LOGITS, "y": TAGS * REAL, "m": REAL.long()}
    report, warnings = run(step, columns, mask=option_in(*run(step, columns)[1]))
    wanted = metrics.accuracy_score(TAGS[REAL], TAG_LOGITS[REAL].argmax(1))
    assert (report["accuracy"], warnings) == (exactly(wanted), [])
    ignored = {"x": TAG_LOGITS, "y": TAGS.masked_fill(~REAL, -100), "attention_mask": REAL.long(), "t": TOKEN_IDS}
    assert run(step, ignored, ignore_index=-100)[1] == []


def test_masked_pixels():
    columns = {"x": PIXEL_LOGITS, "y": PIXELS * VALID, "m": VALID}
    report, warnings = run(returns, columns, mask=option_in(*run(returns, columns)[1]))
    wanted = metrics.accuracy_score(PIXELS[VALID], PIXEL_LOGITS.argmax(1)[VALID])
    assert (report["accuracy"], warnings) == (exactly(wanted), [])


NOT_IN_THE_BATCH = {
    "lengths": (returns, {"x": TAG_LOGITS, "y": TAGS * REAL, "n": LENGTHS}),
    "token ids": (returns, {"x": TAG_LOGITS, "y": TAGS * REAL, "t": TOKEN_IDS}),
    "shifted": (lambda x, y, m: (x[:, :-1], y[:, 1:]), {"x": TAG_LOGITS, "y": TAGS * REAL, "m": REAL}),
    "weights": (returns, {"x": LOGITS, "y": LABELS, "weight": KNOWN * (1.5 + LABELS)}),
    "NaN": (lambda x, y: (x, y.nan_to_num()), {"x": LOGITS[10:], "y": LABELS.masked_fill(~KNOWN, torch.nan)[10:]}),
}


@pytest.mark.parametrize(("step", "columns"), NOT_IN_THE_BATCH.values(), ids=NOT_IN_THE_BATCH)
def test_a_mask_that_the_step_has_to_make_is_to_be_returned(step, columns):
    _, (warning,) = run(step, columns)
    assert 'return it from the step as {"known": mask}' in warning


RARE = (torch.arange(61) % 20 == 0).float()
NO_MASK = {
    "a foreground": {"x": PIXEL_LOGITS, "y": PIXELS, "mask": PIXELS > 0},
    "another structure": {"x": PIXEL_LOGITS, "y": PIXELS * VALID, "edges": ~VALID},
    "a copy of the target": {"x": PIXEL_LOGITS[:, :1], "y": VALID[:, None].float(), "mask": VALID[:, None]},
    "a binary input": {"x": LOGITS, "y": TRUTH, "features": KNOWN.float()},
    "a group without positives, by chance": {"x": LOGITS[:, 0], "y": RARE, "female": torch.arange(61) % 4 == 0},
    "a mask that leaves out nothing": {"x": LOGITS, "y": TRUTH, "known": torch.ones_like(KNOWN)},
    "segments": {"x": TAG_LOGITS, "y": TAGS, "token_type_ids": REAL.long(), "site": LENGTHS},
}


@pytest.mark.parametrize("columns", NO_MASK.values(), ids=NO_MASK)
def test_other_tensors_of_zeros_and_ones_get_no_warning(columns):
    assert run(returns, columns, metrics=["accuracy"])[1] == []


def test_zero_weights_and_a_loss_that_is_seen_to_have_no_mask_get_no_warning():
    columns = {"x": TAG_LOGITS, "y": TAGS * REAL, "known": REAL}
    assert run(lambda x, y, known: {"logits": x, "y": y, "weights": known.float()}, columns)[1] == []
    unmasked = F.binary_cross_entropy_with_logits
    assert run(lambda x, y, known: {"logits": x, "y": y, "loss": unmasked(x, y)})[1] == []


def test_a_flag_of_each_sample_is_a_mask_only_by_its_name():
    flag = torch.arange(61) % 2
    columns = {"x": LOGITS[:, 0], "y": TRUTH[:, 0] * flag}
    assert run(returns, {**columns, "sex": flag})[1] == []
    assert option_in(*run(returns, {**columns, "has_label": flag})[1]) == "has_label"
    assert run(returns, {"x": PIXEL_LOGITS, "y": PIXELS * flag[:, None, None], "label": flag})[1] == []
