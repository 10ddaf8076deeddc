"""Reports in TensorBoard: curves, figures and tables for its own tabs, and the record for the Evaluation tab."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.pr_curve import metadata as pr_metadata

from lightning_evalkit.dashboard.record import record_summary
from lightning_evalkit.internals.event_file import is_summary_writer
from lightning_evalkit.report import Conditions, Curve, Report
from lightning_evalkit.report.shown_classes import MAX_LISTED_CLASSES, classes_with_curves, logged_curve_limit
from lightning_evalkit.report.text import printable
from lightning_evalkit.writers.curve_types import ROC
from lightning_evalkit.writers.epoch_reports import StageReports
from lightning_evalkit.writers.event_files import write_summary
from lightning_evalkit.writers.failures import Failures
from lightning_evalkit.writers.figures.canvas import HEIGHT, WIDTH
from lightning_evalkit.writers.figures.report_figures import draw_figures
from lightning_evalkit.writers.markdown import table_markdown
from lightning_evalkit.writers.names import key_part
from lightning_evalkit.writers.scalars import scalars

_RGB = 3


def write_tensorboard(report: Report | Conditions, writer: Any, step: int = 0, stage: str = "val") -> None:
    """Write a report to TensorBoard without a Trainer, and flush the writer.

    This writes what `EvalCallback` writes: the scalars, the curves, the figures, the tables and the data of the
    Evaluation tab. With several processes, call it on one of them. If a curve, figure or table cannot be written,
    you get an `EvalWarning` and no error.

    Args:
        report: What `Evaluator.compute()` returns, or the callback's reports of several loaders.
        writer: A `SummaryWriter` of torch or of tensorboardX. With Fabric, pass `fabric.logger.experiment`.
        step: The position on TensorBoard's horizontal axis.
        stage: The start of every tag, as in `val/f1`.

    Example:
        >>> from torch.utils.tensorboard import SummaryWriter
        >>> from lightning_evalkit import Evaluator, write_tensorboard
        >>> evaluator = Evaluator()
        >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        >>> with SummaryWriter("runs/first") as writer:
        ...     write_tensorboard(evaluator.compute(), writer, step=100)
    """
    if not isinstance(report, Report | Conditions):
        raise ValueError(f"report is a {type(report).__name__}, not a Report. Pass what Evaluator.compute() returns.")
    if not is_summary_writer(writer):
        raise ValueError(
            f"writer is a {type(writer).__name__}, not a SummaryWriter. Pass a torch.utils.tensorboard.SummaryWriter, "
            "or the `experiment` of a TensorBoardLogger."
        )
    stage_reports = StageReports(report, stage, int(step), epoch=None)
    for loader_report in stage_reports.by_loader:
        for key, value in scalars(loader_report.report).items():
            writer.add_scalar(f"{loader_report.key}/{key}", value, stage_reports.step)
    Failures().attempt("TensorBoard's curves, figures or tables", partial(write_events, writer, stage_reports))


def write_events(writer: Any, stage_reports: StageReports, prefix: str = "") -> None:
    """Write everything except the scalars."""
    parts = [_records(stage_reports), _tables(stage_reports, prefix)]
    _write(writer, [*parts, _pr_curves(stage_reports, prefix), _images(stage_reports, prefix)], stage_reports.step)


def write_record_and_tables(writer: Any, stage_reports: StageReports, prefix: str = "") -> None:
    """The part of `write_events` that every evaluation gets."""
    _write(writer, [_records(stage_reports), _tables(stage_reports, prefix)], stage_reports.step)


def write_pictures(writer: Any, stage_reports: StageReports, prefix: str = "") -> None:
    """The rest of `write_events`."""
    _write(writer, [_pr_curves(stage_reports, prefix), _images(stage_reports, prefix)], stage_reports.step)


def _write(writer: Any, parts: list[Iterator[Summary.Value]], step: int) -> None:
    """If one part fails, the others are written before its error is raised."""
    summary = Summary()
    errors = []
    for values in parts:
        try:
            for value in values:
                summary.value.append(value)
        except Exception as error:
            errors.append(error)
    write_summary(writer, summary, step)
    if errors:
        raise errors[0]


def _records(stage_reports: StageReports) -> Iterator[Summary.Value]:
    for position, loader_report in enumerate(stage_reports.by_loader):
        summary = record_summary(
            loader_report.report,
            stage=stage_reports.stage,
            loader=loader_report.loader,
            epoch=stage_reports.epoch,
            position=position,
            origin=stage_reports.origin,
        )
        yield from summary.value


def _images(stage_reports: StageReports, prefix: str) -> Iterator[Summary.Value]:
    for loader_report in stage_reports.by_loader:
        # Precision-recall curves need no figure, because they have their own tab.
        for name, png in draw_figures(loader_report.report, [ROC]):
            image = Summary.Image(height=HEIGHT, width=WIDTH, colorspace=_RGB, encoded_image_string=png)
            yield Summary.Value(tag=f"{prefix}{loader_report.key}/{name}", image=image)


def _tables(stage_reports: StageReports, prefix: str) -> Iterator[Summary.Value]:
    for logged in stage_reports.tables(MAX_LISTED_CLASSES):
        value = Summary.Value(tag=f"{prefix}{logged.key}")
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(table_markdown(logged.table).encode())
        yield value


def _pr_curves(stage_reports: StageReports, prefix: str) -> Iterator[Summary.Value]:
    for loader_report in stage_reports.by_loader:
        report = loader_report.report
        for index in classes_with_curves(report, logged_curve_limit(report)):
            class_name = report.class_names[index]
            rows = _pr_curve_rows(report.curves[class_name])
            title = f"{loader_report.key}/pr_curve/{printable(class_name)}"
            value = Summary.Value(
                tag=f"{prefix}{loader_report.key}/pr_curve/{key_part(class_name)}",
                metadata=pr_metadata.create_summary_metadata(title, "", rows.shape[1]),
            )
            value.tensor.dtype = types_pb2.DT_FLOAT
            for size in rows.shape:
                value.tensor.tensor_shape.dim.add(size=size)
            value.tensor.tensor_content = rows.astype("<f4").tobytes()
            yield value


def _pr_curve_rows(curve: Curve) -> np.ndarray:
    """The six rows that the PR Curves tab reads, at evenly spaced thresholds from 0 to 1."""
    tp, fp = curve.on_grid()
    tn = curve.negatives - fp
    fn = curve.positives - tp
    precision = tp / np.where(tp + fp > 0, tp + fp, 1)
    recall = tp / curve.positives
    # The tab rounds counts down and drops the points where they are 0, so small weights would erase the curve.
    counts = np.ceil(np.array([tp, fp, tn, fn]).round(9))
    return np.vstack([counts, precision, recall])
