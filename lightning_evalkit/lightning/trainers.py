"""What we read from a Trainer. The private attributes that we rely on are all here."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import CombinedLoaderTracker, LoaderTracker
from lightning_evalkit.internals.classes import is_a

# The name of a stage's only loader.
ONLY = ""


def ranks_of(trainer: Trainer) -> Ranks:
    """The ranks that share out the data between them."""
    strategy = trainer.strategy
    if trainer.world_size == 1:
        return Ranks.alone()
    if Ranks().size == 1:
        raise ValueError(
            f"{type(strategy).__name__} runs {trainer.world_size} processes without a torch.distributed "
            "process group, which EvalCallback needs to join their results. Evaluate on one device."
        )
    if is_a(strategy, "ModelParallelStrategy"):
        return Ranks(strategy.device_mesh["data_parallel"].get_group(), strategy.root_device)  # type: ignore[attr-defined]
    return Ranks(None, strategy.root_device)


def coverages(trainer: Trainer, ranks: Ranks) -> dict[str, LoaderTracker | CombinedLoaderTracker]:
    """By loader name, in the order of `dataloader_idx`."""
    combined = _loop(trainer)._combined_loader
    loaders = combined.flattened
    parts = [LoaderTracker(loader, ranks, strict=not trainer.training) for loader in loaders]
    if len(parts) == 1:
        return {ONLY: parts[0]}
    paths = list(_paths(combined.iterables, loaders))
    if combined._mode != "sequential":

        def split(batch: Any) -> list[Any]:
            return [_at(batch, path) for path in paths]

        return {ONLY: CombinedLoaderTracker(parts, split, cycles=combined._mode == "max_size_cycle")}
    names = ["_".join(map(str, path)) for path in paths]
    if len(set(names) - {ONLY}) != len(parts):
        names = [str(index) for index in range(len(parts))]
    return dict(zip(names, parts, strict=True))


def _paths(nest: Any, loaders: list[Any]) -> Iterator[tuple[Any, ...]]:
    if any(nest is loader for loader in loaders):
        yield ()
    elif isinstance(nest, Mapping | list | tuple):
        for key, inner in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from ((key, *path) for path in _paths(inner, loaders))


def _at(batch: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        batch = batch[key]
    return batch


def _loop(trainer: Trainer) -> Any:
    return trainer._active_loop


def batch_limits(trainer: Trainer) -> list[int | float]:
    """The most batches that Lightning takes from each loader."""
    return [trainer.num_training_batches] if trainer.training else _loop(trainer).max_batches


def step_takes_iterator(trainer: Trainer) -> bool:
    return is_a(_loop(trainer)._data_fetcher, "_DataLoaderIterDataFetcher")


def skipped_evaluation(trainer: Trainer) -> bool:
    """Whether `validate()` or `test()` had loaders but no batch on this rank, and so called no hook."""
    return trainer.evaluating and _loop(trainer)._combined_loader is not None and _loop(trainer).skip


def validation_batches(trainer: Trainer) -> int | float | None:
    """This rank's count in a fit; None while no rank can be without batches and yet go on."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    allowed = any(getattr(o, "allow_zero_length_dataloader_with_multiple_devices", False) for o in owners)
    if not (allowed and trainer.enable_validation):
        return None
    if trainer.val_dataloaders is None:
        # As Lightning itself does when the first epoch validates.
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
    return sum(trainer.num_val_batches)


def logged_now(trainer: Trainer) -> dict[str, Any]:
    """What was given to `self.log` since this pass began, by its name in `callback_metrics`."""
    return {
        result.meta.name: result
        for result in (trainer._results or {}).values()
        if not result.has_reset and (result.meta.dataloader_idx is None or not result.meta.add_dataloader_idx)
    }


def settle_logged(trainer: Trainer, keys: list[str]) -> None:
    """On one device Lightning drops `sync_dist`, yet in a process group advises it for a value not computed yet."""
    if trainer.world_size == 1 and Ranks.connected():
        logged = logged_now(trainer)
        for key in logged.keys() & keys:
            logged[key].compute()


def makes_callbacks(trainer: Trainer) -> bool:
    method = trainer.lightning_module.configure_callbacks
    return getattr(method, "__qualname__", "") != "LightningModule.configure_callbacks"


def logger_step(trainer: Trainer) -> int:
    """Where Lightning puts the scalars of the pass that is ending."""
    own = logged_now(trainer).get("step")
    if own is not None and own.meta.logger and own._computed is not None:
        return int(own._computed)
    return trainer.fit_loop.epoch_loop._batches_that_stepped - trainer.training


def read_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """The checkpoint that this run loaded; empty where it is no single file that can be read again."""
    try:
        return trainer.strategy.checkpoint_io.load_checkpoint(trainer.ckpt_path)  # type: ignore[arg-type]
    except Exception:
        return {}


def is_spawned(trainer: Trainer) -> bool:
    """Whether this process ends with the run, while the user's script goes on in its parent."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def log_folder(trainer: Trainer) -> str | None:
    """The run's own folder. `trainer.log_dir` is a collective, and some loggers share it among runs."""
    for logger in trainer.loggers:
        if logger.log_dir:
            return str(logger.log_dir)
    for logger in trainer.loggers:
        if logger.save_dir and not is_a(logger, "MLFlowLogger"):
            return f"{logger.save_dir}/{logger.name}/{logger.version}"
    for logger in trainer.loggers:
        if is_a(logger, "MLFlowLogger"):
            return f"{trainer.default_root_dir}/lightning_logs/{logger.version}"
    return None
