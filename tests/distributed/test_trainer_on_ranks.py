"""Ranks that differ, ranks that fail, and the Trainer's features on several real ranks."""

import os
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from sklearn import metrics
from torch.utils.data import DistributedSampler, SubsetRandomSampler

from lightning_evalkit import EvalCallback, Evaluator, Report
from tests.distributed.setups import AS_GIVEN, DATA, EVERY, TOKENS, Stream, flat, own, part, per_rank
from tests.lightning import kit
from tests.lightning.kit import Echo, dataset, exactly, loader, logged, on_ranks, our_warnings, pair, reference
from tests.ranks import once, run_ranks

SCENARIOS = []
WORLDS = pytest.mark.parametrize("world_size", [2, 3])
OTHER = dataset(40, seed=1)


def scenario(function):
    SCENARIOS.append(function)
    return function


def run_all(folder):
    os.chdir(folder)
    results = {}
    for function in SCENARIOS:
        with our_warnings() as warnings:
            try:
                result = function()
            except ValueError as error:
                result = error
        results[function.__name__] = result, warnings
    return results


@once
def launched(world_size):
    with tempfile.TemporaryDirectory() as folder:
        return run_ranks(run_all, world_size, folder)


def results(function, world_size, warnings=0):
    found = [rank[function.__name__] for rank in launched(world_size)]
    assert not [result for result, _ in found if isinstance(result, ValueError)]
    assert [len(texts) for _, texts in found] == [warnings] + [0] * (world_size - 1), found[0][1]
    return [result for result, _ in found]


def error(function, world_size):
    found = [rank[function.__name__][0] for rank in launched(world_size)]
    assert all(isinstance(result, ValueError) for result in found), found
    assert len(set(map(str, found))) == 1
    return str(found[0])


def validate(loaders=None, returns=pair, callback=None, model=None, **options):
    callback = callback or EvalCallback()
    on_ranks(callback, **options).validate(
        model or Echo(returns), loader() if loaders is None else loaders, verbose=False
    )
    return callback.reports["val"]


def last():
    return dist.get_rank() == dist.get_world_size() - 1


def assert_exact(reports, data=DATA):
    assert [(dict(report), report.num_samples) for report in reports] == [(exactly(reference(data)), len(data))] * len(
        reports
    )


class Training(Echo):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(batch[0] * self.weight**0, batch[1])


@scenario
def fit_and_test():
    callback = EvalCallback(train=True)
    best = ModelCheckpoint("checkpoints", monitor="val/f1", mode="max")
    stop = EarlyStopping("val/f1", mode="max", patience=1)
    trainer = on_ranks(callback, best, stop, max_epochs=5, enable_checkpointing=True)
    trainer.fit(Training(), loader(), loader())
    stopped = stop.stopped_epoch
    tested = trainer.test(dataloaders=loader(OTHER), ckpt_path="best", verbose=False)
    return callback.reports, tested, stopped


@WORLDS
def test_fit_checkpoint_early_stopping_and_test(world_size):
    for reports, tested, stopped in results(fit_and_test, world_size):
        assert_exact([reports["val"], reports["train"]])
        assert (tested, stopped) == ([logged(reference(OTHER), "test")], 1)


@scenario
def random_training_sampler():
    callback = EvalCallback(train=True)
    on_ranks(callback).fit(Training(), loader(sampler=SubsetRandomSampler(EVERY, per_rank())), loader())
    return callback.reports["train"].num_samples


@WORLDS
def test_training_counts_what_its_sampler_draws_with_a_warning(world_size):
    assert results(random_training_sampler, world_size, warnings=1) == [101] * world_size


@scenario
def several_loaders():
    return validate(CombinedLoader({"a": loader(), "b": loader(OTHER, 3)}, "sequential"))


@WORLDS
def test_several_loaders(world_size):
    found = results(several_loaders, world_size)
    assert_exact([reports["a"] for reports in found])
    assert_exact([reports["b"] for reports in found], OTHER)


@scenario
def one_sample():
    return validate(loader(part(slice(1))), callback=EvalCallback(["accuracy"]))


