"""Logs keys such as `val/f1`, so that loggers, checkpoints, schedulers and the progress bar see them."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.internals import trainer as trainer_internals
from lightning_evalkit.internals.class_by_name import is_a
from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.lightning.loaders import UNNAMED_LOADER
from lightning_evalkit.lightning.stage_messages import StageMessages
from lightning_evalkit.messages import listed
from lightning_evalkit.writers.names import ascii_key, key_part, with_hash

# `self.log` takes up to a millisecond a key. With more keys than this, the per-class ones go around it.
MAX_KEYS_THROUGH_LOG = 100
# A spawned process deadlocks when its results pass 64 KB, which is about 250 keys.
MAX_KEYS_FROM_SPAWN = 150
_FILE_NAMES_IGNORE_CASE = sys.platform in ("darwin", "win32")
_USE_PREFIX = 'Rename the other key, or give the callback a prefix, as in EvalCallback(prefix="eval").'

# By loader name, and then by the end of the key, such as `f1`.
ValuesByLoader = Mapping[str, Mapping[str, float]]


class KeyedValues(NamedTuple):
    """The values of a pass by their full keys, and what `prog_bar` selects of them."""

    values: dict[str, float]
    bar_keys: set[str]
    unknown_bar_names: list[str]


class KeyLogger:
    """Logs the keys of one stage. `keys_of_others` are those that the module or another callback logged."""

    def __init__(self, options: CallbackOptions, stage: str, messages: StageMessages) -> None:
        self._options = options
        self._messages = messages
        self.root = options.key_root(stage)
        # Both are of the last pass.
        self.values: dict[str, float] = {}
        self.unknown_bar_names: list[str] = []
        # The values that Lightning does not send to the loggers for us.
        self._unwritten: dict[str, float] = {}
        # Those that others turned out to log too, when it was too late to end the fit. We no longer log them.
        self.given_up_keys: set[str] = set()
        self._watcher: trainer_internals.LoggedKeyWatcher | None = None

    def log(self, trainer: Trainer, by_loader: ValuesByLoader, keys_of_others: set[str], can_log: bool) -> None:
        """Call it on every rank. `can_log`: whether `self.log` works now."""
        values, bar_keys, self.unknown_bar_names = self._keyed_values(trainer, by_loader)
        fitting = trainer.state.fn == "fit"
        if fitting:
            taken = keys_of_others.union(trainer_internals.keys_of_other_loop(trainer))
            self.give_up(taken.intersection([*values, *self.values]) - self.given_up_keys)
            values = {key: value for key, value in values.items() if key not in self.given_up_keys}
            self._watcher = trainer_internals.LoggedKeyWatcher.of(trainer)
            self._watcher.release(trainer, values)
        elif conflict := _conflict_error(values, keys_of_others):
            raise ValueError(conflict)
        callback_metrics = trainer.callback_metrics
        for key in self.values.keys() - values.keys():
            callback_metrics.pop(key, None)  # Lightning would keep the last epoch's value.
        self.values = values

        # Python numbers would become float32.
        as_tensor = torch.tensor(list(values.values()), dtype=torch.float64, device="cpu")
        remaining = dict(zip(values, as_tensor, strict=True))
        logged_keys = _keys_for_module_log(trainer, values, bar_keys) if can_log else []
        # Lightning's "step" key sets the x axis. In a fit it would move the module's other values too,
        # so there we write to the loggers ourselves.
        by_epoch = self._options.x_axis == "epoch"
        writes_directly = by_epoch and fitting
        to_logger = False if writes_directly else None  # None is Lightning's default.
        for key in logged_keys:
            _module_log(trainer, key, remaining.pop(key), prog_bar=key in bar_keys, logger=to_logger)
        trainer_internals.keep_logged_values_on_cpu(trainer, logged_keys)
        if "step" not in keys_of_others:
            if by_epoch and can_log and not writes_directly:
                _module_log(trainer, "step", torch.tensor(float(trainer.current_epoch)))
            logged_keys.append("step")
        if trainer.world_size == 1 and Ranks.connected():
            # On one device Lightning drops `sync_dist`. In a process group it then advises to set it, for
            # each value that is not computed yet.
            trainer_internals.compute_logged_values(trainer, logged_keys)

        callback_metrics.update({key: tensor.clone() for key, tensor in remaining.items()})
        self._unwritten = values if writes_directly else {key: values[key] for key in remaining}
        if self._watcher is not None:
            self._watcher.watch(trainer, values, self._on_takeover)

    def give_up(self, keys: Iterable[str]) -> None:
        """Leave these keys to the module or the other callback, for the rest of the fit."""
        keys = sorted(keys)
        if not keys:
            return
        self.given_up_keys.update(keys)
        for key in keys:
            self.values.pop(key, None)
            self._unwritten.pop(key, None)
        text = (
            f"The module or another callback logs {listed(keys)}, which EvalCallback would log too. Any such key "
            f"keeps the other value, and the fit goes on. {_USE_PREFIX}"
        )
        self._messages.warn_once(UNNAMED_LOADER, "keys of others", text)

    def close(self) -> None:
        """Leave Lightning's logging as it was."""
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None

    def write_remaining(self, trainer: Trainer, step: int) -> None:
        """Send the loggers what `self.log` did not. Call it on rank 0, once the step is known."""
        values = self._unwritten
        self._unwritten = {}
        if not values:
            return
        for logger in trainer.loggers:
            logger.log_metrics({**values, "epoch": trainer.current_epoch}, step=step)
            logger.save()

    def keys_of_others(self, trainer: Trainer) -> list[str]:
        """The keys logged so far in this pass that could be ours too."""
        return [key for key in trainer_internals.logged_keys(trainer) if key.startswith(self.root) or key == "step"]

    def may_conflict(self, keys_of_others: set[str]) -> bool:
        """A quick test that needs no report, and that is False for most modules."""
        names = ["threshold", "_tuned", *map(key_part, self._options.metrics)]
        return any(name in key or ascii_key(name) in key for name in names for key in keys_of_others)

    def has_metric_key(self, keys_of_others: set[str]) -> bool:
        """Whether one of the keys ends in the name of one of our metrics."""
        names = set(map(key_part, self._options.metrics))
        return any(key.rpartition("/")[2] in names for key in keys_of_others)

    def find_conflict(self, trainer: Trainer, by_loader: ValuesByLoader, keys_of_others: set[str]) -> str | None:
        """The error that `log` would raise."""
        return _conflict_error(self._keyed_values(trainer, by_loader).values, keys_of_others)

    def trim_for_parent(self, trainer: Trainer) -> None:
        """Shorten the `callback_metrics` that a spawned process sends to its parent. Per-class keys go first."""
        callback_metrics = trainer.callback_metrics
        by_importance = sorted(self.values, key=_is_per_class)
        for key in reversed(by_importance):
            if len(callback_metrics) > MAX_KEYS_FROM_SPAWN:
                callback_metrics.pop(key, None)

    def add_advice_to(self, error: BaseException) -> None:
        """Lightning refuses a key's second `self.log` in one hook, and does not say that we logged the first."""
        text = str(error)
        if "twice in" in text and any(f"self.log({key}," in text for key in self.values):
            error.args = (f"{text}. EvalCallback logs this key as well. {_USE_PREFIX}",)

    def _on_takeover(self, key: str) -> None:
        self.give_up([key])
        # The last hook of ours in this fit may have run already.
        self._messages.emit_warnings()

    def _keyed_values(self, trainer: Trainer, by_loader: ValuesByLoader) -> KeyedValues:
        mlflow_loggers = [logger for logger in trainer.loggers if is_a(logger, "MLFlowLogger")]
        prog_bar = self._options.prog_bar
        bar_names = [] if isinstance(prog_bar, bool) else list(prog_bar)
        values: dict[str, float] = {}
        bar_keys: set[str] = set()
        found_names: set[str] = set()
        for loader_name, loader_values in by_loader.items():
            start = self.root if loader_name == UNNAMED_LOADER else f"{self.root}/{key_part(loader_name)}"
            for name, value in loader_values.items():
                key = f"{start}/{name}"
                if mlflow_loggers:
                    key = ascii_key(key)
                values[key] = value
                matches = {wanted for wanted in bar_names if name in (wanted, key_part(wanted))}
                found_names |= matches
                if matches or (prog_bar is True and "/" not in name):
                    bar_keys.add(key)
        unknown_names = [name for name in bar_names if name not in found_names]
        # MLflow's own store, which has a `save_dir`, makes a file of each key.
        if _FILE_NAMES_IGNORE_CASE and any(logger.save_dir for logger in mlflow_loggers):
            new_keys = _distinct_in_any_case(list(values))
            values = {new_keys[key]: value for key, value in values.items()}
            bar_keys = {new_keys[key] for key in bar_keys}
        return KeyedValues(values, bar_keys, unknown_names)


