"""The loaders and stages of a callback share `max_score_bytes`. The one that loses least gives way."""

import lightning as L
import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback
from lightning_evalkit.pipeline import Pipeline
from tests.core.test_memory_limit import stored_bytes
from tests.lightning.kit import Echo, dataset, exactly, loader, on_ranks, reference, trainer, with_ids
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
LIMIT = 2_500_000
# About half the limit.
HALF = dataset(6000, 50)


def validate_loaders_with_repeats():
    """The reports, and the most that this rank stored. An odd number of ids puts their repeats on the other rank."""
    pipelines, totals = {}, []
    update = Pipeline.update

    class Watcher(L.Callback):
        def on_validation_batch_start(self, *arguments):
            totals.append(sum(map(stored_bytes, pipelines)))

    repeated = TensorDataset(*HALF[torch.arange(12_000) % 1501])
    callback = EvalCallback(max_score_bytes=LIMIT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pipeline, "update", lambda self, *a, **k: update(pipelines.setdefault(self, self), *a, **k))
        loaders = [loader(repeated, 1500) for _ in range(4)]
        on_ranks(callback, Watcher()).validate(Echo(with_ids), loaders, verbose=False)
    return list(callback.reports["val"].values()), max(totals)


@pytest.mark.parametrize("world_size", [1, 2])
def test_loaders_with_repeated_ids_keep_within_the_limit(world_size):
    wanted = reference(HALF, slice(1501))
    for reports, most_bytes in run_ranks(validate_loaders_with_repeats, world_size):
        assert LIMIT / 2 < most_bytes <= LIMIT
        for report in reports:
            assert (report.num_samples, dict(report)) == (1501, exactly(wanted))


def test_training_gives_way_to_a_larger_validation():
    class Trains(Echo):
        def training_step(self, batch, batch_idx):
            return {"loss": self.weight.sum(), "preds": batch[0], "y": batch[1]}

    callback = EvalCallback(["auroc"], train=True, max_score_bytes=LIMIT)
    trainer(callback).fit(Trains(), loader(HALF, 1500), loader(dataset(9000, 50), 1500))
    assert callback.reports["val"].results["auroc"].error_bound is None
    assert callback.reports["train"].results["auroc"].error_bound is not None
