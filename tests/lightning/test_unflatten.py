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
@pytest.mark.parametrize("shown_by", ["the batch size", "a vector", "the padding", "nothing"])
def test_a_stream(time_first, shown_by):
    def collate(items):
        batch = torch.utils.data.default_collate(items)
        batch["labels"] = batch["labels"] if shown_by == "the padding" else batch["labels"].clamp(min=0)
        names = ["logits", "labels", "id"] if shown_by == "a vector" else ["logits", "labels"]
        return {name: batch[name].transpose(0, int(time_first and name != "id")) for name in names}

    batches = DataLoader(Stream(), 4, collate_fn=collate)
    batches = batches if shown_by == "the batch size" else DataLoader(list(batches), None)
    report, warnings = run(lambda b: F.cross_entropy(b["logits"].flatten(0, 1), b["labels"].flatten()), batches)
    assert ["which axis" in warning for warning in warnings] == ([True] if shown_by == "nothing" else [])
    assert (report.num_samples, report.flattened) == (24 if time_first and warnings else 7, False)


def test_rows_that_the_batch_does_not_show_stay_flattened():
    data = sentences()
    report, _ = run(lambda b: selected(b, (b["labels"] >= 0) & (b["logits"][..., 0] > 0)), data)
    logits, labels = selected(data, (data["labels"] >= 0) & (data["logits"][..., 0] > 0))
    assert report["accuracy"] == exactly(metrics.accuracy_score(labels, logits.argmax(1)))
    assert report.flattened


def test_an_order_that_was_guessed_wrong_gives_a_warning():
    data = sentences(size=8)
    data["labels"] = data["labels"].clamp(min=0) * (torch.arange(8) >= 4)[:, None]
    _, warnings = run(TOKEN_STEPS["time first"][0], data, mask=False)
    assert "counted for another sample" in warnings[0]
    assert run(TOKEN_STEPS["view"][0], data, mask=False)[1] == []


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


@pytest.mark.parametrize("classes", [(), (3,)])
def test_many_masked_pixels_stay_flattened_and_cost_nothing(classes):
    batch = {"logits": torch.randn(2, 256, 256, *classes), "labels": torch.randint(-1, 2, (2, 256, 256))}
    step, restorer = StepPredictions(*selected(batch, batch["labels"] >= 0), {}), BatchDimRestorer({})
    assert restorer.restore(step, batch, 2).preds is step.preds
    with Operations() as operations:
        assert restorer.restore(step, batch, 2).preds is step.preds
    assert not operations.names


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


def assert_asks_for_the_task(warnings):
    (warning,) = warnings
    assert 'set task="multilabel"' in warning
    assert 'set task="binary"' in warning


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
    assert_asks_for_the_task(warnings)


def test_integer_labels_that_are_all_known_at_first():
    def step(batch):
        return bce(logits_of(batch)[batch["y"] != -1], batch["y"][batch["y"] != -1].float())

    known = KNOWN | (torch.arange(30) < 8)[:, None]
    report, warnings = run(step, {"x": FEATURES, "y": TRUTH.long().masked_fill(~known, -1)}, 8)
    assert_multilabel(report, known)
    assert_asks_for_the_task(warnings)


