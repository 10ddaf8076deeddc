"""Reports in TensorBoard's own tabs, and the record for ours."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.pr_curve import metadata as pr_metadata

from lightning_evalkit.dashboard.record import summaries
from lightning_evalkit.report import Conditions, Curve, Report
from lightning_evalkit.report.text import MOST_CLASSES, printable
from lightning_evalkit.writers.event_file import add_summary
from lightning_evalkit.writers.failures import Failures
from lightning_evalkit.writers.figures.canvas import HEIGHT, WIDTH
from lightning_evalkit.writers.figures.gallery import figures
from lightning_evalkit.writers.markdown import markdown
from lightning_evalkit.writers.names import segment
from lightning_evalkit.writers.publication import Publication
from lightning_evalkit.writers.scalars import scalars
from lightning_evalkit.writers.selection import ROC, curve_classes, most_curves


def write_tensorboard(report: Report | Conditions, writer: Any, step: int = 0, stage: str = "val") -> None:
    """Write a report's scalars, curves, figures and tables to a `SummaryWriter`, and flush it.

    Tags start with `stage`. With several processes, call it on one of them.
    """
    if not isinstance(report, Report | Conditions):
        raise ValueError(f"report is a {type(report).__name__}. Pass what Evaluator.compute() returns.")
    if not hasattr(writer, "_get_file_writer"):
        raise ValueError(
            f"writer is a {type(writer).__name__}. Pass a SummaryWriter, such as the `experiment` of a "
            "TensorBoardLogger."
        )
    publication = Publication(report, stage, int(step), None)
    for entry in publication.entries:
        for key, value in scalars(entry.report).items():
            writer.add_scalar(f"{entry.key}/{key}", value, publication.step)
    write = partial(write_events, writer, publication)
    Failures().attempt("TensorBoard's curves, figures or tables", write)


def write_events(writer: Any, publication: Publication, prefix: str = "") -> None:
    """All but the scalars. If a part fails, the others are written before its error is raised."""
    summary, errors = _encoded(publication, prefix)
    add_summary(writer, summary, publication.step)
    writer.flush()
    if errors:
        raise errors[0]


def _encoded(publication: Publication, prefix: str) -> tuple[Summary, list[Exception]]:
    summary, errors = Summary(), []
    for part in (_records, _pr_curves, _texts, _images):
        try:
            for value in part(publication):
                if part is not _records:
                    value.tag = prefix + value.tag
                summary.value.append(value)
        except Exception as error:
            errors.append(error)
    return summary, errors


def _records(publication: Publication) -> Iterator[Summary.Value]:
    for position, entry in enumerate(publication.entries):
        yield from summaries(
            entry.report, stage=publication.stage, loader=entry.loader, epoch=publication.epoch, position=position
        ).value


def _images(publication: Publication) -> Iterator[Summary.Value]:
    for entry in publication.entries:
        # Precision and recall have a tab of their own.
        for name, png in figures(entry.report, [ROC]):
            image = Summary.Image(height=HEIGHT, width=WIDTH, colorspace=3, encoded_image_string=png)
            yield Summary.Value(tag=f"{entry.key}/{name}", image=image)


def _texts(publication: Publication) -> Iterator[Summary.Value]:
    for key, table in publication.tables(MOST_CLASSES):
        value = Summary.Value(tag=f"{key}/{table.name}")
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(markdown(table).encode())
        yield value


def _pr_curves(publication: Publication) -> Iterator[Summary.Value]:
    for entry in publication.entries:
        for index in curve_classes(entry.report, most_curves(entry.report)):
            name = entry.report.class_names[index]
            rows = _pr_rows(entry.report.curves[name])
            title = f"{entry.key}/pr_curve/{printable(name)}"
            value = Summary.Value(
                tag=f"{entry.key}/pr_curve/{segment(name)}",
                metadata=pr_metadata.create_summary_metadata(title, "", rows.shape[1]),
            )
            value.tensor.dtype = types_pb2.DT_FLOAT
            for size in rows.shape:
                value.tensor.tensor_shape.dim.add(size=size)
            value.tensor.tensor_content = rows.astype("<f4").tobytes()
            yield value


def _pr_rows(curve: Curve) -> np.ndarray:
    """The PR tab's layout, at ascending and evenly spaced thresholds."""
    tp, fp = curve.on_grid()
    precision = tp / np.where(tp + fp > 0, tp + fp, 1)
    rows = np.array([tp, fp, curve.negatives - fp, curve.positives - tp, precision, tp / curve.positives])
    # The tab truncates counts and drops the points where they reach 0: small weights would erase the curve.
    rows[:4] = np.ceil(rows[:4].round(9))
    return rows
