"""Steps and collate functions whose rows are not the sampler's samples, one by one. The ranks run in turn."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset, default_collate

from lightning_evalkit.distributed.sampling import LoaderTracker, start_recording
from tests.distributed.setups import (
    DATA,
    EVERY,
    TOKENS,
    Contiguous,
    OwnOrder,
    Shuffling,
    Sorting,
    Stream,
    flat,
    from_texts,
    texts,
)
from tests.lightning.kit import dataset, loader, pair


class Owner:
    pass


def followed(batches, step, world_size=1, sees_batch=True):
    """The tracker after a pass, the predictions that count, and all predictions."""
    owner = Owner()
    start_recording(batches, owner, needs_batches=not sees_batch)
    tracker = LoaderTracker(batches, SimpleNamespace(size=world_size))
    kept, everything = [], []
    for batch in batches:
        preds, target = step(batch)
        rows = tracker.keep(len(preds), target=target, preds=preds, batch=batch if sees_batch else None)
        kept.append(preds if rows is None else preds[rows])
        everything.append(preds)
    return tracker, torch.cat(kept), torch.cat(everything)


def coverage_of(batches, step):
    tracker, *_ = followed(batches, step)
    return tracker.check_coverage([tracker.record()], None)


def on_three(data, seed, step, batcher=BatchSampler, batch_size=12, sees_batch=True, **options):
    """The predictions that count, all predictions, and the warning. Without a seed, nothing is shuffled."""
    shards = [DistributedSampler(data, 3, rank, seed is not None, seed or 0) for rank in range(3)]
    loader_class = options.pop("loader_class", DataLoader)
    loaders = [loader_class(data, batch_sampler=batcher(shard, batch_size, False), **options) for shard in shards]
    trackers, kept, everything = zip(*(followed(batches, step, 3, sees_batch) for batches in loaders), strict=True)
    notes = trackers[0].check_coverage([tracker.record() for tracker in trackers], None).notes
    return torch.cat(kept), torch.cat(everything), notes.get("coverage")


def same_values(first, second):
    return first.numel() == second.numel() and torch.allclose(first.flatten().sort()[0], second.flatten().sort()[0])


def opaque(items):
    logits, target, _ = default_collate(items)
    return logits.numpy(), target


def unpacked(batch):
    """With the rounding that another batch size brings."""
    return torch.from_numpy(batch[0]) * (1 + 1e-7 * len(batch[1])), batch[1]


def only_labels(items):
    """As a tokenizer does, it changes all but the labels."""
    logits, target, _ = default_collate(items)
    return (2 * logits).numpy(), target


def halved(batch):
    return torch.from_numpy(batch[0]) / 2, batch[1]


def sorting(collate):
    return lambda items: collate(sorted(items, key=lambda item: item[2] * 53 % 101))


def sorting_in_place(items):
    items.sort(key=lambda item: item[2] * 53 % 101)
    return only_labels(items)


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
        (TOKENS, sorting(opaque), unpacked),
        (TOKENS, sorting(opaque), lambda batch: flat(unpacked(batch))),
        (DATA, sorting_in_place, halved),
        (DATA, only_labels, halved),
        (dataset(101, 1), only_labels, halved),
        (DATA, None, lambda batch: (batch[0], batch[1] - 1)),
        (DATA, None, lambda batch: (batch[0], batch[1] > 0)),
        (DATA, None, lambda batch: (batch[0], F.one_hot(batch[1], 3))),
        (dataset(101, 1), None, lambda batch: (batch[0], 1 - batch[1])),
    ],
)
@pytest.mark.parametrize("batcher", [BatchSampler, Sorting, Shuffling])
def test_one_row_for_each_sample_is_exact(data, collate, step, batcher):
    for seed, batch_size in enumerate([2, 3, 4, 8, 12, 16, 31, 64]):
        kept, _, warning = on_three(data, seed, step, batcher, batch_size, collate_fn=collate)
        assert warning is None
        assert same_values(kept, data.tensors[0])


@pytest.mark.parametrize(
    ("collate", "step"),
    [
        (sorting(texts), from_texts),
        (sorting(only_labels), halved),
        (None, sorting_step(lambda target: target)),
        (None, sorting_step(lambda target: target - 1)),
        (None, sorting_step(lambda target: F.one_hot(target, 3))),
    ],
)
@pytest.mark.parametrize("batch_size", [8, 12])
def test_rows_that_only_labels_show_to_be_sorted_are_exact_or_give_a_warning(collate, step, batch_size):
    warnings = []
    for seed in range(24):
        kept, everything, warning = on_three(DATA, seed, step, batch_size=batch_size, collate_fn=collate)
        if warning is None:
            assert same_values(kept, DATA.tensors[0])
        elif "102 samples instead of 101" in warning:
            assert same_values(kept, everything)
            warnings.append(warning)
        else:  # So few labels could agree by chance, and then the padding's position is right.
            assert len(kept) == 101
            assert "do not confirm that the dataset, collate_fn and the step keep the order" in warning
    assert warnings
    assert all("ids" in warning for warning in warnings)


@pytest.mark.parametrize("scores", [DATA.tensors[0], DATA.tensors[0][:, 0] - 5, dataset(101, 6).tensors[0].bfloat16()])
def test_the_predictions_show_a_step_that_sorts_where_all_labels_are_equal(scores):
    data = TensorDataset(scores, torch.zeros(101), DATA.tensors[2])
    warnings = []
    for seed in range(6):
        kept, _, warning = on_three(data, seed, sorting_step(lambda target: target))
        assert same_values(kept, scores) == (warning is None)
        warnings.append(warning or "")
    assert any("another sample was left out in its place" in warning for warning in warnings)


@pytest.mark.parametrize("output", [torch.Tensor.bfloat16, lambda x: (8 * x + 12).sigmoid(), torch.relu])
def test_random_scores_of_few_values_do_not_look_like_a_step_that_sorts(output):
    data = TensorDataset(torch.zeros(61), torch.zeros(61))
    torch.manual_seed(0)
    for _ in range(30):
        kept, _, warning = on_three(
            data, None, lambda batch: (output(torch.randn(len(batch[0]))), batch[1]), batch_size=32
        )
        assert (len(kept), warning) == (61, None)


@pytest.mark.parametrize("sorts", [False, True])
def test_labels_that_a_collate_fn_looks_up_by_name_show_its_order(sorts):
    names = ["cat", "dog", "bird"]
    data = [(logits, names[label], index) for logits, label, index in DATA]

    def collate(items):
        return only_labels([(logits, names.index(name), index) for logits, name, index in items])

    for seed, batch_size in enumerate([4, 8, 16, 32]):
        kept, _, warning = on_three(
            data, seed, halved, batch_size=batch_size, collate_fn=sorting(collate) if sorts else collate
        )
        assert (warning is not None) == sorts
        assert sorts or same_values(kept, DATA.tensors[0])


def test_a_collate_fn_that_shows_nothing_is_taken_to_keep_the_order_with_a_warning():
    def collate(items):
        logits, target = only_labels(items)
        return logits, torch.arange(len(target)) + 1000

    kept, _, warning = on_three(DATA, 0, halved, collate_fn=collate)
    assert same_values(kept, DATA.tensors[0])
    assert "101 samples" in warning
    assert "do not confirm that the dataset, collate_fn and the step keep the order" in warning


@pytest.mark.parametrize("classes", [1, 2, 3])
@pytest.mark.parametrize("output", [torch.clone, lambda x: (x > 0).long(), torch.zeros_like])
def test_predictions_that_vary_at_random_do_not_matter(classes, output):
    def step(batch):
        logits, target = unpacked(batch)
        return output(logits + 0.3 * torch.randn_like(logits)), target

    for seed, batcher in enumerate([BatchSampler, Sorting] * 3):
        kept, _, warning = on_three(dataset(101, classes), seed, step, batcher, collate_fn=opaque)
        assert (len(kept), warning) == (101, None)


def test_random_predictions_never_look_like_a_repeat():
    """As dropout or random crops give. One logit, so that two samples often come close by chance."""
    data = dataset(61, 1)
    for _ in range(600):
        kept, _, warning = on_three(
            data, None, lambda batch: (batch[0] + torch.randn(len(batch[0])), batch[1]), batch_size=32
        )
        assert (len(kept), warning) == (61, None)


def sequences(seed, size=41):
    """Items are `(scores, tokens, labels)`, each with 2 to 9 values. No two scores are equal."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 10, (size,), generator=generator).tolist()
    total = sum(lengths)
    columns = [
        torch.arange(1.0, total + 1),
        torch.randint(2, 5000, (total,), generator=generator),
        torch.randint(5, (total,), generator=generator),
    ]
    return list(zip(*(column.split(lengths) for column in columns), strict=True))