def _module_log(
    trainer: Trainer, key: str, value: torch.Tensor, prog_bar: bool = False, logger: bool | None = None
) -> None:
    """The one call of the module's `self.log`."""
    trainer.lightning_module.log(
        key,
        value,
        prog_bar=prog_bar,
        logger=logger,
        # Few modules log a sum. So if one uses this key, Lightning refuses that and does not average the two.
        reduce_fx="sum",
        # Every rank has the same value. These two together say so: no collective, and no advice to add one.
        sync_dist=True,
        rank_zero_only=True,
        add_dataloader_idx=False,
    )


def _keys_for_module_log(trainer: Trainer, values: Mapping[str, float], bar_keys: set[str]) -> list[str]:
    """The keys that go through `self.log`. The others go straight to `callback_metrics` and the loggers."""
    keys = list(values)
    if len(keys) > MAX_KEYS_THROUGH_LOG:
        keys = [key for key in keys if not _is_per_class(key) or key in bar_keys]
    if trainer_internals.is_spawned(trainer):
        return keys[:MAX_KEYS_THROUGH_LOG]
    return keys


def _distinct_in_any_case(keys: list[str]) -> dict[str, str]:
    """For each key a new one. Of those that differ only in case, the ones with capitals get a hash."""
    counts = Counter(key.lower() for key in keys)
    return {key: key if counts[key.lower()] == 1 or key.islower() else with_hash(key, key) for key in keys}


def _is_per_class(key: str) -> bool:
    return "_per_class/" in key


def _conflict_error(values: Mapping[str, float], keys_of_others: set[str]) -> str | None:
    conflicts = [key for key in values if key in keys_of_others]
    if not conflicts:
        return None
    return (
        f"EvalCallback logs {listed(conflicts)}, and so does the module or another callback. Lightning would mix "
        f"the two values. {_USE_PREFIX}"
    )