@pytest.mark.parametrize("target", [lambda y: y.view(-1).float(), lambda y: y.float().view(-1).clamp(0, 1)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("batch_size", [8, 29])
def test_a_plain_flatten_stays_binary(target, dtype, batch_size):
    def step(batch):
        return bce(logits_of(batch).view(-1), target(batch["y"]))

    data = {"x": FEATURES, "y": TRUTH.to(dtype)}
    report, warnings = run(step, data, batch_size)
    wanted = metrics.roc_auc_score(TRUTH.flatten(), logits_of(data).flatten())
    assert (report.task, report["auroc"], report.num_samples) == ("binary", exactly(wanted), 30)
    # Only a view shows that the step selects nothing.
    is_view = target(data["y"]).data_ptr() == data["y"].data_ptr()
    assert ['task="multilabel"' in warning for warning in warnings] == ([] if is_view else [True])
    assert_multilabel(run(step, data, batch_size, task="multilabel")[0], torch.ones_like(KNOWN))


def known_loss(batch):
    return bce(logits_of(batch)[batch["y"] >= 0], batch["y"][batch["y"] >= 0].float())


@pytest.mark.parametrize("options", [{"class_names": list("abcd")}, {"threshold": [0.5] * 4}])
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_options_for_each_label_choose_multilabel(options, sanity_steps):
    batches = DataLoader(items_of({"x": FEATURES, "y": TRUTH}), 8)
    callback = EvalCallback(zero_division=0, **options)
    trainer(callback, num_sanity_val_steps=sanity_steps).fit(Echo(known_loss), batches, batches)
    assert_multilabel(callback.reports["val"], torch.ones_like(KNOWN))


def test_a_number_of_columns_that_varies_shows_tokens():
    batches = [{"x": FEATURES[:8], "y": TRUTH[:8].masked_fill(~KNOWN[:8], -1)}, {"x": FEATURES[8:], "y": TRUTH[8:, :3]}]

    def step(batch):
        return logits_of(batch)[:, : batch["y"].shape[1]][batch["y"] >= 0], batch["y"][batch["y"] >= 0]

    report, _ = run(step, DataLoader(batches, None))
    logits, target = map(torch.cat, zip(*map(step, batches), strict=True))
    assert (report.task, report["auroc"]) == ("binary", exactly(metrics.roc_auc_score(target, logits)))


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


@pytest.mark.parametrize("options", [{}, {"task": "multilabel"}])
def test_a_later_batch_whose_labels_the_step_changes_counts_with_the_earlier_mask(options):
    def changed(batch):
        return torch.where(batch["x"][:, 2:] > 0, batch["y"], 1 - batch["y"]) if len(batch["x"]) < 8 else batch["y"]

    data = {"x": FEATURES, "y": TRUTH, "known": KNOWN}
    report, warnings = run(lambda b: bce(logits_of(b)[b["known"]], changed(b)[b["known"]]), data, 8, **options)
    truth = torch.cat([TRUTH[:24], changed({"x": FEATURES[24:], "y": TRUTH[24:]})])
    assert report["accuracy"] == exactly(((logits_of(data) >= 0) == truth)[KNOWN].double().mean().item())
    assert "which mask" in warnings[0]


@pytest.mark.parametrize("options", [{}, {"task": "multilabel"}, {"save_predictions": True}])
def test_a_later_batch_that_cannot_be_restored_is_left_out_with_a_warning(options):
    def step(batch):
        known = batch["known"] & ((batch["x"][:, 2:] > 0) | (len(batch["x"]) == 8))
        return bce(logits_of(batch)[known], batch["y"][known])

    batches = DataLoader(items_of({"x": FEATURES, "y": TRUTH, "known": KNOWN}), 8)
    callback = EvalCallback(zero_division=0, **options)
    with our_warnings() as warnings:
        trainer(callback, max_epochs=2).fit(Echo(step), batches, batches)
    report = callback.reports["val"]
    assert "in 1 of 4 batches it is unclear" in warnings[0]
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
    assert (report.task, report["auroc"], report.num_samples) == ("binary", exactly(wanted), 7)
    # With neither tokens nor padding, these could be twelve labels that are all known.
    assert len(warnings) == ((inputs, name) == ("the scores", "flattened"))


@pytest.mark.parametrize(
    ("inputs", "filler", "task"),
    [
        (FEATURES, -1, "multilabel"),
        (FEATURES[:, :4], -1, "multilabel"),
        (FEATURES[:, :4], -100, "binary"),
        (FEATURES[:, None, :4], -1, "binary"),
    ],
)
def test_short_tokens_with_gaps_may_be_labels_and_the_task_settles_it(inputs, filler, task):
    def step(batch):
        return known_loss({**batch, "x": batch["x"].flatten(1)})

    data = {"x": inputs, "y": TRUTH.masked_fill(~KNOWN, filler)}
    report, warnings = run(step, data, 8)
    assert report.task == task
    assert_asks_for_the_task(warnings)
    report, warnings = run(step, data, 8, task="binary")
    wanted = metrics.roc_auc_score(TRUTH[KNOWN], logits_of({"x": FEATURES})[KNOWN])
    assert (report["auroc"], warnings) == (exactly(wanted), [])
    report, warnings = run(step, data, 8, task="multilabel")
    assert_multilabel(report, KNOWN)
    assert warnings == []


@pytest.mark.parametrize("inputs", [FEATURES, FEATURES[:, :4]])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_selection_that_leaves_out_nothing_asks_for_the_task(inputs, dtype, has_mask):
    everything = torch.ones_like(KNOWN)
    data = {"x": inputs, "y": TRUTH.to(dtype), **({"known": everything} if has_mask else {})}
    report, warnings = run(known_loss, data, 8)
    assert_asks_for_the_task(warnings)
    if has_mask and dtype == torch.float32:
        assert_multilabel(report, everything)
    else:
        assert report["auroc"] == exactly(metrics.roc_auc_score(TRUTH.flatten(), logits_of(data).flatten()))


def test_predicted_labels_of_a_selection_that_leaves_out_nothing_ask_for_the_task():
    data = {"x": FEATURES, "y": TRUTH}
    _, warnings = run(lambda b: (logits_of(b)[b["y"] >= 0] > 0, b["y"][b["y"] >= 0]), data, 8, metrics=["f1"])
    assert_asks_for_the_task(warnings)


def time_first(items):
    batch = torch.utils.data.default_collate(items)
    return {name: batch[name].transpose(0, 1).contiguous() for name in ("logits", "labels")}


def transposed(batch):
    return batch["logits"].transpose(0, 1), batch["labels"].T


@pytest.mark.parametrize(
    ("step", "collate", "warns"),
    [
        (TOKEN_STEPS["view"][0], time_first, True),
        (whole, time_first, True),
        (transposed, None, True),
        (TOKEN_STEPS["view"][0], None, False),
        (TOKEN_STEPS["time first"][0], None, False),
        (whole, None, False),
    ],
)
def test_square_batches_that_may_be_time_first_warn_of_their_intervals(step, collate, warns):
    data = sentences(size=12, width=6)
    data["labels"] = torch.randint(3, (12, 6), generator=random())
    batches = DataLoader(items_of({name: data[name] for name in ("logits", "labels")}), 6, collate_fn=collate)
    report, warnings = run(step, batches, intervals=0.9)
    assert ["may be time" in warning for warning in warnings] == ([True] if warns else [])
    if warns:
        assert run(step, batches)[1] == []
    else:
        assert report.interval("accuracy") == run(whole, data, intervals=0.9)[0].interval("accuracy")


@pytest.mark.parametrize("step", [TOKEN_STEPS["view"][0], whole])
@pytest.mark.parametrize("shown_by", ["padding", "a smaller batch"])
def test_square_batches_that_show_their_samples_first_get_no_warning(step, shown_by):
    data = sentences(size=12 if shown_by == "padding" else 13, width=6)
    data["labels"] = data["labels"].clamp(min=-100 if shown_by == "padding" else 0)
    batches = DataLoader(items_of(data), 6, collate_fn=lambda items: torch.utils.data.default_collate(items))
    assert run(step, batches, intervals=0.9, ignore_index=-100, mask=False)[1] == []


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("batch_size", [2, 3, 5])
def test_masked_tokens_that_come_time_first(classes, batch_size):
    data = sentences(size=23, width=5, classes=classes)

    def collate(items):
        batch = torch.utils.data.default_collate(items)
        return {name: batch[name].transpose(0, 1) for name in ("logits", "labels")}

    batches = DataLoader(items_of(data), batch_size, collate_fn=collate)
    report, warnings = run(lambda b: selected(b, b["labels"] >= 0), batches, metrics=["accuracy"])
    logits, labels = selected(data, data["labels"] >= 0)
    wanted = metrics.accuracy_score(labels, logits >= 0 if classes == 1 else logits.argmax(1))
    assert (report["accuracy"], report.task == "multilabel") == (exactly(wanted), False)
    assert (report.num_samples, warnings) == (23, []) or batch_size == 5


def test_a_long_signal_with_gaps_stays_binary_with_a_warning():
    signal = torch.randn(6, 20, generator=random())
    data = {"logits": signal, "labels": torch.randint(-1, 2, (6, 20), generator=random(1))}
    report, warnings = run(BINARY_STEPS["masked"], data)
    logits, labels = selected(data, data["labels"] >= 0)
    assert (report.task, report["auroc"]) == ("binary", exactly(metrics.roc_auc_score(labels, logits)))
    assert 'task="multilabel"' in warnings[0]


def test_known_labels_of_the_nodes_of_graphs():
    labels = TRUTH.masked_fill(~KNOWN, -1)
    graphs = list(zip(FEATURES.split([3, 5, 2] * 3), labels.split([3, 5, 2] * 3), strict=True))

    def collate(items):
        return dict(zip("xy", map(torch.cat, zip(*items, strict=True)), strict=True))

    report, warnings = run(known_loss, DataLoader(graphs, 3, collate_fn=collate))
    assert_multilabel(report, KNOWN)
    assert_asks_for_the_task(warnings)
    # With as many graphs as labels, the nodes could be time steps.
    assert 'task="multilabel"' in run(known_loss, DataLoader(graphs, 4, collate_fn=collate))[1][0]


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