def padded(items, batch_first=True, filler=-100):
    scores, tokens, labels = zip(*items, strict=True)
    return {
        "scores": pad_sequence(scores, batch_first),
        "tokens": pad_sequence(tokens, batch_first, 1),
        "labels": pad_sequence(labels, batch_first, filler),
        "lengths": torch.tensor([len(row) for row in labels]),
    }


def with_mask(items):
    batch = padded(items, filler=0)
    return {**batch, "mask": (batch["tokens"] % 3 != 1).float()}


def graphs(items, shows="batch"):
    scores, _, labels = zip(*items, strict=True)
    sizes = torch.tensor([len(row) for row in labels])
    extra = {"batch": torch.repeat_interleave(sizes), "ptr": F.pad(sizes.cumsum(0), (1, 0)), "nothing": None}
    return SimpleNamespace(x=torch.cat(scores), y=torch.cat(labels), extra=extra[shows])


def packed(items):
    scores, _, labels = zip(*items, strict=True)
    return pack_sequence(scores, enforce_sorted=False), pack_sequence(labels, enforce_sorted=False)


def longest_first(collate):
    return lambda items: collate(sorted(items, key=lambda item: -len(item[0])))


def masked(mask_of, transposed=False):
    def step(batch):
        parts = [batch["scores"], batch["labels"], mask_of(batch)]
        scores, labels, mask = (part.T if transposed else part for part in parts)
        return scores[mask], labels[mask]

    return step


