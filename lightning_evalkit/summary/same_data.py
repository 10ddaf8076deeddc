"""Whether the models of a summary were evaluated on the same samples."""

from typing import NamedTuple

from lightning_evalkit.analysis.pairing import check_same_data
from lightning_evalkit.report import Report
from lightning_evalkit.summary.models import ModelRuns


class DataCheck(NamedTuple):
    # What differs between two of the reports. None if all are of the same samples.
    mismatch: str | None
    # True also if each seed has its own samples, and these are the same for all models.
    can_rank: bool


def check_data(models: list[ModelRuns]) -> DataCheck:
    titled = [[(model.title_of(i), report) for i, report in enumerate(model.on_all_samples)] for model in models]
    mismatch = _first_mismatch([run for runs in titled for run in runs])
    if mismatch is None:
        return DataCheck(None, can_rank=True)
    if len({len(runs) for runs in titled}) > 1:
        return DataCheck(mismatch, can_rank=False)
    for same_seed in zip(*titled, strict=True):
        between_models = _first_mismatch(list(same_seed))
        if between_models is not None:
            return DataCheck(between_models, can_rank=False)
    return DataCheck(mismatch, can_rank=True)


def reference_report(reports: list[Report]) -> Report:
    """The one that knows most about the samples. The others are paired with it, and get its units."""

    def knowledge(report: Report) -> tuple[bool, ...]:
        saved = report.predictions
        return () if saved is None else (saved.units is not None, not report.flattened, saved.ids is not None)

    return max(reports, key=knowledge)


def _first_mismatch(titled: list[tuple[str, Report]]) -> str | None:
    reference = reference_report([report for _, report in titled])
    reference_title = next(title for title, report in titled if report is reference)
    for title, report in titled:
        if report is reference:
            continue
        try:
            check_same_data(reference, report)
        except ValueError as error:
            return f"{reference_title} and {title} do not match. {error}"
    return None
