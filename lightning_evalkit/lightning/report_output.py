"""Hands a stage's reports to the writers of curves, tables and files, and prints them."""

import sys

from lightning.pytorch import Trainer

from lightning_evalkit.internals.classes import is_a
from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.writers.publisher import Publisher


def publish_reports(
    trainer: Trainer, publisher: Publisher, reports: Report | Conditions, stage_name: str, step: int
) -> None:
    """Write to the Trainer's loggers, and to the run's folder."""
    if not trainer.loggers or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    epoch = trainer.current_epoch if trainer.state.fn == "fit" else None
    publisher.publish(trainer.loggers, reports, stage=stage_name, step=step, epoch=epoch, folder=_run_folder(trainer))


def _run_folder(trainer: Trainer) -> str | None:
    """`trainer.log_dir` will not do: it is a collective, and some loggers share it between runs."""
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
