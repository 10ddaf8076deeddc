"""Hands a stage's reports to the writers of curves, tables and files, and prints them."""

import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_evalkit.dashboard.origin import Hyperparameters, Origin, plain_hyperparameters
from lightning_evalkit.internals import trainer as trainer_internals
from lightning_evalkit.internals.class_by_name import is_a
from lightning_evalkit.lightning import loaders
from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.writers.log_folder import choose_log_folder
from lightning_evalkit.writers.publisher import Publisher


def publish_reports(
    trainer: Trainer, publisher: Publisher, reports: Report | Conditions, stage_name: str, step: int, origin: Origin
) -> None:
    """Write to the Trainer's loggers, and to the run's folder."""
    if not trainer.loggers or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    epoch = trainer.current_epoch if trainer.state.fn == "fit" else None
    folder = choose_log_folder(trainer.loggers, trainer.default_root_dir)
    best_models = partial(_best_models, trainer.checkpoint_callbacks)
    publisher.publish(
        trainer.loggers,
        reports,
        stage=stage_name,
        step=step,
        epoch=epoch,
        folder=folder,
        best_models=best_models,
        origin=origin,
    )


def describe_origin(trainer: Trainer, checkpoint_step: int | None, with_hyperparameters: bool) -> Origin:
    """Where the pass that has just ended stands in the run. `checkpoint_step` is that of the last loaded one."""
    batch, batches = trainer_internals.epoch_progress(trainer) if trainer.state.fn == "fit" else (None, None)
    has_checkpoint = trainer.ckpt_path is not None
    return Origin(
        global_step=trainer.global_step,
        batch=batch,
        batches=batches,
        checkpoint=str(trainer.ckpt_path) if has_checkpoint else None,
        checkpoint_step=checkpoint_step if has_checkpoint and isinstance(checkpoint_step, int) else None,
        only_loader=loaders.name_of_only_loader(trainer),
        hyperparameters=_hyperparameters(trainer) if with_hyperparameters else None,
    )


def _hyperparameters(trainer: Trainer) -> Hyperparameters | None:
    """The logger has them also with `default_hp_metric=False`, when it writes none to the event file."""
    for logger in trainer.loggers:
        if is_a(logger, "TensorBoardLogger"):
            # Any object can be a hyperparameter, and none may end a run.
            with suppress(Exception):
                return plain_hyperparameters(logger.hparams)  # type: ignore[attr-defined]
    return None


def _best_models(checkpoints: list[Any]) -> dict[Hashable, object]:
    """The file and the score of the best model of each checkpoint that monitors a value and has saved one."""
    return {
        position: (checkpoint.best_model_path, repr(float(checkpoint.best_model_score)))
        for position, checkpoint in enumerate(checkpoints)
        if is_a(checkpoint, "ModelCheckpoint") and checkpoint.best_model_score is not None
    }


def print_reports(reports: Report | Conditions | None, stage_name: str) -> None:
    """Print each loader's report and, for several loaders, the table that compares them."""
    if reports is None:
        return
    if isinstance(reports, Conditions):
        sections = [f"{stage_name} loader {name!r}: {report!r}" for name, report in reports.items()]
        sections.append(repr(reports))
    else:
        sections = [f"{stage_name}: {reports!r}"]
    text = "\n\n".join(sections)
    # The terminal's encoding may lack a character of a class name.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
