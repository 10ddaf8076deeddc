"""Recording a loader changes nothing about the loader, its sampler, its workers or the random streams."""

import copy
import gc
import itertools
import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, SequentialSampler, Subset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_evalkit import EvalCallback, Evaluator
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import LoaderTracker, sampler_copy, sampler_lengths
from lightning_evalkit.distributed.sampling.row_hashes import batch_hashes
from lightning_evalkit.distributed.sampling.sampler_copy import call_on_copy
from tests.distributed.setups import DATA, EVERY, InPairs, Shuffling, Sorting, by_length
from tests.lightning.kit import Echo, dataset, exactly, loader, our_warnings, reference, trainer

TORCH_INIT = _BaseDataLoaderIter.__init__


class Restless:
    def __init__(self):
        self.order, self.generator = list(range(101)), torch.Generator().manual_seed(0)

    def __len__(self):
        return 101

    def __iter__(self):
        random.shuffle(self.order)
        np.random.shuffle(self.order)
        order = torch.randperm(101)[torch.randperm(101, generator=self.generator)]
        return (self.order[index] for index in order)


def evaluate(evaluator, batches):
    evaluator.reset()
    seen = []
    for logits, target, ids, *_ in batches:
        evaluator.update(logits, target)
        seen += ids.tolist()
    return evaluator.compute(), seen


def test_recording_leaves_the_sampler_and_all_random_streams_alone():
    def order(records):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        batches = loader(sampler=Restless())
        return evaluate(Evaluator(loader=batches if records else None), batches)[1], torch.rand(1)

    assert order(records=True) == order(records=False)


@pytest.mark.parametrize("make", [lambda: itertools.cycle(range(5)), lambda: (i for i in range(101))])
def test_endless_and_one_shot_samplers_are_not_used_up(make):
    batches = loader(sampler=make())
    evaluator = Evaluator(["accuracy"], loader=batches)
    logits, target, seen = next(iter(batches))
    evaluator.update(logits, target)
    assert seen[:3].tolist() == [0, 1, 2]


def test_a_recorded_loader_keeps_its_attributes_and_can_be_copied():
    batches = DataLoader(DATA, batch_sampler=Shuffling(SequentialSampler(DATA), 8, False))
    before = dict(vars(batches))
    evaluator = Evaluator(loader=batches)
    for _ in batches:
        assert vars(batches) == before
    for other in (copy.copy(batches), copy.deepcopy(batches), pickle.loads(pickle.dumps(batches))):
        assert sorted(torch.cat([batch[2] for batch in other]).tolist()) == EVERY
    restored, its_loader = pickle.loads(pickle.dumps((evaluator, batches)))
    assert dict(evaluate(restored, its_loader)[0]) == exactly(reference(DATA))


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_leaves_torch_and_the_strategy_as_they_were(fails):
    gc.collect()
    runner = trainer(EvalCallback(), EvalCallback(prefix="other"))
    batches = loader(sampler=Restless())
    own_len = Restless.__len__
    if fails:
        with pytest.raises(ZeroDivisionError):
            runner.validate(Echo(lambda batch: 1 / 0), batches, verbose=False)
    else:
        runner.validate(Echo(), batches, verbose=False)
    assert "process_dataloader" not in vars(runner.strategy)
    assert _BaseDataLoaderIter.__init__ is TORCH_INIT
    assert Restless.__len__ is own_len


def test_workers_end_when_a_recorded_pass_is_abandoned():
    before = set(multiprocessing.active_children())
    batches = loader(sampler=EVERY, num_workers=1, multiprocessing_context="fork")
    evaluator = Evaluator(loader=batches)
    gc.disable()
    try:
        evaluator.update(*next(iter(batches))[:2])
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_serve_one_evaluator_after_another(context):
    batch_sampler = Shuffling(DistributedSampler(DATA, 2, 1, shuffle=False), 8, False)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    batches = DataLoader(DATA, batch_sampler=batch_sampler, collate_fn=by_length, **options)
    for _ in range(2):
        report, _ = evaluate(Evaluator(loader=batches), batches)
        assert dict(report) == exactly(reference(DATA, EVERY[1::2]))
        gc.collect()
        assert sum(len(batch[2]) for batch in batches) == 51


@pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
def test_workers_that_ran_before_are_recorded_too():
    batch_sampler = Shuffling(DistributedSampler(DATA, 2, 1, shuffle=False), 8, False)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    batches = DataLoader(DATA, batch_sampler=batch_sampler, **options)
    list(batches)
    assert dict(evaluate(Evaluator(loader=batches), batches)[0]) == exactly(reference(DATA, EVERY[1::2]))


@pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("in_the_loop", [False, True])
def test_an_evaluator_that_is_made_after_the_iteration_began(workers, in_the_loop):
    batch_sampler = InPairs(DistributedSampler(DATA, 2, 1, shuffle=False), 8, False)
    batches = DataLoader(
        DATA, batch_sampler=batch_sampler, num_workers=workers, multiprocessing_context="fork" if workers else None
    )
    iterator = iter(batches)
    evaluator = None if in_the_loop else Evaluator(loader=batches)
    for logits, target, _ in iterator:
        evaluator = evaluator or Evaluator(loader=batches)
        evaluator.update(logits, target)
    assert dict(evaluator.compute()) == exactly(reference(DATA, EVERY[1::2]))


GENERATOR = np.random.default_rng(0)


class DrawsInVain(Sorting):
    def __iter__(self):
        GENERATOR.random(), random.random(), torch.rand(1)
        return super().__iter__()


def evaluate_afterwards(batcher):
    """The padding is sample 0, which `Sorting` puts first. Also returns whether a random stream moved."""
    batches = DataLoader(DATA, batch_sampler=batcher(DistributedSampler(DATA, 2, 1, shuffle=False), 8, False))
    outputs = list(batches)
    before = GENERATOR.bit_generator.state, random.getstate(), torch.get_rng_state().tolist()
    with our_warnings():
        report, _ = evaluate(Evaluator(loader=batches), outputs)
    return report, before != (GENERATOR.bit_generator.state, random.getstate(), torch.get_rng_state().tolist())


@pytest.mark.parametrize("batcher", [Sorting, DrawsInVain])
def test_an_evaluator_that_is_made_after_the_padding_was_drawn(batcher):
    report, has_moved = evaluate_afterwards(batcher)
    assert (dict(report), has_moved) == (exactly(reference(DATA, EVERY[1::2])), False)


def test_a_late_evaluator_drops_nothing_where_the_pass_cannot_be_drawn_again():
    report, has_moved = evaluate_afterwards(Shuffling)
    assert (dict(report), has_moved) == (exactly(reference(DATA, [0, *EVERY[1::2]])), False)


OTHER_GENERATORS = {"torch": (torch.Generator(),), "numpy": np.random.RandomState(0), "python": random.Random(0)}


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_call_on_a_copy_leaves_all_generators_the_sampler_and_its_dataset_alone(is_frozen, request):
    request.addfinalizer(gc.freeze)
    (gc.freeze if is_frozen else gc.unfreeze)()
    sampler_copy._torch_generators.cache_clear()

    def states():
        return (
            OTHER_GENERATORS["torch"][0].get_state().tolist(),
            pickle.dumps(OTHER_GENERATORS["numpy"]),
            OTHER_GENERATORS["python"].getstate(),
            pickle.dumps(np.random.get_state()),
        )

    def draws_and_fails(sampler):
        torch.rand(1, generator=OTHER_GENERATORS["torch"][0]), np.random.rand()
        OTHER_GENERATORS["numpy"].randn(), OTHER_GENERATORS["python"].gauss(0, 1)
        sampler.set_epoch(3), sampler.dataset.indices.reverse()
        calls.append(1)
        raise OSError

    sampler, calls, before = DistributedSampler(Subset(DATA, list(EVERY)), 2, 1), [], states()
    assert call_on_copy(draws_and_fails, sampler) is None
    assert (calls, states(), sampler.epoch, sampler.dataset.indices) == ([1], before, 0, EVERY)


