"""What k-fold needs from Lightning: seeding, the rank, and a Trainer that fits and tests one fold."""

import inspect
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from lightning_evalkit.internals.compiled import original_module
from lightning_evalkit.lightning.callback import EvalCallback, use_fold_units
from lightning_evalkit.lightning.fold_units import FoldUnits
from lightning_evalkit.report import Report

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
# With "validation" or "test" filled in. The step may rely on what the hooks set up, such as averaged weights.
_STEP_AND_HOOKS = (
    "{}_step",
    "on_{}_model_eval",
    "on_{}_model_train",
    "on_{}_start",
    "on_{}_end",
    "on_{}_epoch_start",
    "on_{}_epoch_end",
    "on_{}_batch_start",
    "on_{}_batch_end",
)


class FoldTrainer:
    """Fits the model of one fold, and then tests it on the held-out samples."""

    def __init__(
        self,
        model: Any,
        path: str,
        trainer_arguments: Mapping[str, Any],
        callback_options: Mapping[str, Any],
        units: np.ndarray | None,
    ) -> None:
        """`units` has the group of each sample of the whole dataset."""
        if not overrides(model, "test_step"):
            _use_validation_step_for_test(model)
        self._model = model
        self._callback = EvalCallback(**deepcopy(callback_options))
        if units is not None:
            use_fold_units(self._callback, FoldUnits(units))
        # ckpt_path="best" refers to the first ModelCheckpoint, so one that monitors a value goes first.
        user_callbacks = sorted(callbacks_in(trainer_arguments), key=_keeps_best_checkpoint, reverse=True)
        self._arguments = {
            **trainer_arguments,
            "default_root_dir": path,
            "callbacks": [self._callback, *user_callbacks],
        }

    def fit(self, train_loader: DataLoader, val_loader: DataLoader | None) -> None:
        """Build the Trainer and train. The other methods need this to have run."""
        if val_loader is None:
            # Otherwise Lightning would use the model's val_dataloader(), which may hold held-out samples.
            self._arguments["limit_val_batches"] = 0
        self._trainer = _lightning_package(self._model).Trainer(**self._arguments)
        self._trainer.fit(self._model, train_loader, val_loader)

    def test(self, test_loader: DataLoader) -> Report:
        """Evaluate the best checkpoint if one is monitored, and otherwise the last weights."""
        arguments: dict[str, Any] = {}
        if _keeps_best_checkpoint(self._trainer.checkpoint_callback) and not self._trainer.fast_dev_run:
            arguments["ckpt_path"] = "best"
            if "weights_only" in inspect.signature(self._trainer.test).parameters:
                # This run has just written the checkpoint, and its hyperparameters can be any objects.
                arguments["weights_only"] = False
        self._trainer.test(self._model, test_loader, verbose=False, **arguments)
        report = self._callback.reports.get("test")
        if not isinstance(report, Report):
            raise ValueError(
                "The held-out fold was not evaluated. If `trainer` has limit_test_batches=0, remove it. If the model's "
                "configure_callbacks() returns an EvalCallback, remove that: it replaces the one that "
                "cross_validate adds."
            )
        return report

    @property
    def device(self) -> torch.device:
        return self._trainer.strategy.root_device

    @property
    def is_global_zero(self) -> bool:
        return self._trainer.is_global_zero

    def barrier(self) -> None:
        """Wait for the other processes."""
        self._trainer.strategy.barrier()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed everything, also spawned processes and samplers. Afterwards, restore the caller's random state."""
    with _restore_seed_variables(), _restore_cpu_random_state(), _restore_cuda_random_state():
        seed_everything(seed, workers=True, verbose=False)
        yield


@contextmanager
def _restore_seed_variables() -> Iterator[None]:
    variables = {name: os.environ.get(name) for name in _SEED_VARIABLES}
    try:
        yield
    finally:
        for name, value in variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextmanager
def _restore_cpu_random_state() -> Iterator[None]:
    """Unlike Lightning's `isolate_rng`, this also restores the state after an exception."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@contextmanager
def _restore_cuda_random_state() -> Iterator[None]:
    """Reading CUDA's state would initialise it, and then a notebook could not fork a process for each GPU."""
    states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    callers_seed = torch.initial_seed()
    try:
        yield
    finally:
        if states is not None:
            torch.cuda.set_rng_state_all(states)
        else:
            # Until CUDA starts, torch only remembers the latest seed for it, and that is now the fold's. The one before
            # cannot be read, but `torch.manual_seed` gives the same seed to the CPU and to CUDA.
            torch.cuda.manual_seed_all(callers_seed)


def is_rank_zero() -> bool:
    """Whether this is the first process. It is known before any Trainer or process group exists."""
    return rank_zero_only.rank == 0  # type: ignore[attr-defined]


def overrides(model: Any, method: str) -> bool:
    """Whether the model has a step or hook of its own under this name."""
    package = _lightning_package(model)
    helpers = import_module(f"{package.__name__}.utilities.model_helpers")
    return helpers.is_overridden(method, original_module(model))


def callbacks_in(trainer_arguments: Mapping[str, Any]) -> list[Any]:
    """The `callbacks` argument as a list. A Trainer also takes one callback, or None."""
    callbacks = trainer_arguments.get("callbacks") or []
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def _lightning_package(model: Any) -> ModuleType:
    """`lightning.pytorch` or `pytorch_lightning`. The Trainer of one refuses the modules of the other."""
    for base in type(original_module(model)).__mro__:
        if base.__name__ == "LightningModule" and base.__module__.endswith(".core.module"):
            return import_module(base.__module__.removesuffix(".core.module"))
    raise ValueError(f"make_model() returned a {type(model).__name__}. It must return a LightningModule.")


def _use_validation_step_for_test(model: Any) -> None:
    """Let `test()` run the validation step. `validate()` would tune the threshold on the held-out fold."""
    if not overrides(model, "validation_step"):
        raise ValueError(
            "The model has no test_step and no validation_step, so a fold cannot be evaluated. Add one of them."
        )
    module = original_module(model)
    for pattern in _STEP_AND_HOOKS:
        validation_name = pattern.format("validation")
        test_name = pattern.format("test")
        if overrides(model, validation_name) and not overrides(model, test_name):
            setattr(module, test_name, getattr(module, validation_name))


def _keeps_best_checkpoint(callback: Any) -> bool:
    return hasattr(callback, "best_model_path") and getattr(callback, "monitor", None) is not None
