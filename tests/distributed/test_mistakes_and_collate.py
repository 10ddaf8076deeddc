"""A custom collate_fn lets the dataset's indices name the mistakes, if it keeps the order of the samples."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_evalkit import EvalCallback, evaluate
from tests.lightning.kit import Echo, dataset, loader, on_ranks, trainer
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
LOGITS, TARGET, _ = dataset().tensors
TEXTS = [{"tokens": torch.arange(2 + 7 * i % 5) + i, "logits": LOGITS[i], "label": TARGET[i]} for i in range(101)]


def pad(items):
    tokens = pad_sequence([item["tokens"] for item in items], batch_first=True)
    return torch.stack([item["logits"] for item in items]), torch.stack([item["label"] for item in items]), tokens


def sort_and_pad(items):
    return pad(sorted(items, key=lambda item: -len(item["tokens"])))


def ids_of_mistakes(make_trainer, collate_fn, **options):
    callback = EvalCallback(["accuracy"])
    make_trainer(callback).test(Echo(), loader(TEXTS, collate_fn=collate_fn, shuffle=True, **options), verbose=False)
    return [mistake.id for mistake in callback.reports["test"].mistakes]


def with_each_collate_fn():
    return ids_of_mistakes(on_ranks, pad), ids_of_mistakes(on_ranks, sort_and_pad)


def test_the_ids_are_right_or_there_are_none():
    expected = [mistake.id for mistake in evaluate(LOGITS, TARGET, ["accuracy"]).mistakes]
    assert len(expected) > 10
    assert ids_of_mistakes(trainer, pad) == ids_of_mistakes(trainer, pad, num_workers=1) == expected
    assert ids_of_mistakes(trainer, sort_and_pad) == []
    assert run_ranks(with_each_collate_fn, 2) == [(expected, [])] * 2