@WORLDS
def test_fewer_samples_than_ranks(world_size):
    for report in results(one_sample, world_size):
        assert (report.num_samples, report["accuracy"]) == (1, DATA[0][0].argmax() == DATA[0][1])


@scenario
def one_class_per_rank():
    rows = [i for i in EVERY if int(DATA[i][1]) % dist.get_world_size() == dist.get_rank()]
    return validate(loader(part(rows)), **AS_GIVEN)


class AllowsEmpty(Echo):
    def __init__(self):
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True


@scenario
def empty_last_loader():
    rows = [] if last() else EVERY[dist.get_rank() :: dist.get_world_size() - 1]
    return validate(loader(part(rows)), model=AllowsEmpty(), **AS_GIVEN)


@scenario
def empty_stream():
    return validate(loader(Stream(EVERY if last() else [])))


@scenario
def empty_stream_in_fit():
    callback = EvalCallback()
    on_ranks(callback).fit(Echo(), loader(), loader(Stream(EVERY if last() else [])))
    return callback.reports["val"]


@scenario
def unchanged_module():
    return validate(returns=lambda batch: F.cross_entropy(batch[0], batch[1]))


@WORLDS
@pytest.mark.parametrize(
    "function", [one_class_per_rank, empty_last_loader, empty_stream, empty_stream_in_fit, unchanged_module]
)
def test_exact(function, world_size):
    assert_exact(results(function, world_size))


@scenario
def empty_first_loader():
    logger = CSVLogger("logs")
    validate(loader(part(EVERY if last() else [])), model=AllowsEmpty(), logger=logger, **AS_GIVEN)
    if dist.get_rank() == 0:
        return Path(logger.log_dir, "metrics.csv").read_text(), [
            Report.load(p) for p in Path(logger.log_dir).rglob("*.json")
        ]
    return None


@WORLDS
def test_rank_zero_writes_the_logs_even_without_data(world_size):
    table, saved = results(empty_first_loader, world_size)[0]
    assert repr(saved[0]["f1"]) in table
    assert_exact(saved)


@scenario
def no_data_at_all():
    callback = EvalCallback()
    on_ranks(callback).validate(Echo(), loader(Stream([])), verbose=False)
    return callback.reports


@WORLDS
def test_no_rank_has_data(world_size):
    assert results(no_data_at_all, world_size, warnings=1) == [{}] * world_size


def empty_in_fit(**options):
    on_ranks(EvalCallback(), **AS_GIVEN, **options).fit(AllowsEmpty(), loader(), loader(part([] if last() else EVERY)))


@scenario
def empty_loader_in_fit():
    empty_in_fit()


@scenario
def empty_loader_in_a_later_epoch():
    empty_in_fit(num_sanity_val_steps=0, check_val_every_n_epoch=2, max_epochs=2)


def spoiled(change):
    """The last rank's steps return `change(batch)`."""
    return lambda batch: change(batch) if last() else pair(batch)


@scenario
def bad_label_on_one_rank():
    validate(returns=spoiled(lambda batch: (batch[0], batch[1] + 3)))


@scenario
def bad_shape_on_one_rank():
    validate(returns=spoiled(lambda batch: (batch[0], batch[1][1:])))


@scenario
def no_predictions_on_one_rank_in_the_sanity_check():
    on_ranks(EvalCallback()).fit(Echo(spoiled(lambda batch: None)), loader(), loader())


@scenario
def extract_fails_on_one_rank():
    validate(callback=EvalCallback(extract=lambda outputs, batch: {}["key"] if last() else outputs))


@scenario
def other_class_count():
    validate(returns=spoiled(lambda batch: (F.pad(batch[0], (0, 1)), batch[1])))


@scenario
def other_task():
    validate(returns=spoiled(lambda batch: (batch[0], F.one_hot(batch[1], 3))))


@scenario
def other_options():
    validate(callback=EvalCallback(average="micro" if last() else "macro"))


@scenario
def other_loaders():
    validate({"a": loader(), "c" if last() else "b": loader()})


