"""A step that masks its loss gets the masked value, and any other use of an unreduced loss changes nothing."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader

from lightning_evalkit import EvalCallback
from tests.lightning.kit import Echo, exactly, our_warnings, trainer

generator = torch.Generator().manual_seed(0)
TRUTH = (torch.rand(61, 4, generator=generator) < 0.4).float()
LOGITS = 3 * TRUTH - 1.5 + torch.randn(61, 4, generator=generator)
KNOWN = torch.rand(61, 4, generator=generator) < 0.6
KNOWN[:10] = True  # The first batch does not show the mask.
LABELS = TRUTH * KNOWN
COLUMNS = {"x": LOGITS, "y": LABELS, "known": KNOWN}


def run(step, columns=COLUMNS, batch_size=10, **options):
    """The report and our warnings. `step` takes the columns of a batch."""
    samples = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    callback = EvalCallback(**options)
    with our_warnings() as warnings:
        trainer(callback).validate(Echo(lambda batch: step(**batch)), DataLoader(samples, batch_size), verbose=False)
    return callback.reports["val"], warnings


def expected(known=KNOWN, logits=LOGITS, labels=LABELS):
    pairs = [(labels[:, label][rows], logits[:, label][rows]) for label, rows in enumerate(known.T)]
    f1 = sum(metrics.f1_score(y, x >= 0) for y, x in pairs) / len(pairs)
    auroc = sum(metrics.roc_auc_score(y, x) for y, x in pairs) / len(pairs)
    return exactly((f1, auroc))


def values(report):
    return report["f1"], report["auroc"]


def each(x, y, **options):
    return F.binary_cross_entropy_with_logits(x, y, reduction="none", **options)


def focal_weight(x, y):
    p = x.sigmoid()
    return (1 - (p * y + (1 - p) * (1 - y))) ** 2


def in_place(x, y, known):
    loss = each(x, y)
    loss *= known
    return loss.mean()


def assigned(x, y, known):
    loss = each(x, y)
    loss[~known] = 0
    return loss.mean()


def positives_apart(x, y, known):
    loss = each(x, y) * known
    return 3 * (loss * y).sum() + (loss * (1 - y)).sum()


class EachLoss(nn.Module):
    def forward(self, x, y):
        return F.softplus(x) - x * y


MASKED = {
    "times a bool mask": lambda x, y, known: (each(x, y) * known).sum() / known.sum(),
    "times a float mask": lambda x, y, known: (known.float() * each(x, y)).mean(),
    "in place": in_place,
    "assigned": assigned,
    "selected": lambda x, y, known: each(x, y)[known].mean(),
    "masked_select": lambda x, y, known: each(x, y).masked_select(known).mean(),
    "where": lambda x, y, known: torch.where(known, each(x, y), torch.zeros_like(y)).sum(),
    "where, negated": lambda x, y, known: torch.where(~known, 0, each(x, y)).sum(),
    "masked_fill": lambda x, y, known: each(x, y).masked_fill(~known, 0).mean(),
    "flattened afterwards": lambda x, y, known: (each(x, y).view(-1) * known.view(-1)).mean(),
    "a mean for each label": lambda x, y, known: ((each(x, y) * known).sum(0) / known.sum(0).clamp(min=1)).mean(),
    "zero weights": lambda x, y, known: F.binary_cross_entropy_with_logits(x, y, weight=known.float()),
    "weights times a mask": lambda x, y, known: F.binary_cross_entropy(x.sigmoid(), y, weight=known * (1 + y)),
    "unreduced with zero weights": lambda x, y, known: each(x, y, weight=known.float()).mean(1).mean(),
    "focal and masked": lambda x, y, known: (each(x, y) * focal_weight(x, y) * torch.arange(1, 5) * known).mean(),
    "positives apart": positives_apart,
    "by indices": lambda x, y, known: each(x, y)[known.nonzero(as_tuple=True)].mean(),
    "a loss module's result": lambda x, y, known: (EachLoss()(x, y) * known).mean(),
    "a weight in some batches": lambda x, y, known: {
        "loss": F.binary_cross_entropy_with_logits(x, y, None if known.all() else known.float()),
        "logits": x,
        "y": y,
    },
    "beside returned predictions": lambda x, y, known: {"loss": in_place(x, y, known), "logits": x, "y": y},
    "beside returned labels": lambda x, y, known: {"loss": in_place(x, y, known), "preds": x > 0, "y": y},
    "selected for the loss, and returned whole": lambda x, y, known: {
        "loss": F.binary_cross_entropy_with_logits(x[known], y[known]),
        "probs": x.sigmoid(),
        "y": y,
    },
    "the mask is returned too": lambda x, y, known: {"loss": in_place(x, y, known), "mask": known},
}


@pytest.mark.parametrize("step", MASKED.values(), ids=MASKED)
def test_a_masked_loss_gives_the_masked_value(step):
    report, warnings = run(step)
    assert (values(report), warnings) == (expected(), [])


@pytest.mark.parametrize("unknown", [float("nan"), -1.0])
def test_the_mask_can_come_from_the_labels(unknown):
    def step(x, y):
        known = y >= 0
        return (each(x, torch.where(known, y, 0.5)) * known.float()).mean()

    report, warnings = run(step, {"x": LOGITS, "y": LABELS.masked_fill(~KNOWN, unknown)})
    assert (values(report), warnings) == (expected(), [])


FIRST_BATCH_UNKNOWN = KNOWN & (torch.arange(61) >= 10)[:, None]


def selected_and_returned(x, y, known):
    return {"loss": F.binary_cross_entropy_with_logits(x[known], y[known]), "logits": x, "y": y}


@pytest.mark.parametrize("batch_size", [1, 2, 10])
@pytest.mark.parametrize("step", [in_place, selected_and_returned, lambda x, y, known: in_place(x, y, known.squeeze())])
def test_a_first_batch_without_a_known_label(step, batch_size):
    known = FIRST_BATCH_UNKNOWN
    report, warnings = run(step, {"x": LOGITS, "y": TRUTH * known, "known": known}, batch_size)
    assert (values(report), warnings) == (expected(known), [])


def test_a_loss_that_is_left_out_before_any_mask_was_seen_gets_a_warning():
    def step(x, y, known):
        return selected_and_returned(x, y, known) if known.any() else {"logits": x, "y": y}

    _, (warning,) = run(step, {**COLUMNS, "known": FIRST_BATCH_UNKNOWN})
    assert 'add mask="known"' in warning


SUBGROUP_IS_LOGGED = {
    "returned": lambda x, y, known: ((loss := each(x, y))[known].mean(), loss)[1],
    "as a list": lambda x, y, known: ((loss := each(x, y))[known].mean(), loss.tolist())[0],
    "beside predictions": lambda x, y, known: {
        "part": each(x, y)[known].mean(),
        "loss": F.binary_cross_entropy_with_logits(x, y),
        "logits": x,
        "y": y,
    },
}


@pytest.mark.parametrize("step", SUBGROUP_IS_LOGGED.values(), ids=SUBGROUP_IS_LOGGED)
def test_the_loss_of_a_subgroup_beside_the_whole_does_not_mask(step):
    report, (warning,) = run(step)
    assert values(report) == expected(torch.ones_like(KNOWN))
    assert "both with a mask and without" in warning


def test_weights_by_class_and_the_loss_of_one_class_are_no_mask():
    x, y = LOGITS[:, :3], TRUTH[:, :2].sum(1).long()
    steps = [
        lambda x, y: (F.cross_entropy(x, y, reduction="none") * torch.tensor([0, 0.5, 2])[y]).mean(),
        lambda x, y: F.cross_entropy(x, y, reduction="none")[y == 1].mean(),
    ]
    for step in steps:
        assert run(step, {"x": x, "y": y}, 61)[0].num_rows == 61


def test_a_mask_for_each_sample():
    columns = {"x": LOGITS, "y": LABELS, "known": KNOWN[:, 0]}
    report, warnings = run(lambda x, y, known: (each(x, y).mean(1) * known).mean(), columns)
    assert (values(report), warnings) == (expected(KNOWN[:, :1].expand(-1, 4)), [])


def test_masked_tokens_of_a_cross_entropy():
    x, y = torch.randn(61, 4, 3, generator=generator), torch.randint(3, (61, 4), generator=generator)

    def step(x, y, known):
        losses = F.cross_entropy(x.flatten(0, 1), y.flatten(), reduction="none")
        return (losses.view(y.shape) * known).sum()

    report, warnings = run(step, {"x": x, "y": y, "known": KNOWN.long()})
    assert (report["accuracy"], warnings) == (exactly(metrics.accuracy_score(y[KNOWN], x.argmax(2)[KNOWN])), [])


def hard_examples(x, y):
    loss = each(x, y)
    return loss[loss > 0.3].mean() + loss.flatten().topk(2).values.mean()


def from_its_loss(x, y):
    loss = each(x, y)
    return ((1 - torch.exp(-loss)) ** 2 * loss).mean()


UNMASKED = {
    "focal": lambda x, y: (each(x, y) * focal_weight(x, y) * (0.25 * y + 0.75 * (1 - y))).mean(),
    "focal, from its loss": from_its_loss,
    "focal, as a weight": lambda x, y: F.binary_cross_entropy_with_logits(x, y, weight=focal_weight(x, y)),
    "hard examples": hard_examples,
    "positives apart": lambda x, y: positives_apart(x, y, torch.ones_like(y)),
    "a label of weight zero": lambda x, y: (each(x, y) * torch.arange(4)).mean(),
    "returned whole": each,
}


@pytest.mark.parametrize("scale", [1, 40], ids=["ordinary", "saturated"])
@pytest.mark.parametrize("step", UNMASKED.values(), ids=UNMASKED)
def test_a_loss_without_a_mask_counts_everything_and_stays_quiet(step, scale):
    report, warnings = run(step, {"x": scale * LOGITS, "y": TRUTH})
    assert (values(report), warnings) == (expected(torch.ones_like(KNOWN), labels=TRUTH), [])


def test_a_mask_in_the_batch_that_the_loss_does_not_use_is_not_used():
    report, warnings = run(lambda x, y, known: from_its_loss(x, y))
    assert (values(report), warnings) == (expected(torch.ones_like(KNOWN)), [])


class HandWritten(nn.Module):
    def forward(self, x, y, known):
        return ((F.softplus(x) - x * y) * known).mean()


class MaskedLoss(HandWritten):
    pass


UNSEEN = {
    "a dot product": lambda x, y, known: each(x, y).flatten() @ known.float().flatten(),
    "transposed": lambda x, y, known: (each(x, y).T * known.T).mean(),
    "masked arguments": lambda x, y, known: F.binary_cross_entropy_with_logits(x * known, y * known),
    "with and without": lambda x, y, known: (each(x, y) * known).mean() + 0 * F.binary_cross_entropy_with_logits(x, y),
    "a loss module's argument": lambda x, y, known: MaskedLoss()(x, y, known),
    "compiled": torch.compile(lambda x, y, known: (each(x, y) * known).mean(), backend="aot_eager", fullgraph=True),
    "returned only": lambda x, y, known: {"logits": x, "y": y, "mask": known},
}


@pytest.mark.parametrize("step", UNSEEN.values(), ids=UNSEEN)
def test_a_mask_that_cannot_be_observed_gets_a_warning_with_the_fix(step):
    unmasked, (warning,) = run(step)
    assert unmasked["auroc"] != pytest.approx(expected().expected[1], abs=0.01)
    report, warnings = run(step, mask=re.search(r'add mask="(\w+)" to EvalCallback', warning)[1])
    assert (values(report), warnings) == (expected(), [])
    report, warnings = run(step, mask=False)
    assert (values(report), warnings) == (values(unmasked), [])


def test_zeros_that_come_from_the_predictions_are_no_mask():
    report, (warning,) = run(lambda x, y: each(x, y)[x.abs() < 1].mean(), {"x": LOGITS, "y": TRUTH})
    assert values(report) == expected(torch.ones_like(KNOWN), labels=TRUTH)
    assert "the batch does not show why" in warning


def test_a_selection_that_the_batch_does_not_show_disagrees_with_what_is_returned():
    def step(x, y):
        return {"loss": F.binary_cross_entropy_with_logits(x[x.abs() < 1], y[x.abs() < 1]), "logits": x, "y": y}

    _, (warning,) = run(step, {"x": LOGITS, "y": TRUTH}, 61)
    assert "disagrees" in warning


def test_real_labels_that_the_loss_leaves_out_get_a_warning():
    report, (warning,) = run(selected_and_returned, {**COLUMNS, "y": TRUTH})
    assert values(report) == expected()
    assert "add mask=False" in warning


def test_a_selection_beside_a_loss_of_all_rows_does_not_mask_and_gets_a_warning():
    def step(x, y, known):
        return {**selected_and_returned(x, y, known), "all": F.binary_cross_entropy_with_logits(x, y)}

    report, (warning,) = run(step, {name: column[10:] for name, column in COLUMNS.items()})
    assert values(report) == expected(torch.ones_like(KNOWN[10:]), LOGITS[10:], LABELS[10:])
    assert 'add mask="known"' in warning


def test_the_followed_loss_stays_an_ordinary_tensor():
    kept = []
    reduce = torch.compile(lambda loss, known: (loss * known).sum(), backend="aot_eager", fullgraph=True)

    def step(x, y, known):
        with torch.inference_mode(False), torch.enable_grad():
            x, y, known = x.clone().requires_grad_(), y.clone(), known.clone()
            loss = each(x, y)
            scaled = loss * known
            total = scaled.sum() + reduce(loss, known) + torch.cat([loss, scaled]).max()
            kept.append((loss, scaled, copy.deepcopy(scaled.detach()), total, *torch.autograd.grad(total, x)))
        return total

    run(step, {name: torch.cat([column] * 3) for name, column in COLUMNS.items()}, batch_size=61)
    step(**COLUMNS)
    *passes, alone = kept
    assert len(passes) == 3
    for watched in passes:
        assert all(type(tensor) is torch.Tensor for tensor in watched)
        assert all(map(torch.equal, watched, alone))
