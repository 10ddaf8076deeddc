"""Flattened tokens get their sample axis back, and selected labels their matrix."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset

from lightning_evalkit import EvalCallback
from lightning_evalkit.lightning.predictions.axes.restore_batch_dim import BatchDimRestorer
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from tests.lightning.kit import Echo, exactly, our_warnings, trainer

bce = F.binary_cross_entropy_with_logits
NAN = float("nan")


def run(step, data, batch_size=4, **options):
    """`data` is a dict of columns, or a loader."""
    if isinstance(data, dict):
        data = DataLoader(items_of(data), batch_size)
    callback = EvalCallback(**{"zero_division": 0, **options})
    with our_warnings() as warnings:
        trainer(callback).validate(Echo(step), data, verbose=False)
    return callback.reports["val"], warnings


def items_of(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def random(seed=0):
    return torch.Generator().manual_seed(seed)


def sentences(size=7, width=12, classes=3):
    generator = random()
    real = torch.arange(width) < torch.randint(3, width + 1, (size, 1), generator=generator)
    labels = torch.randint(max(classes, 2), (size, width), generator=generator)
    return {
        "tokens": torch.randint(2, 999, (size, width), generator=generator) * real,
        "attention_mask": real.long(),
        "labels": labels.masked_fill(~real, -100),
        "logits": torch.randn(size, width, classes, generator=generator).squeeze(-1),
        "id": torch.arange(size) + 10,
    }


def selected(batch, mask):
    return batch["logits"][mask], batch["labels"][mask]


def packed(batch, name):
    lengths = batch["attention_mask"].sum(1)
    return torch.nn.utils.rnn.pack_padded_sequence(batch[name], lengths, True, enforce_sorted=False).data


def whole(batch):
    return batch["logits"], batch["labels"]


def shifted(batch):
    return batch["logits"][:, :-1], batch["labels"][:, 1:]


# The rows, and the same with their sample axis.
TOKEN_STEPS = {
    "view": (lambda b: (b["logits"].view(-1, 3), b["labels"].view(-1)), whole),
    "time first": (lambda b: (b["logits"].transpose(0, 1).flatten(0, 1), b["labels"].T.flatten()), whole),
    "shifted": (lambda b: (shifted(b)[0].flatten(0, 1), shifted(b)[1].flatten()), shifted),
    "shifted with a filler": (
        lambda b: (b["logits"].flatten(0, 1), F.pad(b["labels"], (0, 1), value=-100)[:, 1:].flatten()),
        shifted,
    ),
    "masked": (lambda b: selected(b, b["attention_mask"].bool()), whole),
    "shifted and masked": (lambda b: [part[b["attention_mask"][:, 1:] == 1] for part in shifted(b)], shifted),
    "packed": (lambda b: (packed(b, "logits"), packed(b, "labels")), whole),
}


@pytest.mark.parametrize("name", TOKEN_STEPS)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_sentences_are_samples(name, batch_size):
    rows, with_axis = TOKEN_STEPS[name]
    data = sentences()
    report, warnings = run(lambda batch: F.cross_entropy(*rows(batch)), data, batch_size, intervals=0.9)
    logits, labels = with_axis(data)
    counted = labels != -100
    assert report["f1"] == exactly(metrics.f1_score(labels[counted], logits[counted].argmax(1), average="macro"))
    assert (report.num_samples, report.num_rows, report.flattened, warnings) == (7, counted.sum(), False, [])
    wanted, _ = run(with_axis, data, ignore_index=-100, intervals=0.9)
    assert report.interval("accuracy") == pytest.approx(wanted.interval("accuracy"), abs=0.02)


@pytest.mark.parametrize("name", ["view", "time first", "masked"])
@pytest.mark.parametrize("weights", ["per sample", "per row", "like the labels"])
def test_ids_groups_and_weights_keep_fitting(name, weights):
    rows = TOKEN_STEPS[name][0]
    data = sentences()
    data["weight"] = torch.rand(7, 1 if weights == "per sample" else 12, generator=random()).expand(7, 12)

    def step(batch):
        preds, target = rows(batch)
        per_row = rows({**batch, "labels": batch["weight"].contiguous()})[1]
        given = {"per sample": batch["weight"][:, 0], "per row": per_row, "like the labels": batch["weight"]}[weights]
        return {"logits": preds, "y": target, "ids": batch["id"], "groups": {"odd": batch["id"] % 2}, "weights": given}

    report, warnings = run(step, data, 3, ignore_index=-100)
    odd = (data["labels"] != -100) & (data["id"] % 2 == 1)[:, None]
    wanted = metrics.accuracy_score(
        data["labels"][odd], data["logits"][odd].argmax(1), sample_weight=data["weight"][odd]
    )
    assert (report.slice("odd", "1")["accuracy"], report.num_samples, warnings) == (pytest.approx(wanted), 7, [])


@pytest.mark.parametrize("name", ["view", "masked"])
@pytest.mark.parametrize("form", ["per sample", "per row", "like the labels"])
def test_a_mask_keeps_fitting(name, form):
    rows = TOKEN_STEPS[name][0]
    batch = sentences()
    counts = (torch.rand(7, 1 if form == "per sample" else 12, generator=random()) < 0.6).expand(7, 12).contiguous()
    mask = {"per sample": counts[:, 0], "per row": rows({**batch, "labels": counts})[1], "like the labels": counts}[
        form
    ]
    step = BatchDimRestorer({}).restore(StepPredictions(*rows(batch), {}, extras={"mask": mask}), batch, 7)
    kept = step.extras["mask"].reshape(7, -1) & (step.target.reshape(7, -1) != -100)
    assert torch.equal(step.preds.reshape(7, -1, 3)[kept], batch["logits"][counts & (batch["labels"] != -100)])


def test_a_group_for_each_token_keeps_the_tokens_as_rows():
    def step(batch):
        groups = {"even": batch["tokens"].flatten() % 2}
        return {"logits": batch["logits"].flatten(0, 1), "y": batch["labels"].flatten(), "groups": groups}

    data = sentences()
    report, _ = run(step, data, ignore_index=-100)
    even = (data["labels"] != -100) & (data["tokens"] % 2 == 0)
    wanted = metrics.accuracy_score(data["labels"][even], data["logits"][even].argmax(1))
    assert (report.slice("even", "0")["accuracy"], report.flattened) == (exactly(wanted), True)


def test_as_many_tokens_as_classes_and_samples():
    data = sentences(size=6, width=3)
    report, warnings = run(TOKEN_STEPS["view"][0], data, 3)
    wanted = metrics.accuracy_score(data["labels"].flatten(), data["logits"].argmax(2).flatten())
    assert (report["accuracy"], report.num_samples, warnings) == (exactly(wanted), 6, [])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(items_of(sentences()))


@pytest.mark.parametrize("time_first", [False, True])
def test_a_stream(time_first):
    def collate(items):
        batch = torch.utils.data.default_collate(items)
        return {name: part.transpose(0, 1) if time_first and part.ndim > 1 else part for name, part in batch.items()}

    batches = DataLoader(Stream(), 4, collate_fn=collate)
    report, _ = run(lambda b: F.cross_entropy(b["logits"].flatten(0, 1), b["labels"].flatten()), batches)
    assert (report.num_samples, report.flattened) == (7, False)


def test_rows_that_the_batch_does_not_show_stay_flattened():
    data = sentences()
    report, _ = run(lambda b: selected(b, (b["labels"] >= 0) & (b["logits"][..., 0] > 0)), data)
    logits, labels = selected(data, (data["labels"] >= 0) & (data["logits"][..., 0] > 0))
    assert report["accuracy"] == exactly(metrics.accuracy_score(labels, logits.argmax(1)))
    assert report.flattened


def test_an_order_that_was_guessed_wrong_gives_a_warning():
    data = sentences(size=8)
    data["labels"] = data["labels"].clamp(min=0) * (torch.arange(8) >= 4)[:, None]
    _, warnings = run(TOKEN_STEPS["time first"][0], data)
    assert "counted for another sample" in warnings[0]
    assert run(TOKEN_STEPS["view"][0], data)[1] == []


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__.split(".")[0])
        return function(*args, **(kwargs or {}))


def test_plain_flattened_tokens_cost_only_views_after_the_first_batch():
    batch, restorer = sentences(), BatchDimRestorer({})
    step = StepPredictions(*TOKEN_STEPS["view"][0](batch), {})
    restorer.restore(step, batch, 7)
    with Operations() as operations:
        restored = restorer.restore(step, batch, 7)
    assert operations.names <= {"view", "detach", "alias"}
    assert (len(restored.preds), restored.preds.data_ptr()) == (7, batch["logits"].data_ptr())


def test_masked_scores_of_a_language_model_are_not_copied():
    batch = sentences(classes=2000)
    step = StepPredictions(*TOKEN_STEPS["masked"][0](batch), {})
    assert BatchDimRestorer({}).restore(step, batch, 7).preds is step.preds


# Several labels, of which some are unknown.

FEATURES = torch.randn(30, 6, generator=random(1))
TRUTH = (torch.rand(30, 4, generator=random(2)) < torch.tensor([0.2, 0.4, 0.6, 0.8])).float()
KNOWN = torch.rand(30, 4, generator=random(3)) < 0.7


def logits_of(batch):
    return batch["x"][:, :4] + torch.tensor([-3.0, -1, 1, 3])


def assert_multilabel(report, known):
    logits = logits_of({"x": FEATURES})
    areas = [metrics.roc_auc_score(TRUTH[known[:, c], c], logits[known[:, c], c]) for c in range(4)]
    assert (report.task, report.num_samples, report["auroc"]) == ("multilabel", 30, exactly(np.mean(areas)))


# What marks an unknown label, and how the step finds the known ones.
UNKNOWN = {
    "a mask": (0, lambda batch: batch["known"]),
    "isnan": (NAN, lambda batch: ~batch["y"].isnan()),
    "negative": (-1, lambda batch: batch["y"] >= 0),
    "a filler": (255, lambda batch: batch["y"] != 255),
}


@pytest.mark.parametrize("name", UNKNOWN)
@pytest.mark.parametrize("form", [bce, lambda *pair: pair], ids=["loss", "returned"])
@pytest.mark.parametrize(("batch_size", "complete"), [(8, 0), (8, 8), (1, 1), (1, 0), (2, 0)])
def test_selected_labels_are_multilabel(name, form, batch_size, complete):
    filler, known_of = UNKNOWN[name]
    known = KNOWN | (torch.arange(30) < complete)[:, None]
    data = {"x": FEATURES, "y": TRUTH.masked_fill(~known, filler), **({"known": known} if name == "a mask" else {})}
    report, warnings = run(lambda b: form(logits_of(b)[known_of(b)], b["y"][known_of(b)]), data, batch_size)
    assert_multilabel(report, known)
    assert warnings == []


def test_integer_labels_that_are_all_known_at_first():
    def step(batch):
        return bce(logits_of(batch)[batch["y"] != -1], batch["y"][batch["y"] != -1].float())

    known = KNOWN | (torch.arange(30) < 8)[:, None]
    report, warnings = run(step, {"x": FEATURES, "y": TRUTH.long().masked_fill(~known, -1)}, 8)
    assert_multilabel(report, known)
    assert warnings == []
    # Without any gap, the step may as well flatten tokens.
    report, warnings = run(step, {"x": FEATURES, "y": TRUTH.long()}, 8)
    assert_multilabel(report, torch.ones_like(KNOWN))
    assert 'task="binary"' in warnings[0]


def test_labels_of_minus_one_and_one_with_zero_for_unknown():
    def step(batch):
        return bce(logits_of(batch)[batch["y"] != 0], ((batch["y"] + 1) / 2)[batch["y"] != 0])

    assert_multilabel(run(step, {"x": FEATURES, "y": (2 * TRUTH - 1) * KNOWN}, 8)[0], KNOWN)


def test_as_many_known_labels_as_samples():
    known = KNOWN.clone()
    known[:8] = F.one_hot(torch.tensor([0, 3, 1, 2, 2, 0, 1, 3])).bool()
    data = {"x": FEATURES, "y": TRUTH.masked_fill(~known, NAN)}
    assert_multilabel(run(lambda b: bce(logits_of(b)[b["y"] >= 0], b["y"][b["y"] >= 0]), data, 8)[0], known)


def test_a_selection_that_the_batch_does_not_show_gives_the_line_to_add():
    def step(batch):
        return bce(logits_of(batch)[batch["x"][:, 2:] > -0.5], batch["y"][batch["x"][:, 2:] > -0.5])

    report, warnings = run(step, {"x": FEATURES, "y": TRUTH}, 8)
    assert report.task == "binary"
    assert 'EvalCallback(preds="<submodule>", target="y", mask="<key>")' in warnings[0]
    assert run(step, {"x": FEATURES, "y": TRUTH}, 8, task="binary")[1] == []


def test_a_later_batch_that_cannot_be_restored_is_left_out_with_a_warning():
    def step(batch):
        known = batch["known"] & ((batch["x"][:, 2:] > 0) | (len(batch["x"]) == 8))
        return bce(logits_of(batch)[known], batch["y"][known])

    report, warnings = run(step, {"x": FEATURES, "y": TRUTH, "known": KNOWN}, 8)
    assert "those batches do not count" in warnings[0]
    correct = (logits_of({"x": FEATURES}) >= 0) == TRUTH
    assert report["accuracy"] == exactly(correct[:24][KNOWN[:24]].double().mean().item())


BINARY_STEPS = {
    "flattened": lambda b: bce(b["logits"].flatten(), b["labels"].flatten().clamp(min=0).float()),
    "masked": lambda b: bce(b["logits"][b["labels"] >= 0], b["labels"][b["labels"] >= 0].float()),
}


@pytest.mark.parametrize("name", BINARY_STEPS)
@pytest.mark.parametrize("inputs", ["token ids", "embeddings", "the scores"])
def test_binary_tokens_stay_binary(name, inputs):
    data = sentences(classes=1)
    if inputs != "token ids":
        data["tokens"] = torch.zeros(7, 12, 5) if inputs == "embeddings" else data["id"]
    report, warnings = run(BINARY_STEPS[name], data)
    counted = data["labels"] >= (0 if name == "masked" else -100)
    wanted = metrics.roc_auc_score(data["labels"][counted].clamp(min=0), data["logits"][counted])
    assert (report.task, report["auroc"], report.num_samples, warnings) == ("binary", exactly(wanted), 7, [])


def test_padded_labels_without_tokens_stay_binary_with_a_warning():
    data = sentences(classes=1)

    def step(batch):
        return BINARY_STEPS["masked"]({**batch, "logits": data["logits"][batch["id"] - 10]})

    shown = {name: data[name] for name in ("labels", "id")}
    report, warnings = run(step, shown)
    assert report.task == "binary"
    assert 'task="binary"' in warnings[0]
    assert 'task="multilabel"' in warnings[0]
    assert run(step, shown, task="binary")[1] == []
    assert run(step, shown, task="multilabel", metrics=["accuracy"])[0].task == "multilabel"


IMAGES = torch.randn(5, 1, 8, 8, generator=random())
PIXELS = (IMAGES + torch.randn(5, 1, 8, 8, generator=random(1)) > 0).float()


@pytest.mark.parametrize("change", [torch.squeeze, torch.flatten])
@pytest.mark.parametrize("form", [bce, lambda *pair: pair], ids=["loss", "returned"])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_masks_of_one_channel_are_binary(change, form, batch_size):
    report, warnings = run(lambda b: form(change(b["x"]), change(b["y"])), {"x": IMAGES, "y": PIXELS}, batch_size)
    wanted = metrics.roc_auc_score(PIXELS.flatten(), IMAGES.flatten())
    assert (report.task, report.num_samples, report["auroc"], warnings) == ("binary", 5, exactly(wanted), [])


def test_flattened_tokens_with_several_labels():
    data = {"x": IMAGES[:, 0, :, :3], "y": PIXELS[:, 0, :, :3]}
    report, warnings = run(lambda b: (b["x"].flatten(0, 1), b["y"].flatten(0, 1)), data, 2)
    wanted = metrics.roc_auc_score(data["y"].flatten(0, 1), data["x"].flatten(0, 1))
    assert (report.task, report.num_samples, report["auroc"], warnings) == ("multilabel", 5, exactly(wanted), [])