def next_tokens(batch):
    target = batch["tokens"][:, 1:]
    return batch["scores"][:, :-1][target != 1], target[target != 1]


def packed_in_step(batch):
    parts = batch["scores"], batch["labels"]
    return tuple(pack_padded_sequence(part, batch["lengths"], True, enforce_sorted=False).data for part in parts)


def nodes(batch):
    return batch.x, batch.y


TOKEN_STEPS = {
    "labels unequal to a filler": (padded, masked(lambda batch: batch["labels"] != -100)),
    "time first in the step": (padded, masked(lambda batch: batch["labels"] != -100, transposed=True)),
    "time first in the batch": (lambda items: padded(items, False), masked(lambda batch: batch["labels"] != -100)),
    "inputs unequal to a filler": (lambda items: padded(items, filler=0), masked(lambda batch: batch["tokens"] != 1)),
    "a 0/1 mask": (with_mask, masked(lambda batch: batch["mask"].bool())),
    "lengths": (
        lambda items: {**padded(items, filler=0), "tokens": None},
        masked(lambda batch: torch.arange(batch["labels"].shape[1]) < batch["lengths"][:, None]),
    ),
    "sorted and masked": (longest_first(padded), masked(lambda batch: batch["labels"] != -100)),
    "shifted and masked": (padded, next_tokens),
    "a batch vector": (graphs, nodes),
    "offsets": (lambda items: graphs(items, "ptr"), nodes),
    "the items' sizes": (lambda items: graphs(items, "nothing"), nodes),
    "sorted and concatenated": (longest_first(lambda items: graphs(items, "nothing")), nodes),
    "some nodes": (graphs, lambda batch: (batch.x[batch.y != 0], batch.y[batch.y != 0])),
    "two masks": (with_mask, masked(lambda batch: batch["mask"].bool() & (batch["labels"] != 3))),
    "packed in the step": (padded, packed_in_step),
    "packed in any order": (packed, lambda batch: (batch[0].data, batch[1].data)),
    "packed": (longest_first(packed), lambda batch: (batch[0].data, batch[1].data)),
}


@pytest.mark.parametrize("name", TOKEN_STEPS)
@pytest.mark.parametrize("sees_batch", [True, False])
def test_tokens_and_nodes_are_exact(name, sees_batch):
    collate, step = TOKEN_STEPS[name]
    for seed, batch_size in enumerate([4, 5, 8, 9, 14] * (2 if sees_batch else 1)):
        data = sequences(seed, 40 + seed % 2)
        kept, _, warning = on_three(data, seed, step, batch_size=batch_size, sees_batch=sees_batch, collate_fn=collate)
        assert warning is None
        assert same_values(kept, step(collate(data))[0])


