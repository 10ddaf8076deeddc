"""Describes a run as JSON values, so that a later call can tell whether it is the same run.

Manifests store these descriptions. A change to their form needs a migration in `manifest.py`.
"""

import hashlib
import inspect
import json
from collections.abc import Mapping
from enum import Enum
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from lightning_evalkit.kfold.arguments import Arguments
from lightning_evalkit.kfold.fingerprint import fingerprint
from lightning_evalkit.kfold.split import Folds
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.function_metric import FunctionMetric
from lightning_evalkit.options import Options

# Trainer and DataLoader arguments that do not affect the results, so a resumed run may change them.
_IGNORED_ARGUMENTS = {
    "enable_model_summary",
    "enable_progress_bar",
    "log_every_n_steps",
    "logger",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "profiler",
}
_MAX_DEPTH = 6
_MAX_VALUE_CHARACTERS = 10_000
_HASH_PREFIX = "sha256:"
# All that manifests of version 1 say of a list from Hydra.
_LIST_WITHOUT_ITEMS = {"class": "ListConfig"}


def describe_settings(arguments: Arguments, folds: Folds) -> dict[str, Any]:
    """What is known before any model is built: the data, the folds and the arguments."""
    settings = {
        "k": arguments.k,
        "seed": arguments.seed,
        "samples": len(arguments.dataset),
        "val_fraction": arguments.val_fraction,
        "labels": None if folds.labels is None else folds.labels.classes,
        "groups": folds.groups,
        "folds": folds.fold_of_sample,
        "inputs": fingerprint(arguments.eval_dataset),
        **arguments.callback_options,
        **_relevant_arguments("loader", arguments.loader),
        **_relevant_arguments("trainer", arguments.shared_trainer_arguments),
    }
    return hash_long_values(_to_json(settings))


def describe_training(model: Any, trainer_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What is known only once a fold is set up: the model, and the arguments of its Trainer."""
    shapes = [None if torch.nn.parameter.is_lazy(tensor) else list(tensor.shape) for tensor in model.parameters()]
    training: dict[str, Any] = {"shapes of the parameters": _hash(shapes)}
    for name, value in model.hparams.items():
        training[f"hparams.{name}"] = value
    for name, value in _relevant_arguments("trainer", trainer_arguments).items():
        # Objects are left out, because they may hold the fold's path.
        if isinstance(value, int | float | str):
            training[name] = value
    return hash_long_values(_to_json(training))


def hash_long_values(description: dict[str, Any]) -> dict[str, Any]:
    """Replace each long value, such as a vocabulary, by its hash. This keeps a manifest within its size limit."""
    result = {}
    for name, value in description.items():
        text = json.dumps(value, sort_keys=True)
        result[name] = _hash(text) if len(text) > _MAX_VALUE_CHARACTERS else value
    return result


def changed_names(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """The names whose values differ between a manifest's description and that of this call."""
    return [name for name in {**stored, **current} if not _is_same(stored.get(name), current.get(name))]


def _is_same(stored: Any, current: Any) -> bool:
    if stored == current:
        return True
    if stored == _LIST_WITHOUT_ITEMS:
        return isinstance(current, list) or str(current).startswith(_HASH_PREFIX)
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and not changed_names(stored, current)
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(_is_same, stored, current))
    return False


def _relevant_arguments(prefix: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in arguments.items() if name not in _IGNORED_ARGUMENTS}


def _to_json(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """A JSON value that is the same in every process. Containers and objects are followed `depth` levels down."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        items = value.tolist()
        return _hash(_to_json(items) if value.dtype == object else items)
    if isinstance(value, np.generic):
        value = value.item()
    is_nan_or_infinite = isinstance(value, float) and not np.isfinite(value)
    if is_nan_or_infinite or isinstance(value, Enum | PathLike):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__qualname__", type(value).__name__)
    if depth == 0:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): _to_json(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item, depth - 1) for item in value]
    if isinstance(value, Metric):
        return _metric_to_json(value, depth)
    return {"class": type(value).__name__, **_to_json(_stored_arguments(value), depth)}


def _metric_to_json(metric: Metric, depth: int) -> dict[str, Any]:
    """The class, the options that were given, and the arguments that a subclass adds."""
    # `**options` is no argument of the subclass: `constructor_arguments` lists those that were given.
    subclass_arguments = {
        name: value for name, value in _stored_arguments(metric).items() if not isinstance(value, Options)
    }
    subclass_arguments.pop("interval_method", None)  # `constructor_arguments` has it unless it is the default.
    # Elsewhere a function is stored as its name alone, and older manifests must still match.
    if isinstance(metric, FunctionMetric):
        subclass_arguments["fn"] = _function_parts(metric.fn)
    return {
        "class": type(metric).__name__,
        **_to_json(metric.constructor_arguments()),
        **_to_json(subclass_arguments, depth),
    }


def _function_parts(function: Any) -> list[Any]:
    """The function with the numbers that it uses, which tell two lambdas or two closures apart."""
    if isinstance(function, partial):
        return [*_function_parts(function.func), function.args, function.keywords]
    if not inspect.isfunction(function):
        return [function]
    values = [*function.__code__.co_consts, *(function.__defaults__ or ())]
    values += inspect.getclosurevars(function).nonlocals.values()
    return [function, *(value for value in values if isinstance(value, int | float))]


def _stored_arguments(instance: Any) -> dict[str, Any]:
    """The constructor arguments that an object keeps in attributes of the same names."""
    attributes = getattr(instance, "__dict__", {})
    parameters = inspect.signature(type(instance).__init__).parameters
    return {name: attributes[name] for name in parameters if name in attributes}


def _hash(value: Any) -> str:
    digest = hashlib.sha256(json.dumps(value).encode()).hexdigest()
    return f"{_HASH_PREFIX}{digest[:16]}"
