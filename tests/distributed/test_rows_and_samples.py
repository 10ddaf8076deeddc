"""Steps and collate functions whose rows are not the sampler's samples, one by one."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import LoaderTracker
from tests.distributed.setups import DATA, EVERY, TOKENS, Sorting, Stream, flat, from_texts, texts
from tests.lightning.kit import dataset, loader, pair


class Of:
    def __init__(self, size):
        self.size = size


def followed(batches, step, ranks=None):
    coverage, kept = LoaderTracker(batches, ranks or Ranks.alone()), []
    for batch in batches:
        preds, target = step(batch)
        rows = coverage.keep(len(preds), False, target, batch, preds)
        kept.append(preds if rows is None else preds[rows])
    return coverage, torch.cat(kept)


def coverage_of(batches, step):
    coverage, _ = followed(batches, step)
    return coverage.check_coverage([coverage.record()], None)


def on_three(data, seed, step, batcher, **options):
    """The predictions that count."""
    samplers = [batcher(DistributedSampler(data, 3, rank, seed=seed), 12, False) for rank in range(3)]
    loaders = [DataLoader(data, batch_sampler=sampler, **options) for sampler in samplers]
    coverages, kept = zip(*(followed(batches, step, Of(3)) for batches in loaders), strict=True)
    assert not coverages[0].check_coverage([coverage.record() for coverage in coverages], None).notes
    return torch.cat(kept)


def opaque(items):
    """A batch that shows nothing but its labels, as a packed or time-first one."""
    logits, target, _ = torch.utils.data.default_collate(items)
    return logits.numpy(), target


def unpacked(batch):
    """With the rounding that another batch size brings."""
    return torch.from_numpy(batch[0]) * (1 + 1e-7 * len(batch[1])), batch[1]


def sorting(collate):
    return lambda items: collate(sorted(items, key=lambda item: item[2] * 53 % 101))


def sorting_step(labels):
    def step(batch):
        order = (batch[2] * 53 % 101).argsort()
        return batch[0][order], labels(batch[1][order])

    return step


@pytest.mark.parametrize(
    ("data", "collate", "step"),
    [
        (DATA, sorting(opaque), unpacked),
        (dataset(101, 1), sorting(opaque), unpacked),
        (DATA, sorting(texts), from_texts),
        (TOKENS, sorting(opaque), unpacked),
        (TOKENS, sorting(opaque), lambda batch: flat(unpacked(batch))),
        (DATA, None, sorting_step(lambda target: target - 1)),
        (DATA, None, sorting_step(lambda target: F.one_hot(target, 3))),
    ],
)
@pytest.mark.parametrize("batcher", [BatchSampler, Sorting])
def test_sorted_rows_are_exact_or_an_error(data, collate, step, batcher):
    errors = []
    for seed in range(24):
        try:
            kept = on_three(data, seed, step, batcher, collate_fn=collate)
        except ValueError as error:
            errors.append(str(error))
        else:
            torch.testing.assert_close(kept.flatten().sort().values, data.tensors[0].flatten().sort().values)
    assert errors
    assert all("reorders a batch" in error for error in errors)


@pytest.mark.parametrize("classes", [1, 2, 3])
@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize(
    "output", [torch.clone, lambda x: x.bfloat16().float(), lambda x: (x > 0).long(), torch.zeros_like]
)
def test_rows_in_order_are_never_taken_for_sorted(classes, noise, output):
    def step(batch):
        logits, target = unpacked(batch)
        return output(logits + noise * torch.randn_like(logits)), target

    torch.manual_seed(0)
    for seed, batcher in enumerate([BatchSampler, Sorting] * 6):
        assert len(on_three(dataset(101, classes), seed, step, batcher, collate_fn=opaque)) == 101


@pytest.mark.parametrize(("data", "count"), [(DATA, "51 of 101 samples"), (Stream(EVERY[:96]), "48 samples")])
def test_a_step_that_covers_half_of_its_batch(data, count):
    found = coverage_of(loader(data), lambda batch: (batch[0][::2], batch[1][::2]))
    assert count in found.notes["coverage"]
    assert not found.flattened


def test_a_few_batches_of_masked_tokens_may_be_short():
    found = coverage_of(loader(TOKENS), lambda batch: [own[: 2 if 0 in batch[2] else None] for own in flat(batch)])
    assert (found.flattened, found.notes) == (True, {})


@pytest.mark.parametrize(("collate", "step"), [(texts, from_texts), (opaque, unpacked), (None, pair)])
@pytest.mark.parametrize("repeats", [False, True])
def test_equal_labels_do_not_show_that_workers_repeat(collate, step, repeats):
    by_class = DATA.tensors[1].argsort().tolist()
    batches = DataLoader(Stream(by_class[:8] * 2 if repeats else by_class), 8, collate_fn=collate, num_workers=2)
    coverage = LoaderTracker(batches, Ranks.alone())
    batches.num_workers = 0
    for batch in batches:
        preds, target = step(batch)
        coverage.keep(len(preds), False, target, batch, preds)
    assert bool(coverage.check_coverage([coverage.record()], None).notes) == repeats