def few_tokens(seed, size):
    """Most labels are 0, so that masks fit by chance in small batches. Items are `(scores, labels, mask)`."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(1, 3, (size, 4), generator=generator) * (torch.rand(size, 4, generator=generator) < 0.3)
    return TensorDataset(torch.arange(4.0 * size).view(size, 4), labels, torch.rand(size, 4, generator=generator) < 0.5)


def selected(batch):
    return batch[0][batch[2]], batch[1][batch[2]]


def test_earlier_batches_settle_the_mask_of_a_small_one():
    for seed in range(20):
        data = few_tokens(seed, 52)
        kept, _, warning = on_three(data, seed, selected, batch_size=8)
        assert warning is None
        assert same_values(kept, selected(data.tensors)[0])


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_mask_that_leaves_as_many_tokens_as_samples_in_the_only_batch(is_shown):
    labels = torch.arange(32).view(8, 4) * 7 % 11
    # The last rank reads the samples 2, 5 and 0, which have 0, 1 and 2 tokens.
    mask = torch.arange(4) < torch.tensor([2, 1, 0, 1, 1, 1, 1, 1])[:, None]
    data = TensorDataset(torch.arange(32.0).view(8, 4) + 0.5, labels, mask if is_shown else torch.zeros(8))

    def step(batch):
        return selected([*batch[:2], mask[batch[0][:, 0].long() // 4]])

    kept, _, warning = on_three(data, None, step)
    assert (warning is None) == is_shown
    assert not is_shown or same_values(kept, data.tensors[0][mask])


def test_a_collate_fn_that_masks_tokens_at_random():
    def collate(items):
        batch = padded(items)
        chosen = (torch.rand(batch["tokens"].shape) < 0.3) & (batch["tokens"] != 1)
        return batch["tokens"].masked_fill(chosen, 0), batch["tokens"].masked_fill(~chosen, -100), 2 * batch["scores"]

    def step(batch):
        return batch[2].flatten(), batch[1].flatten()

    torch.manual_seed(0)
    for seed in range(6):
        data = sequences(seed)
        kept, _, warning = on_three(data, seed, step, batch_size=8, collate_fn=collate)
        assert warning is None
        assert same_values(kept[kept > 0], 2 * torch.cat([item[0] for item in data]))


def test_a_mask_that_the_batch_does_not_show_counts_the_whole_batch():
    step = masked(lambda batch: (batch["labels"] != -100) & (batch["scores"] % 3 != 0))
    kept, everything, warning = on_three(sequences(0), 0, step, batch_size=8, collate_fn=padded)
    assert same_values(kept, everything)
    assert "42 samples instead of 41" in warning


def test_readings_that_disagree_count_the_whole_batch():
    logits, target, ids = TOKENS.tensors
    kept, everything, warning = on_three(torch.utils.data.TensorDataset(logits, target * 0, ids), 0, flat)
    assert same_values(kept, everything)
    assert "102 samples instead of 101" in warning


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
    tracker = LoaderTracker(batches, SimpleNamespace(size=1))
    assert not tracker.has_ended
    batches.num_workers = 0  # The tracker has seen them, and they need not start.
    for batch in batches:
        preds, target = step(batch)
        tracker.keep(len(preds), target=target, preds=preds, batch=batch)
    assert bool(tracker.check_coverage([tracker.record()], None).notes) == repeats


@pytest.mark.parametrize("shows_texts", [False, True])
def test_texts_or_scores_show_that_workers_repeat_where_all_labels_differ(shows_texts):
    tracker = LoaderTracker(DataLoader(Stream(EVERY), 3, num_workers=2), SimpleNamespace(size=1))
    target = torch.arange(3)
    preds, batch = (target, [["a", "b", "c"], target]) if shows_texts else (DATA.tensors[0][:3], None)
    for _ in range(2):
        tracker.keep(3, target=target, preds=preds, batch=batch)
    assert "each worker" in tracker.check_coverage([tracker.record()], None).notes["coverage"]


def test_with_ids_no_sample_is_lost_to_a_dataset_that_reorders():
    class ReadsInAscendingOrder(TensorDataset):
        def __getitems__(self, indices):
            return [self[index] for index in sorted(indices)]

    batches = DataLoader(ReadsInAscendingOrder(*DATA.tensors), 8, sampler=DistributedSampler(DATA, 2, 1, False))
    owner = Owner()
    start_recording(batches, owner)
    tracker = LoaderTracker(batches, SimpleNamespace(size=2))
    for batch in batches:
        assert tracker.keep(len(batch[0]), target=batch[1], preds=batch[0], ids=batch[2], batch=batch) is None


def test_a_dropped_sample_does_not_confirm_another_ranks():
    def collate(indices):
        """Rank 1 ends up dropping sample 1, which is also the padding of rank 2."""
        return DATA[sorted((index - 500 for index in indices), key=lambda index: index == 1)][:2]

    kept, _, warning = on_three(list(range(500, 507)), None, pair, collate_fn=collate)
    assert not same_values(kept, DATA.tensors[0][:7])
    assert "do not confirm" in warning


def test_time_steps_are_not_taken_for_as_many_samples():
    data = dataset(58, tokens=(4,))

    def collate(items):
        logits, target, _ = default_collate(items)
        return logits.transpose(0, 1), target.T

    batches = DataLoader(data, 8, sampler=DistributedSampler(data, 3, 2, False), collate_fn=collate)
    owner = Owner()
    start_recording(batches, owner)
    tracker = LoaderTracker(batches, SimpleNamespace(size=3))
    for batch in batches:
        assert tracker.keep(4, target=batch[1], preds=batch[0], batch=batch) is None
    assert "counts twice" in tracker.record().counts.padding_warning


@pytest.mark.parametrize("flattens", [False, True])
def test_a_collate_fn_sorts_the_inputs_and_the_step_restores_the_order(flattens):
    data = TOKENS if flattens else DATA

    def collate(items):
        logits, target, index = default_collate(items)
        order = (index * 53 % 101).argsort()
        return logits[order], target, order

    def step(batch):
        restored = batch[0][batch[2].argsort()], batch[1]
        return flat(restored) if flattens else restored

    for seed, batch_size in enumerate([2, 4, 8, 12, 16, 31]):
        kept, _, warning = on_three(data, seed, step, batch_size=batch_size, collate_fn=collate)
        assert warning is None
        assert same_values(kept, data.tensors[0])


@pytest.mark.parametrize(
    ("collate", "step"),
    [
        (lambda items: tuple(zip(*items, strict=True)), lambda batch: (torch.stack(batch[0]), torch.stack(batch[1]))),
        (lambda items: items, lambda batch: default_collate(batch)[:2]),
        (sorting(lambda items: items), lambda batch: default_collate(batch)[:2]),
    ],
)
def test_a_collate_fn_that_stacks_nothing(collate, step):
    for seed, batch_size in enumerate([2, 8, 31]):
        kept, _, warning = on_three(DATA, seed, step, batch_size=batch_size, collate_fn=collate)
        assert warning is None
        assert same_values(kept, DATA.tensors[0])


@pytest.mark.parametrize("size", [7, 22, 40, 101])
def test_a_column_that_resembles_the_targets_by_chance_does_not_keep_the_padding(size):
    for seed in range(60):
        generator = torch.Generator().manual_seed(seed)
        scores, rating, column = torch.rand(3, size, generator=generator)
        data = TensorDataset(scores, rating, column > 0.5)
        kept, _, _ = on_three(data, seed, lambda batch: (batch[0], batch[1] > 0.5), batch_size=8)
        assert same_values(kept, scores)


@pytest.mark.parametrize("make_key", [lambda index: Owner(), lambda index: torch.tensor(index * 1e-6 + 1)])
def test_keys_that_print_alike_are_no_repeats(make_key):
    class Keys:
        def __len__(self):
            return 40

        def __iter__(self):
            return map(make_key, range(40))

        def __getitem__(self, key):
            return torch.zeros(3), 0

    assert coverage_of(DataLoader(Keys(), 4, sampler=Keys()), pair).notes == {}


def test_a_dataset_that_collates_its_own_batches():
    class Collating(TensorDataset):
        def __getitems__(self, indices):
            return list(self[indices])

    kept, _, warning = on_three(Collating(*DATA.tensors), 0, pair, collate_fn=lambda batch: batch)
    assert warning is None
    assert same_values(kept, DATA.tensors[0])


@pytest.mark.parametrize("sees_batch", [True, False])
def test_a_step_that_sorts_its_batch_in_place(sees_batch):
    def step(batch):
        order = (batch[2] * 53 % 101).argsort()
        batch[:] = [part[order] for part in batch]
        return pair(batch)

    for seed, batch_size in enumerate([2, 4, 12, 31]):
        kept, _, warning = on_three(DATA, seed, step, batch_size=batch_size, sees_batch=sees_batch)
        assert warning is None
        assert same_values(kept, DATA.tensors[0])


def test_a_distributed_sampler_with_its_own_iteration_under_a_custom_batch_sampler(monkeypatch):
    class Listing(DistributedSampler):
        def __iter__(self):
            return iter(list(super().__iter__()))

    monkeypatch.setattr(f"{__name__}.DistributedSampler", Listing)
    for seed in range(5):
        kept, _, warning = on_three(DATA, seed, unpacked, Shuffling, collate_fn=opaque)
        assert warning is None
        assert same_values(kept, DATA.tensors[0])


class OwnIterator(DataLoader):
    """As torchdata's StatefulDataLoader, it makes its own kind of iterator."""

    def _get_iterator(self):
        return type("Iterator", (torch.utils.data.dataloader._SingleProcessDataLoaderIter,), {})(self)