def test_a_call_on_a_copy_leaves_newer_generators_and_seed_sequences_alone():
    sampler = DistributedSampler(DATA, 2, 1)
    call_on_copy(len, sampler)
    generator, seeds = torch.Generator(), np.random.SeedSequence(0)
    before = generator.get_state().tolist()
    assert call_on_copy(lambda _: (torch.rand(1, generator=generator), seeds.spawn(1)), sampler)
    assert (generator.get_state().tolist(), seeds.n_children_spawned) == (before, 0)


def test_a_call_on_a_copy_does_not_make_the_dataset_close_its_files():
    class Closing(Subset):
        def __getstate__(self):
            self.dataset = None
            return vars(self)

    data = Closing(DATA, EVERY)
    assert call_on_copy(list, DistributedSampler(data, 2, 0, shuffle=False), data) == EVERY[::2]
    assert data.dataset is DATA


class WithSlots(Dataset):
    __slots__ = ("indices",)

    def __init__(self, indices):
        self.indices = indices

    def __len__(self):
        return len(self.indices)

    def reverse(self):
        self.indices = self.indices[::-1]


class Items(list):
    indices = property(list)


class Forwarding(WithSlots):
    def __init__(self, indices):
        super().__init__(indices)
        self.wrapped = DATA

    def __getattr__(self, name):
        return getattr(self.wrapped, name)


@pytest.mark.parametrize("kind", [WithSlots, Items, Forwarding])
def test_a_copy_has_its_own_dataset_with_all_the_contents(kind):
    def reversed_indices(sampler):
        sampler.dataset.reverse()
        return sampler.dataset.indices

    data = kind(EVERY)
    assert call_on_copy(reversed_indices, DistributedSampler(data, 2, 0), data) == EVERY[::-1]
    assert data.indices == EVERY


class Listed:
    def __init__(self):
        self.indices = EVERY

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return len(self.indices)


class DrawsItsLength(Listed):
    def __len__(self):
        return len(GENERATOR.permutation(self.indices))


class DrawsInAProperty(Listed):
    @property
    def size(self):
        return DrawsItsLength.__len__(self)

    def __len__(self):
        return self.size


@pytest.mark.parametrize("sampler_class", [Listed, DrawsItsLength, DrawsInAProperty])
def test_an_evaluator_learns_a_samplers_length_without_drawing(sampler_class, monkeypatch):
    if sampler_class is Listed:  # It needs no copy.
        monkeypatch.delattr(sampler_lengths, "call_on_copy")
    before = GENERATOR.bit_generator.state
    batches = loader(sampler=sampler_class())
    with our_warnings() as warnings:
        evaluate(Evaluator(loader=batches), (batch for batch, _ in zip(batches, range(3), strict=False)))
    assert GENERATOR.bit_generator.state == before
    assert len(warnings) == 1 and "24 of 101 samples" in warnings[0]


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("size", [1, 2, 7, 15, 16, 17])
def test_stock_samplers_need_no_recording(size, ranks):
    data, kept = dataset(size), []
    for rank in range(ranks):
        batches = DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data, ranks, rank), 4, False))
        tracker = LoaderTracker(batches, Ranks.alone())
        for _, _, ids in batches:
            tracker.keep(len(ids))
            tracker.undo()
            rows = tracker.keep(len(ids))
            kept += (ids if rows is None else ids[rows]).tolist()
    assert sorted(kept) == list(range(size))


def test_hashes_need_no_host_and_tell_one_hot_rows_apart():
    with FakeTensorMode():  # Reading a value raises.
        assert batch_hashes([torch.ones(4, 3), torch.ones(4, dtype=torch.bool)], 4, None, None).samples.shape == (4,)
    assert len(batch_hashes(torch.eye(200), 200, None, None).samples.unique()) == 200
