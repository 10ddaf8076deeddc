"""Trains and scores one fold."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from lightning.pytorch import seed_everything
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, Subset

from lightning_evalkit.kfold.checks import callbacks_in
from lightning_evalkit.lightning.callback import EvalCallback
from lightning_evalkit.report import Report

# A step may rely on what its hooks set up, such as averaged weights.
_STATE_HOOKS = (
    "{}_step",
    "on_{}_model_eval",
    "on_{}_model_train",
    *(f"on_{{}}{scope}_{edge}" for scope in ("", "_epoch", "_batch") for edge in ("start", "end")),
)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds a fold, spawned ranks and samplers included, and gives the caller's random state back."""
    variables = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
    try:
        with isolate_rng():
            seed_everything(seed, workers=True, verbose=False)
            yield
    finally:
        for name, value in variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def package_of(model: Any) -> ModuleType:
    """`lightning.pytorch` or `pytorch_lightning`: each Trainer takes only its own modules."""
    for base in type(getattr(model, "_orig_mod", model)).__mro__:
        if base.__name__ == "LightningModule" and base.__module__.endswith(".core.module"):
            return import_module(base.__module__.removesuffix(".core.module"))
    raise ValueError(f"make_model() returned a {type(model).__name__}. It must return a LightningModule.")


def has_step(model: Any, name: str) -> bool:
    helpers = import_module(f"{package_of(model).__name__}.utilities.model_helpers")
    return helpers.is_overridden(name, getattr(model, "_orig_mod", model))


def make_loader(dataset: Any, indices: np.ndarray, options: dict[str, Any], train: bool) -> DataLoader:
    if not train:
        options = {**options, "drop_last": False}
    return DataLoader(Subset(dataset, indices.tolist()), shuffle=train, **options)


def fit_and_test(
    model: Any,
    loaders: tuple[DataLoader, DataLoader | None, DataLoader],
    path: str,
    trainer_options: Mapping[str, Any],
    options: dict[str, Any],
) -> tuple[Any, Report]:
    """The held-out loader is first read when training is over and the weights are chosen."""
    train, validation, held_out = loaders
    if not has_step(model, "test_step"):
        if not has_step(model, "validation_step"):
            raise ValueError("The model has no test_step and no validation_step to score a fold. Add one.")
        # Not `validate()`: that would tune the threshold on the held-out fold.
        inner = getattr(model, "_orig_mod", model)
        for hook in _STATE_HOOKS:
            if has_step(model, hook.format("validation")) and not has_step(model, hook.format("test")):
                setattr(inner, hook.format("test"), getattr(inner, hook.format("validation")))

    evaluation = EvalCallback(**deepcopy(options))
    # "best" means the first ModelCheckpoint, so one that monitors a value goes first.
    others = sorted(callbacks_in(trainer_options), key=lambda c: not _picks_best(c))
    settings = {**trainer_options, "default_root_dir": path, "callbacks": [evaluation, *others]}
    if validation is None:
        settings["limit_val_batches"] = 0  # Else the model's own val_dataloader() would stand in.
    trainer = package_of(model).Trainer(**settings)
    trainer.fit(model, train, validation)

    restore: dict[str, Any] = {}
    if _picks_best(trainer.checkpoint_callback) and not trainer.fast_dev_run:
        restore["ckpt_path"] = "best"
        if "weights_only" in inspect.signature(trainer.test).parameters:
            restore["weights_only"] = False  # Written a moment ago, with whatever hyperparameters it has.
    trainer.test(model, held_out, verbose=False, **restore)
    report = evaluation.reports.get("test")
    if not isinstance(report, Report):
        raise ValueError(
            "The held-out fold was not evaluated. Remove limit_test_batches=0, and any EvalCallback in the "
            "model's configure_callbacks(), which displaces the one that cross_validate adds."
        )
    return trainer, report


def _picks_best(callback: Any) -> bool:
    return hasattr(callback, "best_model_path") and getattr(callback, "monitor", None) is not None