@scenario
def key_of_one_rank():
    class Logging(Echo):
        def on_validation_epoch_start(self):
            if last():
                self.log("val/f1", 0.0, sync_dist=True, rank_zero_only=True)

    validate(model=Logging())


@scenario
def two_batches_a_step():
    class Pulling(Echo):
        def validation_step(self, dataloader_iter):
            batches = [next(dataloader_iter)[0], next(dataloader_iter)[0]]
            return tuple(torch.cat([batch[column] for batch in batches]) for column in (0, 1))

    return validate(loader(batch_size=9), model=Pulling())


@WORLDS
def test_several_batches_a_step_count_the_padding_with_a_warning(world_size):
    for report in results(two_batches_a_step, world_size, warnings=1):
        assert report.num_samples == 102
        assert "102 samples instead of 101: a step takes several batches" in report.notes["coverage"]


class Gathering(Echo):
    def validation_step(self, batch, batch_idx):
        return tuple(self.all_gather(own).flatten(0, 1) for own in self.returns(batch))


@scenario
def gathers():
    return validate(loader(part(slice(96))), model=Gathering())


@scenario
def gathers_tokens():
    return validate(loader(TOKENS), model=Gathering(flat))


@scenario
def gathers_a_stream():
    return validate(loader(Stream(own(EVERY[:96]))), model=Gathering())


@scenario
def gathers_what_all_ranks_read():
    return validate(model=Gathering(), **AS_GIVEN)


@WORLDS
@pytest.mark.parametrize("function", [gathers, gathers_a_stream, gathers_tokens, gathers_what_all_ranks_read])
def test_gathered_outputs_count_on_one_rank_with_a_warning(function, world_size):
    data, rows = {gathers_tokens: (TOKENS, [*EVERY, 0]), gathers_what_all_ranks_read: (DATA, EVERY * world_size)}.get(
        function, (DATA, EVERY[:96])
    )
    for report in results(function, world_size, warnings=1):
        assert (dict(report), report.num_rows) == (exactly(reference(data, rows)), data.tensors[1][rows].numel())
        assert "all_gather" in report.notes["coverage"]


@scenario
def a_token_per_rank():
    data = dataset(96, tokens=(dist.get_world_size(),))
    return [validate(loader(data), flat, **options).num_rows for options in ({}, AS_GIVEN)]


@WORLDS
def test_as_many_tokens_as_ranks_are_not_taken_for_gathered(world_size):
    assert results(a_token_per_rank, world_size) == [[96 * world_size] * 2] * world_size


@WORLDS
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (empty_loader_in_fit, "no validation batch"),
        (empty_loader_in_a_later_epoch, "no validation batch"),
        (bad_label_on_one_rank, "target"),
        (bad_shape_on_one_rank, "(7,)"),
        (no_predictions_on_one_rank_in_the_sanity_check, "no predictions"),
        (extract_fails_on_one_rank, "KeyError: 'key'"),
        (other_class_count, "4"),
        (other_task, "multilabel"),
        (other_options, "micro"),
        (other_loaders, "different val loaders"),
        (key_of_one_rank, "prefix="),
    ],
)
def test_all_ranks_raise_the_same_error(function, words, world_size):
    assert words in error(function, world_size)


@scenario
def language_model():
    """As Hugging Face's causal loss shifts and flattens."""

    def returns(batch):
        shifted = F.pad(batch[1], (0, 1), value=-100)[:, 1:]
        return F.cross_entropy(batch[0].flatten(0, 1), shifted.flatten())

    return validate(loader(TOKENS), returns)


@WORLDS
def test_flattened_and_shifted_tokens_from_the_loss(world_size):
    logits, target, _ = TOKENS.tensors
    wanted = reference(torch.utils.data.TensorDataset(logits[:, :-1], target[:, 1:]))
    for report in results(language_model, world_size):
        assert (dict(report), report.num_rows) == (exactly(wanted), 404)


@scenario
def augmented_copies():
    class Noisy(Echo):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [*batch, torch.full((len(batch[0]),), dist.get_rank())]

    return validate(model=Noisy(), **AS_GIVEN).notes


