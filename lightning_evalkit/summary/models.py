"""Reads the `models` argument of `summarize`."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from lightning_evalkit.kfold.result import CrossValidation
from lightning_evalkit.messages import counted, listed
from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.report.file_io import locate

ReportOrPath = Report | str | PathLike[str]
Entry = ReportOrPath | Iterable[ReportOrPath] | CrossValidation


@dataclass(frozen=True)
class ModelRuns:
    """One row of a summary."""

    name: str
    # One for each seed or fold.
    reports: list[Report]
    # Only a k-fold result has it.
    pooled: Report | None = None

    @property
    def on_all_samples(self) -> list[Report]:
        """The reports that are compared with those of other models. A fold has only a part of the samples."""
        return self.reports if self.pooled is None else [self.pooled]

    @property
    def size(self) -> str:
        """As in `5 seeds`."""
        count = len(self.reports)
        return "1" if count == 1 else counted(count, "seed" if self.pooled is None else "fold")

    def title_of(self, index: int) -> str:
        """What a message calls one of `on_all_samples`."""
        return repr(self.name) if len(self.on_all_samples) == 1 else f"report {index + 1} of {self.name!r}"


def read_models(models: Mapping[Any, Entry]) -> list[ModelRuns]:
    if not isinstance(models, Mapping) or isinstance(models, Report):
        raise ValueError(
            f"summarize takes a dict from each model's name to its reports, and got a {type(models).__name__}. "
            "Pass {'ours': reports}."
        )
    if not models:
        raise ValueError("summarize got no models. Pass {'baseline': reports, 'ours': reports}.")
    names = [str(name) for name in models]
    if len(set(names)) < len(names):
        raise ValueError(f"Two of the models' names read the same: {listed(models, 20)}. Rename one.")
    return [_read_entry(name, entry) for name, entry in zip(names, models.values(), strict=True)]


def _read_entry(name: str, entry: Any) -> ModelRuns:
    if isinstance(entry, CrossValidation):
        return ModelRuns(name, list(entry.folds), entry.pooled)
    is_one_item = isinstance(entry, Mapping | str | bytes | PathLike) or not isinstance(entry, Iterable)
    items = [entry] if is_one_item else list(entry)
    if isinstance(entry, Set):
        items.sort(key=str)
    if not items:
        raise ValueError(f"{name!r} has no reports. If they come from a file pattern, check that it matches.")
    identities = [locate(item)[1] if isinstance(item, str | PathLike) else id(item) for item in items]
    reports = [_read_report(name, item) for item in items]
    if len(set(identities)) < len(items):
        raise ValueError(
            f"{name!r} has the same report twice, which would pass for two seeds that agree. List each seed once."
        )
    return ModelRuns(name, reports)


def _read_report(name: str, item: Any) -> Report:
    if isinstance(item, Report):
        return item
    if isinstance(item, str | PathLike):
        filesystem, path = locate(item)
        if filesystem.isdir(path):
            raise ValueError(f"{name!r} has the folder {fspath(item)}. Give the path of each report in it.")
        return Report.load(item)
    if isinstance(item, CrossValidation):
        raise ValueError(
            f"{name!r} has a list of k-fold results. Pass one, or treat the repeats as seeds: "
            "[result.pooled for result in results]."
        )
    if isinstance(item, Conditions):
        raise ValueError(
            f"{name!r} has the reports of several loaders: {listed(item)}. Pick one by its name, and make a summary "
            "for each loader."
        )
    raise ValueError(
        f"{name!r} has {item!r:.60}, which is not a report. Give a Report, the path of a saved one, a list of these "
        "for seeds, or the result of cross_validate."
    )