def test_a_loader_with_its_own_iterator_and_a_custom_batch_sampler():
    for seed in range(3):
        kept, _, warning = on_three(DATA, seed, unpacked, Shuffling, loader_class=OwnIterator, collate_fn=opaque)
        assert warning is None
        assert same_values(kept, DATA.tensors[0])


def test_the_other_ranks_confirm_the_padding_of_a_collate_fn_that_reads_the_samples():
    def collate(indices):
        return DATA[[index - 500 for index in indices]]

    data = list(range(500, 601))
    kept, _, warning = on_three(data, 0, pair, collate_fn=lambda indices: collate(indices)[:2])
    assert warning is None
    assert same_values(kept, DATA.tensors[0])
    _, _, warning = on_three(data, 0, pair, collate_fn=lambda indices: collate(indices[::-1])[:2])
    assert "do not confirm" in warning


def kept_by_indices(sampler_class, size, batcher, collate):
    """On three ranks that hold their batches: the predictions that count in the end, and the warning."""
    data = dataset(size)
    batch_samplers = [batcher(sampler_class(data, 3, rank), 12, False) for rank in range(3)]
    loaders = [DataLoader(data, batch_sampler=batch_sampler, collate_fn=collate) for batch_sampler in batch_samplers]
    trackers, kept, _ = zip(*(followed(batches, unpacked, 3) for batches in loaders), strict=True)
    coverage = trackers[0].check_coverage([tracker.record() for tracker in trackers], None, True)
    is_first = coverage.is_first or {}
    kept = [preds[is_first.get(rank, slice(None))] for rank, preds in enumerate(kept)]
    return torch.cat(kept), coverage.notes.get("coverage")


