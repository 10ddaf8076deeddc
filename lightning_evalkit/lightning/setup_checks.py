"""Finds, before the first training step, a set-up in which validation would log nothing, fail or hang."""

from collections.abc import Sequence

from lightning.pytorch import LightningModule, Trainer

from lightning_evalkit.distributed.summary import check_formats_agree
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.lightning import loaders
from lightning_evalkit.messages import listed, warn


def overrides(module: LightningModule, method_name: str) -> bool:
    """Whether the user's module defines this method. It may derive from either Lightning package."""
    method = getattr(module, method_name)
    return getattr(method, "__qualname__", "") != f"LightningModule.{method_name}"


def warn_without_validation_step(module: LightningModule) -> None:
    if not overrides(module, "validation_step"):
        warn(
            f"{type(module).__name__} has no validation_step, so EvalCallback logs nothing during fit(). "
            "Add one, or pass EvalCallback(train=True) to get the metrics of each training epoch."
        )


def check_same_loaders(stage: str, names_by_rank: Sequence[list[str]]) -> None:
    if any(names != names_by_rank[0] for names in names_by_rank):
        shown = [names if len(names) > 1 else "one loader" for names in names_by_rank]
        raise ValueError(
            f"The ranks have different {stage} loaders, so their results cannot be combined: "
            f"{listed(shown)}. Give every rank the same loaders, in the same order."
        )


def check_all_ranks_can_validate(
    trainer: Trainer, sanity_error: str | None, sanity_formats: dict[str, InputFormat | None]
) -> None:
    """Every rank must call this, and all raise the same error.

    It raises if only some ranks have validation batches, if a rank failed its sanity check, or if the ranks'
    loaders differ, or their predictions' form, such as in the number of classes.
    """
    ranks = loaders.data_parallel_ranks(trainer)
    num_batches = loaders.count_validation_batches(trainer)
    gathered = ranks.gather((num_batches, sanity_error, sanity_formats))
    batch_counts, errors, formats_by_rank = zip(*gathered, strict=True)
    empty_ranks = [rank for rank, count in enumerate(batch_counts) if count == 0]
    if 0 < len(empty_ranks) < len(batch_counts):
        raise ValueError(
            f"Ranks {empty_ranks} have no validation batch. Lightning would skip validation on them during fit(), "
            "and the other ranks would wait forever. Give every rank at least one batch. A DistributedSampler does "
            "that, and EvalCallback does not count the samples that it repeats."
        )
    for rank, error in enumerate(errors):
        if error is not None:
            raise ValueError(f"EvalCallback, sanity check on rank {rank}: {error}")
    check_same_loaders("val", [list(formats) for formats in formats_by_rank if formats])
    for name in sorted(set().union(*formats_by_rank)):
        loader_formats = {rank: formats[name] for rank, formats in enumerate(formats_by_rank) if formats.get(name)}
        check_formats_agree(loader_formats)
