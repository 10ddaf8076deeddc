"""Valid set-ups whose values could look like a fault. Each is exact, with no warning, on real ranks."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_evalkit import EvalCallback, Evaluator
from tests.distributed.test_rows_and_samples import TOKEN_STEPS, sequences
from tests.lightning.kit import Echo, dataset, loader, on_ranks, our_warnings, with_ids
from tests.ranks import once, run_ranks


def accuracy_of(preds, target):
    return (preds.argmax(1) == target).sum().item() / len(target)


def validate(batches, returns, **options):
    callback = EvalCallback(["accuracy"], **options)
    on_ranks(callback).validate(Echo(returns), batches, verbose=False)
    return callback.reports["val"]["accuracy"], callback.reports["val"].num_rows


def random_predictions():
    """As dropout or random crops give. test_rows_and_samples.py tries many more passes."""
    data = dataset(61, 1)
    batches = loader(data, 32, sampler=DistributedSampler(data, shuffle=False))
    evaluator = Evaluator(["accuracy"], loader=batches)
    torch.manual_seed(torch.distributed.get_rank())
    counts = set()
    for _ in range(10):
        evaluator.reset()
        for logits, target, _ in batches:
            evaluator.update(logits + torch.randn_like(logits), target)
        counts.add(evaluator.compute().num_samples)
    return counts, {61}


def a_text_twice():
    """The last rank's padded batch also has the text of sample 1, padded to the same width as on its own rank."""
    lengths = [2, 4, 4, 5, 3, 9, 3, 2, 3, 2, 4]
    items = [(torch.arange(length) + 5 + index, index % 3) for index, length in enumerate(lengths)]
    items[8] = items[1]

    def collate(items):
        tokens, labels = zip(*items, strict=True)
        return pad_sequence(tokens, True, 1), torch.tensor(labels)

    def step(batch):
        return F.one_hot(batch[0][:, 0] % 2, 3).float(), batch[1]

    found = validate(DataLoader(items, 2, collate_fn=collate), step, scores="logits")
    return found, (accuracy_of(*step(collate(items))), 11)


def ids_past_the_memory_limit():
    data = dataset(11)
    return validate(loader(data, 2), with_ids, max_score_bytes=100), (accuracy_of(*data.tensors[:2]), 11)


def a_step_looks_at_examples():
    data = dataset(37)
    batches = loader(data, 8, sampler=list(range(37)))

    def step(batch):
        next(iter(model.trainer.val_dataloaders))
        return batch[:2]

    callback = EvalCallback(["accuracy"])
    model = Echo(step)
    on_ranks(callback).validate(model, batches, verbose=False)
    report = callback.reports["val"]
    return (report["accuracy"], report.num_rows), (accuracy_of(*data.tensors[:2]), 37)


class SortsBeforeTransfer(Echo):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        order = batch[0][:, 0].argsort()
        return [part[order] for part in batch]


def sorted_after_collate():
    data = dataset(37)
    callback = EvalCallback(["log_loss"])
    on_ranks(callback).validate(SortsBeforeTransfer(lambda batch: batch[:2]), loader(data, 8), verbose=False)
    return callback.reports["val"]["log_loss"], pytest.approx(F.cross_entropy(*data.tensors[:2]).item())


def tokens(name):
    collate, step = TOKEN_STEPS[name]

    def returns(batch):
        scores, target = step(batch)
        return F.one_hot(scores.long() % 5, 5).float(), target

    data = sequences(0)
    preds, target = returns(collate(data))
    found = validate(DataLoader(data, 8, collate_fn=collate), returns, scores="logits")
    return found, (accuracy_of(preds, target), len(target))


def known_labels():
    """The first batch of rank 0 has all its labels, and those of the other ranks do not."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(37, 6, generator=generator)
    known = torch.rand(37, 4, generator=generator) < 0.7
    known[:: torch.distributed.get_world_size()][:4] = True
    labels = torch.randint(2, (37, 4), generator=generator).float().masked_fill(~known, torch.nan)

    def step(batch):
        return F.binary_cross_entropy_with_logits(batch[0][:, :4][batch[1] >= 0], batch[1][batch[1] >= 0])

    callback = EvalCallback(["auroc"])
    on_ranks(callback).validate(Echo(step), loader(TensorDataset(features, labels), 4), verbose=False)
    areas = [roc_auc_score(labels[known[:, c], c], features[known[:, c], c]) for c in range(4)]
    return (callback.reports["val"]["auroc"], callback.reports["val"].num_samples), (pytest.approx(sum(areas) / 4), 37)


CASES = {
    "known labels": known_labels,
    "random predictions": random_predictions,
    "a text twice": a_text_twice,
    "ids past max_score_bytes": ids_past_the_memory_limit,
    "a step looks at examples": a_step_looks_at_examples,
    "sorted after collate": sorted_after_collate,
    "masked tokens": lambda: tokens("labels unequal to a filler"),
    "graph nodes": lambda: tokens("a batch vector"),
    "sorted by length": lambda: tokens("sorted and masked"),
}


def run_all():
    outcomes = {}
    for name, case in CASES.items():
        with our_warnings() as warnings:
            try:
                outcome = case()
            except ValueError as error:
                outcome = str(error), "no error"
        outcomes[name] = outcome, warnings
    return outcomes


@once
def launched(world_size):
    return run_ranks(run_all, world_size, timeout=300)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_exact(name, world_size):
    for rank in launched(world_size):
        (found, wanted), warnings = rank[name]
        if name == "known labels":  # Nothing in its batch proves that these are labels and not tokens.
            warnings = [text for text in warnings if 'set task="multilabel"' not in text]
        assert (found, warnings) == (wanted, [])
