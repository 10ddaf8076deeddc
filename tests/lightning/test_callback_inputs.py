"""`EvalCallback(inputs=...)`: a mistake has its own input or none, and the run goes on."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset, default_collate

from lightning_evalkit import EvalCallback, cross_validate
from tests.lightning.kit import QUIET, Echo, dataset, exactly, loader, on_ranks, our_warnings, reference, trainer
from tests.ranks import run_ranks
from tests.shown_inputs import numbered_images, shown, spaced, worst

SIZE = 401
LOGITS, TARGET, IDS = dataset(SIZE).tensors
WORST = worst(LOGITS, TARGET)
IMAGES = numbered_images(SIZE)
ITEMS = [
    {"logits": LOGITS[i], "y": TARGET[i], "image": IMAGES[i], "text": f"{i} words", "ids": IDS[i].repeat(3), "id": i}
    for i in range(SIZE)
]


def pair(batch):
    return batch["logits"], batch["y"]


def only_loss(batch):
    batch.pop("image")
    return F.cross_entropy(*pair(batch))


def labels_and_loss(batch):
    F.cross_entropy(*pair(batch))
    return batch["logits"].argmax(1), batch["y"]


def flipped(batch):
    return batch["logits"].flip(0), batch["y"].flip(0)


def flipped_with_image(batch):
    return {name: batch[name].flip(0) for name in ("logits", "y", "image")}


def flipped_in_place(batch):
    batch.update(flipped_with_image(batch))
    return pair(batch)


def reversing_collate(items):
    return default_collate(items[::-1])


def validate(step, data, make_trainer=trainer, **options):
    callback = EvalCallback(["accuracy"], **options)
    with our_warnings() as warned:
        make_trainer(callback).validate(Echo(step), data, verbose=False)
    return callback.reports["val"], warned


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (pair, {"inputs": "text", "ids": "id"}),
        (pair, {"inputs": "ids", "decode": spaced, "max_score_bytes": 0}),
        (pair, {"inputs": "image", "save_predictions": True}),
        (only_loss, {"inputs": "image"}),
        (labels_and_loss, {"inputs": "image"}),
        (pair, {"inputs": "x", "extract": lambda _, b: {"logits": b["logits"], "y": b["y"], "x": b["text"]}}),
    ],
)
def test_validation_lists_the_mistakes_with_their_inputs(step, options):
    report, warned = validate(step, loader(ITEMS, 100, shuffle=True), **options)
    assert shown(report) == [mistake.id for mistake in report.mistakes] == WORST and not warned


def test_a_position_means_the_batch_also_in_a_fit_with_several_loaders():
    data = TensorDataset(IMAGES, LOGITS, TARGET)
    callback = EvalCallback(inputs=0)
    loaders = [loader(data, 128), loader(TensorDataset(*data[:50]), 128)]
    trainer(callback, limit_train_batches=1).fit(Echo(lambda batch: tuple(batch[1:])), loader(), loaders)
    assert [shown(report) for report in callback.reports["val"].values()] == [WORST, worst(LOGITS[:50], TARGET[:50])]
    assert dict(callback.reports["val"]["0"]) == exactly(reference(dataset(SIZE)))


def test_a_test_shows_the_mistakes_at_the_tuned_threshold():
    logits, target, _ = dataset(SIZE, classes=1).tensors
    data = loader(TensorDataset(logits, target, IMAGES), 128)
    callback = EvalCallback(["f1"], inputs=2, tune_threshold="f1", calibrate="temperature", intervals=None)
    runner, module = trainer(callback), Echo()
    runner.validate(module, data, verbose=False)
    runner.test(module, data, verbose=False)
    report = callback.reports["test"]
    assert abs(report.threshold - 0.5) > 0.05
    assert shown(report) == worst(logits, target, report.temperature, report.threshold - 1e-7)


@pytest.mark.parametrize(
    ("step", "collate_fn"), [(pair, reversing_collate), (flipped_with_image, None), (flipped_in_place, None)]
)
def test_samples_in_another_order_keep_their_inputs_and_claim_no_index(step, collate_fn):
    report, warned = validate(step, loader(ITEMS, 128, collate_fn=collate_fn), inputs="image")
    assert shown(report) == WORST and not warned
    assert all(str(m.id).startswith("position ") or m.id == i for m, i in zip(report.mistakes, WORST, strict=True))


@pytest.mark.parametrize(
    ("step", "message"), [(flipped, "in another order than"), (lambda b: (b["logits"][1:], b["y"][1:]), "be paired")]
)
def test_inputs_that_cannot_be_matched_are_not_shown(step, message):
    sorted_by_class = sorted(ITEMS, key=lambda item: item["y"])
    report, warned = validate(step, loader(sorted_by_class, 24), inputs="image")
    assert shown(report) == [None] * len(report.mistakes) and report.mistakes
    assert sum(message in text for text in warned) == 1 and message in report.notes["inputs"]


def test_rows_that_the_step_selects_with_the_named_mask():
    items = [{**item, "known": item["id"] % 3 > 0} for item in ITEMS]
    options = {"inputs": "text", "mask": "known"}
    report, _ = validate(lambda b: (b["logits"][b["known"]], b["y"][b["known"]]), loader(items, 128), **options)
    assert shown(report) == worst(LOGITS, TARGET.where(IDS % 3 > 0, -1))


@pytest.mark.parametrize("layout", ["flattened", "masked", "time first"])
def test_tokens(layout):
    logits, target, ids = dataset(SIZE, tokens=(5,)).tensors
    target[::2, 3:] = -100

    def collate(items):
        parts = default_collate(items)
        return [part.transpose(0, 1).contiguous() for part in parts] if layout == "time first" else parts

    def step(batch):
        scores, labels = batch[0].flatten(0, 1), batch[1].flatten()
        return F.cross_entropy(
            *((scores[labels >= 0], labels[labels >= 0]) if layout == "masked" else (scores, labels))
        )

    data = loader(TensorDataset(logits, target, ids[:, None].repeat(1, 5)), 100, collate_fn=collate)
    report, warned = validate(step, data, inputs=2, decode=spaced)
    assert shown(report) == worst(logits, target) and not warned


def test_square_batches_of_token_ids_are_not_guessed():
    items = [{**item, "ids": [item["id"]] * 8} for item in ITEMS[:27]]  # They are collated with time first.
    for size in (24, 27):
        report, _ = validate(pair, loader(items[:size], 8), inputs="ids", decode=spaced)
        assert set(shown(report)) == {None} and "which axis" in report.notes["inputs"]
    assert shown(validate(pair, loader(items, 9), inputs="ids", decode=spaced)[0]) == worst(LOGITS[:27], TARGET[:27])


@pytest.mark.parametrize("sanity_steps", [2, 0])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "ids"}, "decode=tokenizer.decode"),
        ({"inputs": "img"}, "inputs=\"img\" is neither .* 'image'"),
        ({"inputs": "ids", "decode": len}, "not a string"),
    ],
)
def test_a_wrong_setup_raises_at_once(options, message, sanity_steps):
    runner = trainer(EvalCallback(**options), num_sanity_val_steps=sanity_steps, limit_train_batches=1)
    with pytest.raises(ValueError, match=message):
        runner.fit(Echo(pair), loader(), loader(ITEMS, 32))
    assert runner.global_step == (0 if sanity_steps else 1)


@pytest.mark.parametrize("failing", ["decode", "inputs"])
def test_a_later_failure_costs_only_the_inputs(failing):
    def step(batch):
        is_broken = failing == "inputs" and module.current_epoch
        return {"logits": batch["logits"], "y": batch["y"], "x": [{}] * len(batch["y"]) if is_broken else batch["ids"]}

    module = Echo(step)
    callback = EvalCallback(inputs="x", decode=lambda ids: None if module.current_epoch else spaced(ids))
    with our_warnings() as warned:
        trainer(callback, max_epochs=3, limit_train_batches=1).fit(module, loader(), loader(ITEMS, 256))
    report = callback.reports["val"]
    assert dict(report) == exactly(reference(dataset(SIZE))) and [mistake.id for mistake in report.mistakes] == WORST
    assert len(warned) == 1 and "input is missing" in warned[0]


def test_decode_needs_inputs_and_can_go_to_a_spawned_process():
    with pytest.raises(ValueError, match="there are no inputs"):
        EvalCallback(decode=spaced)
    callback = pickle.loads(pickle.dumps(EvalCallback(inputs="ids", decode=spaced)))
    trainer(callback).validate(Echo(pair), loader(ITEMS, 256), verbose=False)
    assert shown(callback.reports["val"]) == WORST


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("collate_fn", [None, reversing_collate])
def test_the_pooled_report_of_a_cross_validation(collate_fn, tmp_path):
    options = {"loader": {"collate_fn": collate_fn}, "trainer": {**QUIET, "limit_train_batches": 1}, "intervals": None}
    result = cross_validate(
        lambda: Echo(pair), ITEMS, 2, stratify=False, batch_size=128, log_dir=tmp_path, inputs="image", **options
    )
    assert shown(result.pooled) == WORST
    assert collate_fn or [mistake.id for mistake in result.pooled.mistakes] == WORST


def on_each_rank():
    of_units = [{**item, "y": item["y"] * 0, "unit": item["id"] // 3} for item in ITEMS]
    reports = [
        validate(pair, loader(ITEMS, 64), on_ranks, inputs="image"),
        validate(pair, loader(ITEMS, 64, sampler=[*range(SIZE), *WORST]), on_ranks, inputs="text"),
        validate(pair, loader(ITEMS, 64), on_ranks, inputs="ids", decode=spaced, ids="id", max_score_bytes=0),
        validate(pair, loader(ITEMS, 64, collate_fn=reversing_collate), on_ranks, inputs="image"),
        validate(pair, loader(of_units, 64), on_ranks, inputs="image", unit="unit", aggregate="mean"),
        validate(flipped if torch.distributed.get_rank() else pair, loader(ITEMS, 64), on_ranks, inputs="image"),
    ]
    return [([mistake.id for mistake in report.mistakes], shown(report)) for report, _ in reports]


def test_several_ranks():
    first, second = run_ranks(on_each_rank, 2)
    padded, repeated, past_the_limit, reordered, pooled, one_rank_flips = first
    assert first == second
    assert padded == repeated == past_the_limit == (WORST, WORST)
    assert reordered[1] == WORST and {name[:7] for name in reordered[0]} == {"rank 0,", "rank 1,"}
    margins = LOGITS.softmax(1)[:, 0] - LOGITS.softmax(1).amax(1)
    assert pooled[1] == [3 * unit + margins[3 * unit : 3 * unit + 3].argmin() for unit in pooled[0]] and pooled[0]
    assert set(one_rank_flips[1]) == {None}
