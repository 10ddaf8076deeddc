"""Chooses the folder in which a run's JSON reports are saved."""

from collections.abc import Sequence
from typing import Any

from lightning_evalkit.internals.class_by_name import is_a
from lightning_evalkit.writers.names import key_part


def choose_log_folder(loggers: Sequence[Any], default_root_dir: str) -> str | None:
    """A folder that belongs to this run alone, or None if there is no logger.

    This is not `trainer.log_dir`, which all ranks must read together and which some loggers share among runs.
    """
    if not loggers:
        return None
    for logger in loggers:
        if logger.log_dir:
            return str(logger.log_dir)
    mlflow_loggers = [logger for logger in loggers if is_a(logger, "MLFlowLogger")]
    for logger in loggers:
        # MLflow's `save_dir` is its own store, which must hold no other files.
        if logger.save_dir and logger not in mlflow_loggers:
            return f"{logger.save_dir}/{logger.name}/{logger.version}"
    # No logger has a folder. That is usual for those that send everything to a server, such as Comet's.
    logger = mlflow_loggers[0] if mlflow_loggers else loggers[0]
    run_name = type(logger).__name__ if logger.version in (None, "") else str(logger.version)
    return f"{default_root_dir}/lightning_logs/{key_part(run_name)}"
