"""Sends reports to the loggers and the files of a run."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from lightning_evalkit.dashboard.origin import Origin
from lightning_evalkit.internals.class_by_name import is_a
from lightning_evalkit.internals.event_file import open_event_file
from lightning_evalkit.internals.loggers import call_before_wandb_finish, key_prefix
from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.writers import background
from lightning_evalkit.writers.csv_tables import write_csv_tables
from lightning_evalkit.writers.epoch_reports import StageReports
from lightning_evalkit.writers.failures import Failures
from lightning_evalkit.writers.mlflow import MlflowWriter
from lightning_evalkit.writers.picture_schedule import BestModels, PictureSchedule
from lightning_evalkit.writers.report_files import ReportFileWriter
from lightning_evalkit.writers.tensorboard import write_events, write_pictures, write_record_and_tables
from lightning_evalkit.writers.wandb import write_wandb

_REPORT_FILE = "the report's JSON file"


class _Output(NamedTuple):
    """Something to write, and its name in the warning if that fails."""

    name: str
    write: Callable[[], None]


class _EventWriter(NamedTuple):
    """A `SummaryWriter`, the start of its tags, and its name in a warning."""

    writer: Any
    prefix: str
    name: str


class Publisher:
    """Writes everything except the scalars, in the background. Output that fails gives one warning."""

    def __init__(self) -> None:
        self._failures = Failures()
        self._report_files = ReportFileWriter()
        self._has_report_files = False
        self._mlflow_writers: dict[str, MlflowWriter] = {}
        # Both are by stage, for the pictures that are held back.
        self._schedules: dict[str, PictureSchedule] = {}
        self._event_writers: dict[str, list[_EventWriter]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new publisher. Unfinished work stays with the original."""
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
        best_models: BestModels = dict,
        origin: Origin | None = None,
    ) -> None:
        """Start to write the curves, figures, tables and report files of one evaluation.

        Args:
            loggers: Lightning's or Fabric's loggers, or `SummaryWriter`s. Those of other types get nothing.
            reports: The report, or one report for each loader.
            stage: The start of every key, such as `val`.
            step: The step at which the scalars were logged.
            epoch: The epoch, or None outside `fit`.
            folder: The folder for the JSON reports, or None to save none.
            best_models: Tells when a checkpoint has found a new best model, whose pictures are then kept.
            origin: What the Evaluation tab says about the weights.
        """
        if isinstance(reports, Conditions):
            # The user may change the dict while it is being written.
            reports = Conditions(reports)
        stage_reports = StageReports(reports, stage, step, epoch, origin)
        outputs: list[_Output] = []
        if folder is not None:
            self._has_report_files = True
            outputs.append(_Output(_REPORT_FILE, partial(self._report_files.write, stage_reports, folder)))

        event_writers = self._event_writers[stage] = []
        with_pictures = self._schedules.setdefault(stage, PictureSchedule()).add(stage_reports, best_models)

        def add_output(name: str, logger: object) -> None:
            event_writer = _event_writer(logger, name)
            if event_writer is not None:
                event_writers.append(event_writer)
                outputs.extend(_picture_outputs([event_writer], with_pictures[:-1]))
                write_part = write_events if with_pictures else write_record_and_tables
                outputs.append(
                    _Output(name, partial(write_part, event_writer.writer, stage_reports, event_writer.prefix))
                )
                return
            write = self._prepare(logger, stage_reports)
            if write is not None:
                outputs.append(_Output(name, write))

        try:
            for logger in loggers:
                name = f"the curves, figures or tables for {type(logger).__name__}"
                self._failures.attempt(name, partial(add_output, name, logger))
        finally:
            # Also after Ctrl-C, which can arrive while a logger waits for its server.
            if outputs:
                background.current_queue().submit(partial(self._write_all, outputs))

    def flush(self) -> None:
        """Wait until all that was published is written."""
        background.current_queue().wait()

    def write_held_pictures(self) -> None:
        """Write the pictures of the best and the last evaluation, if they were held back, and wait for them."""
        outputs = []
        for stage, schedule in self._schedules.items():
            outputs += _picture_outputs(self._event_writers[stage], schedule.finish())
        self._schedules = {}
        self._event_writers = {}
        if outputs:
            background.current_queue().submit(partial(self._write_all, outputs))
            self.flush()

    def close(self) -> None:
        """Write what is left of this run. The publisher can then serve another run.

        If Ctrl-C interrupts this, the files are still written before Python exits, and it can be called again.
        """
        if self._has_report_files:
            background.current_queue().submit(partial(self._failures.attempt, _REPORT_FILE, self._report_files.finish))
            self._has_report_files = False
        self.write_held_pictures()
        self.flush()
        for run_id, mlflow_writer in list(self._mlflow_writers.items()):
            self._failures.attempt("the tables for MLflow", mlflow_writer.finish)
            del self._mlflow_writers[run_id]

    def _write_all(self, outputs: list[_Output]) -> None:
        for output in outputs:
            self._failures.attempt(output.name, output.write)

    def _prepare(self, logger: Any, stage_reports: StageReports) -> Callable[[], None] | None:
        """Do what must happen on the training thread, and return the rest of a logger's work, if there is any.

        Loggers set themselves up when they are first used. That happens here, so never in two threads at once.
        """
        if is_a(logger, "CSVLogger"):
            return partial(write_csv_tables, stage_reports, f"{logger.experiment.log_dir}/tables")
        if is_a(logger, "WandbLogger"):
            # The user can finish the run at any time, and a finished run takes no more charts.
            if call_before_wandb_finish(logger.experiment, background.current_queue().wait):
                return partial(write_wandb, logger, stage_reports)
            write_wandb(logger, stage_reports)
            return None
        if is_a(logger, "MLFlowLogger"):
            if logger.run_id not in self._mlflow_writers:
                self._mlflow_writers[logger.run_id] = MlflowWriter(logger.experiment, logger.run_id)
            return self._mlflow_writers[logger.run_id].prepare(stage_reports)
        return None


def _event_writer(logger: Any, name: str) -> _EventWriter | None:
    """None unless the logger writes for TensorBoard. Its file is opened here, on the training thread."""
    if is_a(logger, "TensorBoardLogger"):
        event_writer = _EventWriter(logger.experiment, key_prefix(logger), name)
    elif is_a(logger, "SummaryWriter"):
        event_writer = _EventWriter(logger, "", name)
    else:
        return None
    open_event_file(event_writer.writer)
    return event_writer


def _picture_outputs(event_writers: list[_EventWriter], evaluations: list[StageReports]) -> list[_Output]:
    return [
        _Output(name, partial(write_pictures, writer, stage_reports, prefix))
        for writer, prefix, name in event_writers
        for stage_reports in evaluations
    ]
