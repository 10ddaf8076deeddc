"""Finds the Trainer's loaders and the ranks that share them, and makes the trackers that find the padding."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import (
    CombinedLoaderTracker,
    LengthWatcher,
    LoaderTracker,
    start_recording,
    stop_recording,
)
from lightning_evalkit.internals import trainer as trainer_internals
from lightning_evalkit.internals.class_by_name import is_a

AnyLoaderTracker = LoaderTracker | CombinedLoaderTracker
# The name of a stage's only loader, which does not appear in the keys.
UNNAMED_LOADER = ""


def data_parallel_ranks(trainer: Trainer) -> Ranks:
    """The ranks that divide the data between them."""
    strategy = trainer.strategy
    if trainer.world_size == 1:
        return Ranks.alone()
    if Ranks().size == 1:
        raise ValueError(
            f"{type(strategy).__name__} runs {trainer.world_size} processes without a torch.distributed process "
            "group, and EvalCallback needs one to combine their results. Evaluate on one device."
        )
    group = None
    if is_a(strategy, "ModelParallelStrategy"):
        group = strategy.device_mesh["data_parallel"].get_group()  # type: ignore[attr-defined]
    return Ranks(group, strategy.root_device)


class _LoaderHook:
    """Replaces `strategy.process_dataloader`, the last call that gets a loader before Lightning iterates it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.process_dataloader: Callable[[Any], Any] = trainer.strategy.process_dataloader
        self.was_instance_attribute = "process_dataloader" in vars(trainer.strategy)
        self.records_training = False
        self.needs_indices = False
        self.sampler_lengths = LengthWatcher()

    def __call__(self, loader: Any) -> Any:
        loader = self.process_dataloader(loader)
        self.record(loader)
        return loader

    def record(self, loader: Any) -> None:
        if self.records_training or not self.trainer.training:
            self.sampler_lengths.watch(loader)
            start_recording(loader, self, needs_indices=self.needs_indices and not self.trainer.training)


def record_loaders(trainer: Trainer, training: bool, needs_indices: bool) -> None:
    """Record what the samplers of this run yield. Several callbacks share one hook."""
    hook: Any = trainer.strategy.process_dataloader
    if not isinstance(hook, _LoaderHook):
        hook = _LoaderHook(trainer)
        trainer.strategy.process_dataloader = hook  # type: ignore[method-assign]
    hook.records_training |= training
    hook.needs_indices |= needs_indices


def stop_recording_loaders(trainer: Trainer) -> None:
    """Leave the strategy and the loaders as they were."""
    hook = trainer.strategy.process_dataloader
    if not isinstance(hook, _LoaderHook):
        return
    stop_recording(hook)
    hook.sampler_lengths.close()
    del trainer.strategy.process_dataloader
    if hook.was_instance_attribute:
        trainer.strategy.process_dataloader = hook.process_dataloader  # type: ignore[method-assign, assignment]


def make_trackers(trainer: Trainer, ranks: Ranks) -> dict[str, AnyLoaderTracker]:
    """A tracker for each loader of the running loop, by name, in the order of `dataloader_idx`."""
    combined = trainer_internals.combined_loader(trainer)
    hook = trainer.strategy.process_dataloader
    if isinstance(hook, _LoaderHook):
        for loader in combined.flattened:
            hook.record(loader)  # Lightning's tuner sets up the validation loaders while the Trainer is training.
    trackers = [
        LoaderTracker(loader, ranks, training=trainer.training, may_draw_again=False) for loader in combined.flattened
    ]
    if len(trackers) == 1:
        return {UNNAMED_LOADER: trackers[0]}
    paths = list(_paths_to_loaders(combined.iterables, combined.flattened))
    mode = trainer_internals.combined_loader_mode(combined)
    if mode != "sequential":  # Each step gets a batch of every loader.
        return {UNNAMED_LOADER: CombinedLoaderTracker(trackers, paths, cycles=mode == "max_size_cycle")}
    names = ["_".join(map(str, path)) for path in paths]
    usable_names = set(names) - {UNNAMED_LOADER}
    if len(usable_names) != len(trackers):
        names = [str(index) for index in range(len(trackers))]
    return dict(zip(names, trackers, strict=True))


def name_of_only_loader(trainer: Trainer) -> str | None:
    """The key of the running loop's loader, if it was given as a dict with one item."""
    combined = trainer_internals.combined_loader(trainer)
    if isinstance(combined.iterables, Mapping) and len(combined.iterables) == len(combined.flattened) == 1:
        return str(next(iter(combined.iterables)))
    return None


def _paths_to_loaders(nested: Any, loaders: list[Any]) -> Iterator[tuple[Any, ...]]:
    """For each loader, the keys and indices that lead to it in the user's dicts and lists."""
    if any(nested is loader for loader in loaders):
        yield ()
    elif isinstance(nested, Mapping | list | tuple):
        items = nested.items() if isinstance(nested, Mapping) else enumerate(nested)
        for key, inner in items:
            for path in _paths_to_loaders(inner, loaders):
                yield (key, *path)


def has_batch_limit(trainer: Trainer, stage: str) -> bool:
    """Whether `limit_val_batches`, or its like for this stage, is a number of batches and not a fraction."""
    return type(getattr(trainer, f"limit_{stage}_batches")) is int


def count_validation_batches(trainer: Trainer) -> int | float | None:
    """This rank's number during a fit. None if Lightning itself refuses a rank without batches."""
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    option = "allow_zero_length_dataloader_with_multiple_devices"
    allows_empty = any(getattr(owner, option, False) for owner in owners)
    if not (allows_empty and trainer.enable_validation):
        return None
    if trainer.val_dataloaders is None:
        trainer_internals.load_validation_data(trainer)
    return sum(trainer.num_val_batches)
