"""What the callback needs from a Lightning Trainer, and cannot get from its public interface."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from lightning_evalkit.internals.class_by_name import is_a


def combined_loader(trainer: Any) -> Any:
    """The `CombinedLoader` in which the running loop keeps its loaders, also if there is only one."""
    return trainer._active_loop._combined_loader


def combined_loader_mode(loader: Any) -> str:
    """The `mode` that a `CombinedLoader` was made with, such as "sequential"."""
    return loader._mode


def batch_limits(trainer: Any) -> list[int | float]:
    """The most batches that the running loop takes from each loader."""
    if trainer.training:
        return [trainer.num_training_batches]
    return trainer._active_loop.max_batches


def epoch_progress(trainer: Any) -> tuple[int, int | None]:
    """In a fit: this epoch's training batches that are done, and how many it has, if that is known."""
    done = trainer.fit_loop.epoch_loop.batch_progress.current.processed
    total = trainer.num_training_batches
    return done, total if isinstance(total, int) else None


def step_takes_iterator(trainer: Any) -> bool:
    """Whether the step has the argument `dataloader_iter`, and so fetches its own batches."""
    return is_a(trainer._active_loop._data_fetcher, "_DataLoaderIterDataFetcher")


def skipped_evaluation(trainer: Any) -> bool:
    """Whether `validate()` or `test()` had loaders but no batch on this rank, and so called no hook."""
    if not trainer.evaluating:
        return False
    return combined_loader(trainer) is not None and trainer._active_loop.skip


def load_validation_data(trainer: Any) -> None:
    """Set up the validation loaders of a fit, as Lightning itself does before the first validation."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def logged_keys(trainer: Any) -> list[str]:
    """The keys given to `self.log` since this pass began, as `callback_metrics` names them."""
    return list(_logged_results(trainer))


def compute_logged_values(trainer: Any, keys: Iterable[str]) -> None:
    """Have Lightning compute the epoch's value now, for those of `keys` that were logged."""
    results = _logged_results(trainer)
    for key in results.keys() & keys:
        results[key].compute()


def keep_logged_values_on_cpu(trainer: Any, keys: Iterable[str]) -> None:
    """Spare Lightning the moving of what it holds for these keys, whose values are on the CPU and always will be.

    It does that at each `self.log` and at the end of each pass, by copying every attribute of a torchmetrics object.
    For five keys, that takes longer than to compute a small report.
    """
    results = _logged_results(trainer)
    for key in results.keys() & keys:
        result = results[key]
        if result.is_tensor and result.value.is_cpu:
            vars(result)["to"] = _stay


def _stay(*args: Any, **kwargs: Any) -> None:
    """Lightning keeps an object whose `to` returns None."""


class LoggedKeyWatcher:
    """Lets others take over keys that we logged in the running hook.

    The module's hook comes after ours, and Lightning raises at a key's second `self.log` in one hook. So the `log` of
    the loop's results is replaced by one that first removes our value. Several callbacks share one watcher.
    """

    def __init__(self, results: Any) -> None:
        self._results = results
        # By hook and key: whom to tell.
        self._listeners: dict[tuple[str, str], Callable[[str], None]] = {}
        vars(results)["log"] = self

    def __getstate__(self) -> dict[str, Any]:
        """Spawned loader workers can pickle the Trainer, through a DataModule's `collate_fn`."""
        return {**vars(self), "_listeners": {}}

    @classmethod
    def of(cls, trainer: Any) -> "LoggedKeyWatcher":
        log = vars(trainer._results).get("log")
        return log if isinstance(log, cls) else cls(trainer._results)

    def watch(self, trainer: Any, keys: Iterable[str], on_takeover: Callable[[str], None]) -> None:
        hook = trainer.lightning_module._current_fx_name
        self._listeners.update({(hook, key): on_takeover for key in keys})

    def release(self, trainer: Any, keys: Iterable[str]) -> None:
        """Before we log these keys again ourselves."""
        hook = trainer.lightning_module._current_fx_name
        for key in keys:
            self._listeners.pop((hook, key), None)
            # What the module logged in an earlier run of this Trainer would refuse our other arguments.
            earlier = self._results.get(f"{hook}.{key}")
            if earlier is not None and earlier.has_reset and not _has_our_arguments(earlier.meta):
                del self._results[f"{hook}.{key}"]

    def close(self) -> None:
        vars(self._results).pop("log", None)

    @torch.compiler.disable
    def __call__(self, fx: str, name: str, *args: Any, **kwargs: Any) -> None:
        on_takeover = self._listeners.pop((fx, name), None)
        if on_takeover is not None:
            self._results.pop(f"{fx}.{name}", None)
            on_takeover(name)
        type(self._results).log(self._results, fx, name, *args, **kwargs)


def _has_our_arguments(meta: Any) -> bool:
    return meta.is_sum_reduction and meta.sync.rank_zero_only


def keys_of_other_loop(trainer: Any) -> list[str]:
    """In a fit, those that were ever logged in training if a validation is running, and the other way round."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.training else trainer.fit_loop.epoch_loop
    return [result.meta.name for result in loop._results.values()]


def logger_step(trainer: Any) -> int:
    """The step at which Lightning writes the logged values of the pass that is ending."""
    step_key = _logged_results(trainer).get("step")
    if step_key is not None and step_key.meta.logger and step_key._computed is not None:
        return int(step_key._computed)
    steps = trainer.fit_loop.epoch_loop._batches_that_stepped
    return steps - 1 if trainer.training else steps


def is_spawned(trainer: Any) -> bool:
    """Whether this process ends with the run, while the user's script goes on in its parent."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def _logged_results(trainer: Any) -> dict[str, Any]:
    results = {}
    for result in (trainer._results or {}).values():
        has_loader_suffix = result.meta.dataloader_idx is not None and result.meta.add_dataloader_idx
        if not result.has_reset and not has_loader_suffix:
            results[result.meta.name] = result
    return results
