"""The loaders and stages of a callback share `max_score_bytes`. The one that loses least gives way."""

import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback
from tests.lightning.kit import Echo, dataset, exactly, loader, reference, trainer, with_ids

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
LIMIT = 2_500_000
# About half the limit.
HALF = dataset(6000, 50)


def test_loaders_that_fit_alone_can_still_drop_their_repeated_ids():
    repeated = TensorDataset(*HALF[torch.arange(6000) % 5700])
    callback = EvalCallback(["accuracy"], max_score_bytes=LIMIT)
    trainer(callback).validate(Echo(with_ids), [loader(repeated, 1500) for _ in range(3)], verbose=False)
    wanted = reference(HALF, slice(5700))["accuracy"]
    assert [report["accuracy"] for report in callback.reports["val"].values()] == exactly([wanted] * 3)


def test_training_gives_way_to_a_larger_validation():
    class Trains(Echo):
        def training_step(self, batch, batch_idx):
            return {"loss": self.weight.sum(), "preds": batch[0], "y": batch[1]}

    callback = EvalCallback(["auroc"], train=True, max_score_bytes=LIMIT)
    trainer(callback).fit(Trains(), loader(HALF, 1500), loader(dataset(9000, 50), 1500))
    assert callback.reports["val"].results["auroc"].error_bound is None
    assert callback.reports["train"].results["auroc"].error_bound is not None