@WORLDS
def test_ranks_that_may_read_the_same_samples_get_a_warning(world_size):
    (notes, *_) = results(augmented_copies, world_size, warnings=1)
    assert f"{101 * world_size} samples: no sampler shards the loader" in notes["coverage"]


BINARY = dataset(101, 1)


def analysed():
    return EvalCallback(tune_threshold="f1", save_predictions=True, intervals=0.95)


def weighted(batch):
    return {
        "preds": batch[0],
        "target": batch[1],
        "weights": batch[2] % 3 + 1.0,
        "groups": {"site": [f"s{i % 2}" for i in batch[2].tolist()]},
    }


@scenario
def analyses():
    return validate(loader(BINARY), weighted, analysed())


@WORLDS
def test_padding_leaves_weights_groups_thresholds_and_saved_predictions(world_size):
    alone = analysed()
    kit.trainer(alone).validate(Echo(weighted), loader(BINARY), verbose=False)
    wanted = alone.reports["val"]
    logits, target, ids = BINARY.tensors
    for report in results(analyses, world_size):
        assert report["auroc"] == exactly(metrics.roc_auc_score(target, logits, sample_weight=ids % 3 + 1))
        assert report.tuned_threshold == wanted.tuned_threshold
        assert dict(report.slice("site", "s0")) == exactly(dict(wanted.slice("site", "s0")))
        np.testing.assert_array_equal(report.predictions.scores.ravel(), logits)


def evaluate(batches, **options):
    evaluator = Evaluator(loader=batches, **options)
    reports = []
    for _ in range(2):
        evaluator.reset()
        for logits, target, _ in batches:
            evaluator.update(logits, target)
        reports.append(evaluator.compute())
    assert dict(reports[0]) == exactly(dict(reports[1]))
    return reports[1]


@scenario
def fabric():
    launcher = L.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    launcher.launch()
    return evaluate(launcher.setup_dataloaders(loader(shuffle=True)))


@scenario
def plain_sampler():
    return evaluate(loader(sampler=DistributedSampler(DATA)))


@scenario
def plain_in_full():
    return evaluate(loader())


@scenario
def plain_shards():
    return evaluate(loader(part(own(EVERY))))


@WORLDS
@pytest.mark.parametrize("function", [fabric, plain_sampler, plain_in_full, plain_shards])
def test_evaluator_with_a_loader(function, world_size):
    assert_exact(results(function, world_size))


@scenario
def all_batches_in_one_update():
    batches = loader(sampler=DistributedSampler(DATA))
    evaluator = Evaluator(loader=batches)
    evaluator.update(*(torch.cat([batch[column] for batch in batches]) for column in (0, 1)))
    return evaluator.compute()


@WORLDS
def test_evaluator_needs_one_update_per_batch(world_size):
    for rank in launched(world_size):
        report, (warning,) = rank["all_batches_in_one_update"]
        assert report.num_samples == 102
        assert "102 samples instead of 101: update() was not called once for each batch" in warning


class Parallel(Echo):
    def configure_model(self):
        pass


def on_four():
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    return validate(num_nodes=2, devices=2), validate(model=Parallel(), strategy=strategy, num_nodes=2, devices=2)


def test_two_nodes_and_tensor_parallelism():
    assert_exact([report for rank in run_ranks(on_four, 4, nodes=2) for report in rank])


def on_gpus():
    callback = EvalCallback(save_predictions=True)
    on_ranks(callback, EarlyStopping("val/f1"), accelerator="cuda", max_epochs=2).fit(Echo(), loader(), loader())
    empty = validate(loader(Stream(EVERY if last() else [])), accelerator="cuda")
    return callback.reports["val"], empty, validate(accelerator="cuda", **AS_GIVEN)


@pytest.mark.parametrize("world_size", [1, 2])
def test_nccl(world_size):
    if torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} CUDA devices")
    assert_exact([report for rank in run_ranks(on_gpus, world_size, backend="nccl") for report in rank])