class PadsThenShuffles(DistributedSampler):
    def __iter__(self):
        order = torch.randperm(self.total_size, generator=torch.Generator().manual_seed(0)) % len(self.dataset)
        return iter(order.tolist()[self.rank :: self.num_replicas])


@pytest.mark.parametrize("sampler_class", [Contiguous, PadsThenShuffles])
@pytest.mark.parametrize("batcher", [BatchSampler, Sorting, Shuffling])
@pytest.mark.parametrize("size", [22, 100, 101])
def test_a_sampler_that_shuffles_and_pads_elsewhere_under_a_collate_fn(sampler_class, batcher, size):
    kept, warning = kept_by_indices(sampler_class, size, batcher, opaque)
    if (sampler_class, size) == (PadsThenShuffles, 101):  # One rank draws both.
        assert "101 samples: the sampler repeats samples, and only the first" in warning
    else:
        assert warning is None
    assert same_values(kept, dataset(size).tensors[0])


@pytest.mark.parametrize("batcher", [BatchSampler, Sorting, Shuffling])
@pytest.mark.parametrize("in_place", [False, True])
def test_under_a_collate_fn_that_sorts_only_a_last_sample_is_found(batcher, in_place):
    def collate(items):
        items = items if in_place else list(items)
        items.sort(key=lambda item: item[2] * 53 % 101)
        return opaque(items)

    kept, warning = kept_by_indices(OwnOrder, 101, batcher, collate)
    assert warning is None
    assert same_values(kept, DATA.tensors[0])
    _, warning = kept_by_indices(Contiguous, 100, batcher, collate)
    assert "repeats another one" in warning
