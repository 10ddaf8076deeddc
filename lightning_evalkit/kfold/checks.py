"""Refuses the set-ups in which one fold would leak into another, or that would fail only after training."""

import inspect
from collections.abc import Mapping, MutableMapping, Sized
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.lightning.callback import EvalCallback
from lightning_evalkit.messages import listed


def arguments(
    make_model: Any, dataset: Any, eval_dataset: Any, k: int, seed: int, val_fraction: float, loader: Mapping[str, Any]
) -> None:
    if not callable(make_model) or (hasattr(make_model, "parameters") and not isinstance(make_model, type)):
        raise ValueError(
            f"make_model is a {type(make_model).__name__}. Each fold needs a new model, so pass a function "
            "that makes one: `lambda: MyModel(...)`."
        )
    for data in (dataset, eval_dataset):
        if isinstance(data, DataLoader | IterableDataset) or not isinstance(data, Sized):
            raise ValueError(
                f"Folds cannot be cut from a {type(data).__name__}. Pass a dataset that has a length and "
                "can be indexed."
            )
    if len(eval_dataset) != len(dataset):
        raise ValueError(
            f"eval_dataset has {len(eval_dataset):,} samples and dataset {len(dataset):,}. "
            "Pass the same samples in the same order."
        )
    if not isinstance(k, Integral) or k < 2:
        raise ValueError(f"k={k!r} is no number of folds. Pass an integer of at least 2.")
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise ValueError(f"seed={seed!r} cannot seed the folds. Pass an integer from 0 to 2**32 - 1.")
    if not 0 <= val_fraction <= 0.5:
        raise ValueError(f"val_fraction={val_fraction!r} is out of range. Pass a share from 0 to 0.5.")
    if taken := sorted(loader.keys() & {"dataset", "shuffle", "sampler", "batch_sampler"}):
        raise ValueError(f"cross_validate chooses each loader's samples itself. Remove {listed(taken)} from `loader`.")


def callback_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - inspect.signature(EvalCallback).parameters.keys()):
        raise ValueError(
            f"Neither cross_validate nor EvalCallback has the option {listed(unknown)}. If it is the "
            f"Trainer's, pass trainer={{{unknown[0]!r}: ...}}; if the DataLoader's, loader={{...}}."
        )


def trainer_options(options: Any, shared: bool) -> None:
    """`shared` options serve all folds."""
    if not isinstance(options, Mapping):
        raise ValueError(
            f"`trainer` gave a {type(options).__name__}. Each fold needs a new Trainer, so give arguments: "
            "trainer={'max_epochs': 10}."
        )
    if "default_root_dir" in options:
        raise ValueError("Each fold has its own default_root_dir. Remove it from `trainer`, and pass log_dir.")
    if shared and not isinstance(options.get("logger"), bool | None):
        raise ValueError(
            "One logger cannot serve all folds. Pass a function of the fold's folder: "
            "trainer=lambda folder: {'logger': CSVLogger(folder)}."
        )
    if any(isinstance(callback, EvalCallback) for callback in callbacks_in(options)):
        raise ValueError(
            "cross_validate adds an EvalCallback to each fold. Remove yours from `trainer`, and pass its "
            "options to cross_validate."
        )


def fresh_model(model: Any, used: MutableMapping[int, Any]) -> None:
    """`used` collects the trained parameters by id. A frozen backbone may be shared."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if again := [name for name, parameter in trained.items() if used.get(id(parameter)) is parameter]:
        raise ValueError(
            f"make_model() returned parameters that an earlier fold has trained: {listed(again)}. They "
            "have seen this fold's held-out samples. Build the whole model inside make_model, or deepcopy it."
        )
    used.update({id(parameter): parameter for parameter in trained.values()})


def tuning(validates: bool, options: Mapping[str, Any], trainer_options: Mapping[str, Any]) -> None:
    if options.get("tune_threshold") is None:
        return
    if not validates:
        raise ValueError(
            "tune_threshold needs a validation set, since a held-out fold never tunes anything. Give the "
            "model a validation_step, and keep val_fraction above 0."
        )
    if any(getattr(c, "save_weights_only", False) and c.monitor for c in callbacks_in(trainer_options)):
        raise ValueError("tune_threshold is stored in the best checkpoint, so remove save_weights_only=True from it.")


def callbacks_in(trainer_options: Mapping[str, Any]) -> list[Any]:
    callbacks = trainer_options.get("callbacks") or []
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def ranks_agree(work: Any, device: Any) -> None:
    """Each process deals the folds and reads the folder for itself."""
    if any(theirs != work for theirs in Ranks(None, device).gather(work)):
        raise ValueError(
            "The processes differ in their folds or folders, so this fold is not kept. Give them the same "
            "dataset (seed whatever builds it), the same arguments, and one log_dir on a shared file system."
        )
