"""Hands reports to the loggers and files of a run."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lightning_evalkit.internals.classes import is_a
from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.writers import background
from lightning_evalkit.writers.archive import Archive
from lightning_evalkit.writers.failures import Failures
from lightning_evalkit.writers.files import write_csv
from lightning_evalkit.writers.mlflow import MlflowRun
from lightning_evalkit.writers.publication import Publication
from lightning_evalkit.writers.tensorboard import write_events
from lightning_evalkit.writers.wandb import write_wandb

Job = Callable[[], None]

_REPORT_FILE = "the report's JSON file"


class Publisher:
    """Writes everything but the scalars, in the background. What cannot be written costs one warning."""

    def __init__(self) -> None:
        self._failures = Failures()
        self._archive = Archive()
        self._mlflow_runs: dict[str, MlflowRun] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh: unfinished work stays with the original."""
        return type(self), ()

    def publish(
        self,
        loggers: Iterable[object],
        reports: Report | Conditions,
        *,
        stage: str,
        step: int,
        epoch: int | None,
        folder: str | None,
    ) -> None:
        """For an `MLFlowLogger`, the caller passes the scalars' keys through `names.ascii_key`."""
        publication = Publication(
            Conditions(reports) if isinstance(reports, Conditions) else reports, stage, step, epoch
        )
        jobs: list[tuple[str, Job]] = []

        def plan(what: str, logger: object) -> None:
            jobs.extend((what, job) for job in self._jobs(logger, publication))

        for logger in loggers:
            what = f"the curves, figures or tables for {type(logger).__name__}"
            self._failures.attempt(what, partial(plan, what, logger))
        if folder is not None:
            jobs.append((_REPORT_FILE, partial(self._archive.add, publication, folder)))
        if jobs:
            background.submit(partial(self._attempt_all, jobs))

    def flush(self) -> None:
        """Wait until all that was published is written."""
        background.wait()

    def close(self) -> None:
        """End a run. The publisher can serve another."""
        self.flush()
        runs, self._mlflow_runs = self._mlflow_runs, {}
        self._attempt_all([(_REPORT_FILE, self._archive.finish)])
        self._attempt_all([("the tables for MLflow", run.finish) for run in runs.values()])

    def _attempt_all(self, jobs: list[tuple[str, Job]]) -> None:
        for what, job in jobs:
            self._failures.attempt(what, job)

    def _jobs(self, logger: Any, publication: Publication) -> list[Job]:
        """Loggers set themselves up on first use. That happens here, never in two threads at once."""
        if is_a(logger, "TensorBoardLogger"):
            prefix = logger._prefix + logger.LOGGER_JOIN_CHAR if logger._prefix else ""
            logger.experiment._get_file_writer()
            return [partial(write_events, logger.experiment, publication, prefix)]
        if is_a(logger, "SummaryWriter"):
            logger._get_file_writer()
            return [partial(write_events, logger, publication)]
        if is_a(logger, "CSVLogger"):
            return [partial(write_csv, publication, f"{logger.experiment.log_dir}/tables")]
        if is_a(logger, "WandbLogger"):
            _ = logger.experiment
            return [partial(write_wandb, logger, publication)]
        if is_a(logger, "MLFlowLogger"):
            run = self._mlflow_runs.setdefault(logger.run_id, MlflowRun(logger.experiment, logger.run_id))
            return run.prepare(publication)
        return []
