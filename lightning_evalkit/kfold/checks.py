"""Refuses set-ups in which one fold would leak into another, or that would fail only after training."""

import inspect
from collections.abc import Mapping, Sequence, Sized
from numbers import Integral
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.lightning.callback import EvalCallback
from lightning_evalkit.lightning.callback_options import TUNING_OPTIONS
from lightning_evalkit.lightning.folds import callbacks_in, is_rank_zero
from lightning_evalkit.messages import counted, listed, warn
from lightning_evalkit.report import Report

_PASS_GROUPS = "Pass each sample's unit to cross_validate as groups=, which keeps its samples together."


def check_make_model(make_model: Any) -> None:
    is_model = hasattr(make_model, "parameters") and not isinstance(make_model, type)
    if is_model or not callable(make_model):
        raise ValueError(
            f"make_model is a {type(make_model).__name__}. Each fold needs a new model, so pass a function "
            "that makes one: `lambda: MyModel(...)`."
        )


def check_datasets(dataset: Any, eval_dataset: Any) -> None:
    for data in (dataset, eval_dataset):
        if isinstance(data, DataLoader | IterableDataset) or not isinstance(data, Sized):
            raise ValueError(
                f"A {type(data).__name__} cannot be split into folds, because the folds choose samples by index. "
                "Pass a dataset that supports len(dataset) and dataset[i]."
            )
    if len(eval_dataset) != len(dataset):
        raise ValueError(
            f"eval_dataset has {counted(len(eval_dataset), 'sample')}, but dataset has {len(dataset):,}. "
            "The folds use the same indices for both, so they must hold the same samples in the same order."
        )


def check_split_arguments(k: int, seed: int, val_fraction: float) -> None:
    if not isinstance(k, Integral) or k < 2:
        raise ValueError(f"k={k!r} is not a valid number of folds. Pass an integer of at least 2.")
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise ValueError(f"seed={seed!r} is not a valid seed. Pass an integer from 0 to 2**32 - 1.")
    if not 0 <= val_fraction <= 0.5:
        raise ValueError(f"val_fraction={val_fraction!r} is out of range. Pass a number from 0 to 0.5.")


def check_loader_arguments(loader: Mapping[str, Any]) -> None:
    reserved = sorted(loader.keys() & {"dataset", "shuffle", "sampler", "batch_sampler"})
    if reserved:
        raise ValueError(
            f"cross_validate chooses the samples of each DataLoader and their order. Remove {listed(reserved)} "
            "from `loader`."
        )


def check_callback_options(options: Mapping[str, Any]) -> None:
    known = inspect.signature(EvalCallback).parameters
    unknown = sorted(options.keys() - known.keys())
    if unknown:
        raise ValueError(
            f"Neither cross_validate nor EvalCallback has the option {listed(unknown)}. Pass a Trainer argument as "
            f"trainer={{{unknown[0]!r}: ...}}, and a DataLoader argument as loader={{{unknown[0]!r}: ...}}."
        )
    # The constructor checks the values.
    EvalCallback(**options)


def check_unit_without_groups(options: Mapping[str, Any]) -> None:
    if options.get("aggregate") is not None:
        raise ValueError(f"aggregate needs all samples of a unit in one fold. {_PASS_GROUPS}")


def check_units_stay_in_one_fold(folds: Sequence[Report]) -> None:
    """The user's `unit` is known only from the batches, so this shows after the folds have run."""
    distinct = []
    for fold in folds:
        assert fold.predictions is not None
        units = fold.predictions.ids if fold.aggregate else fold.predictions.units
        if units is not None:
            distinct.append(np.unique(units.astype(str)))
    if not distinct:
        return
    _, folds_per_unit = np.unique(np.concatenate(distinct), return_counts=True)
    num_split = int((folds_per_unit > 1).sum())
    if not num_split:
        return
    text = f"The samples of {counted(num_split, 'unit')} lie in several folds, so models were tested on units they saw."
    if folds[0].aggregate:
        raise ValueError(f"{text} {_PASS_GROUPS}")
    if is_rank_zero():
        warn(f"{text} That makes the results too good. {_PASS_GROUPS}")


def check_groups_can_be_pooled(options: Mapping[str, Any], loader_arguments: Mapping[str, Any]) -> None:
    """A sample's group is found by its position in the batch."""
    if options.get("aggregate") is None:
        return
    if loader_arguments.get("collate_fn") is not None or options.get("train"):
        raise ValueError(
            "With a collate_fn or with train=True, cross_validate cannot tell which of its groups each row belongs to, "
            'and aggregate needs that. Put the unit into the batch, and say where it is: unit="patient".'
        )


def check_trainer_arguments(arguments: Any) -> None:
    if not isinstance(arguments, Mapping):
        raise ValueError(
            f"Got a {type(arguments).__name__} from `trainer`. Each fold needs a new Trainer, so give arguments "
            "in a dict: trainer={'max_epochs': 10}."
        )
    if "default_root_dir" in arguments:
        raise ValueError(
            "`trainer` has default_root_dir, but each fold needs its own folder. Remove it, and pass log_dir "
            "to cross_validate."
        )
    if any(isinstance(callback, EvalCallback) for callback in callbacks_in(arguments)):
        raise ValueError(
            "cross_validate adds an EvalCallback to each fold. Remove yours from `trainer`, and pass its "
            "options to cross_validate."
        )


def check_no_shared_logger(trainer_arguments: Mapping[str, Any]) -> None:
    if not isinstance(trainer_arguments.get("logger"), bool | None):
        raise ValueError(
            "One logger would mix the values of all folds. Pass a function that makes a logger for each fold's "
            "folder: trainer=lambda folder: {'logger': CSVLogger(folder)}."
        )


def check_tuning(option: str, has_validation: bool, trainer_arguments: Mapping[str, Any]) -> None:
    """Refuse a fold that could not do what `option` of `TUNING_OPTIONS` asks, or could not keep it for the test."""
    if not has_validation:
        raise ValueError(
            f"{option} needs a validation set, because tuning on the held-out fold would make its results "
            "too good. Give the model a validation_step, and keep val_fraction above 0."
        )
    for callback in callbacks_in(trainer_arguments):
        if getattr(callback, "save_weights_only", False) and callback.monitor:
            raise ValueError(
                f"The {TUNING_OPTIONS[option]} is saved in the best checkpoint, but this ModelCheckpoint saves only "
                f"weights. To use {option}, remove save_weights_only=True from it."
            )


def check_ranks_agree(description: Any, device: torch.device) -> None:
    """Each process splits the data and reads the folder by itself, so compare what they found."""
    descriptions = Ranks(None, device).gather(description)
    if any(other != description for other in descriptions):
        raise ValueError(
            "The processes have different folds or folders, so this fold was not saved. Give them the same dataset "
            "(seed the code that builds it), the same arguments, and one log_dir on a shared file system."
        )


class TrainedParameters:
    """The parameters that earlier folds have trained. Frozen ones, such as a backbone, may be shared."""

    def __init__(self) -> None:
        # Weak references let the model of a finished fold be freed.
        self._by_id: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def check_and_add(self, model: torch.nn.Module) -> None:
        """Refuse a model that shares a trainable parameter with an earlier one."""
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        reused = [name for name, parameter in trainable.items() if self._by_id.get(id(parameter)) is parameter]
        if reused:
            raise ValueError(
                f"make_model() returned parameters that an earlier fold has trained: {listed(reused)}. They have "
                "seen this fold's held-out samples. Build the whole model inside make_model, or use copy.deepcopy."
            )
        for parameter in trainable.values():
            self._by_id[id(parameter)] = parameter
