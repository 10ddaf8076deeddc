"""Dice and entity F1 through a real Trainer, on two ranks whose sampler pads."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback, F1Score
from tests.images_and_entities import IOB, dice_table, entity_f1, make_masks, make_tags, mean_of, one_hot_masks
from tests.lightning.kit import Echo, loader, on_ranks
from tests.ranks import once, run_ranks
from tests.reference import assert_exact

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = 21


def segmentation_step(batch):
    return {"preds": batch[0], "target": batch[1], "groups": {"site": batch[2]}}


def tagging_step(batch):
    return F.cross_entropy(batch[0].view(-1, len(IOB)), batch[1].view(-1))


def evaluate_both():
    images = TensorDataset(*make_masks("multiclass", SIZE), torch.arange(SIZE) % 3)
    metrics = ["dice", F1Score(average="samples", zero_division=float("nan"))]
    on_images = EvalCallback(metrics, labels=[1, 2, 3], intervals=0.95)
    on_ranks(on_images).validate(Echo(segmentation_step), loader(images, 4), verbose=False)

    predicted, target = make_tags(IOB, SIZE)
    sentences = TensorDataset(3 * torch.eye(len(IOB))[predicted], target)
    on_sentences = EvalCallback(["entity_f1"], class_names=IOB, intervals=0.95)
    (logged,) = on_ranks(on_sentences).validate(Echo(tagging_step), loader(sentences, 4), verbose=False)
    return on_images.reports["val"], on_sentences.reports["val"], logged


@once
def on_two_ranks():
    return run_ranks(evaluate_both, 2)


def test_dice():
    table = dice_table(*one_hot_masks("multiclass", *make_masks("multiclass", SIZE)))
    by_image = [mean_of(row[1:]) for row in table]
    for report, _, _ in on_two_ranks():
        assert_exact([report["dice"], report["f1"]], mean_of(by_image))
        assert_exact(report.slice("site", "1")["dice"], mean_of(by_image[1::3]))
        assert report.interval("dice")[0] < report["dice"] < report.interval("dice")[1]


def test_entities_from_a_flattened_loss():
    for _, report, logged in on_two_ranks():
        assert report.num_samples == SIZE
        assert_exact(logged["val/entity_f1"], entity_f1(IOB, *make_tags(IOB, SIZE)))
        assert report.interval("entity_f1")[0] < report["entity_f1"] < report.interval("entity_f1")[1]
