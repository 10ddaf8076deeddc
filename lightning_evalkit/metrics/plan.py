"""Which states a set of metrics needs for the data that arrives."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.merging import Merged
from lightning_evalkit.options import RUN_OPTIONS, Options
from lightning_evalkit.states.bank import Spec
from lightning_evalkit.states.scores import Ranking
from lightning_evalkit.states.tallies import ClassCounts, ConfusionCounts, Sizes

if TYPE_CHECKING:
    from lightning_evalkit.metrics.base import Metric

NO_SAMPLES = "There is nothing to compute: no sample has arrived since the last reset. Call update() first."
# Up to these class counts a report, or a slice of one, has a confusion matrix unasked.
_CONFUSION_CLASSES = {False: 1024, True: 128}
_SCORING_OPTIONS = ("threshold", "average", "zero_division")


def check_something_counts(whole: Merged) -> None:
    if not whole.num_rows:
        raise ValueError(
            f"There is nothing to compute: every target of the {whole.num_samples:,} samples is "
            f"ignore_index={whole.layout.ignore_index}. Check the targets, or change ignore_index."
        )
    if not whole.counts_anything:
        raise ValueError("There is nothing to compute: every weight is 0. Check the weights.")


@dataclass(eq=False)
class Plan:
    metrics: dict[str, Metric]
    options: Options
    analyses: Options
    for_report: bool
    # The thresholds of the report's confusion matrix.
    cuts: Thresholds | None = None
    _rows_needed: dict[tuple[Layout, bool], bool] = field(default_factory=dict)

    def possible(self, layout: Layout) -> tuple[dict[str, Metric], dict[str, str]]:
        """The metrics that this data can give, and for each obstacle a warning about those that it cannot."""
        possible, blocked = {}, dict[str, list[str]]()
        for name, metric in self.metrics.items():
            if obstacle := metric._obstacle(layout):
                blocked.setdefault(obstacle, []).append(name)
            else:
                possible[name] = metric
        notes = {f"no {names[0]}": f"There is no {' or '.join(names)}: {why}." for why, names in blocked.items()}
        if not possible:
            raise ValueError(" ".join(notes.values()))
        return possible, notes

    def counts(self, layout: Layout) -> ClassCounts:
        return ClassCounts(None if layout.task == "multiclass" or not layout.columns else self.cuts)

    def specs(self, layout: Layout, sliced: bool = False) -> list[Spec]:
        specs: list[Spec] = [Sizes()]
        for metric in self.possible(layout)[0].values():
            metric.options.check_against(layout.task, layout.num_classes)
            specs += metric._needs(layout)
        if self.for_report:
            specs.append(self.counts(layout))
            if layout.task == "multiclass" and layout.num_classes <= _CONFUSION_CLASSES[sliced]:
                specs.append(ConfusionCounts())
        if self.analyses.tune_threshold and not sliced:
            _check_tunable(layout)
            specs.append(Ranking())
        if self.cuts is not None and layout.task != "multiclass" and len(self.cuts.logits) not in (1, layout.width):
            raise ValueError(f"There are {len(self.cuts.logits)} tuned thresholds, but the predictions are {layout}.")
        return list(dict.fromkeys(specs))

    def interval_route(self, metric: Metric, layout: Layout, nested: bool, sliced: bool) -> str:
        """ "wilson", "delong", or a bootstrap of the "counts" or of the "samples"."""
        if layout.weighted:
            return "samples"
        if closed_form := metric._closed_form(layout, nested):
            return closed_form
        counts_only = all(type(spec) in (ClassCounts, ConfusionCounts) for spec in metric._needs(layout))
        has_cells = layout.task == "binary" or ConfusionCounts() in self.specs(layout, sliced)
        return "counts" if counts_only and has_cells and not nested else "samples"

    def needs_rows(self, layout: Layout, nested: bool) -> bool:
        analyses = self.analyses
        if not self.for_report:
            return False
        if analyses.save_predictions or not analyses.intervals:
            return analyses.save_predictions
        if (layout, nested) not in self._rows_needed:
            metrics = self.possible(layout)[0].values()
            routes = [self.interval_route(metric, layout, nested, bool(layout.groups)) for metric in metrics]
            self._rows_needed[layout, nested] = "samples" in routes
        return self._rows_needed[layout, nested]

    def ranks_only(self) -> bool:
        return all(metric._ranks for metric in self.metrics.values())

    def signature(self) -> dict[str, str]:
        """What must be equal on all ranks, also on one without data. The layout holds the other options."""
        signature = {"the metrics": repr(list(self.metrics)), "the threshold": repr(self.cuts)}
        for name, metric in self.metrics.items():
            given = {
                key: v
                for key, v in metric.constructor_arguments().items()
                if key in (*_SCORING_OPTIONS, *metric._arguments)
            }
            signature[f"the options of {name}"] = f"{type(metric).__name__}({given})"
        return signature | {name: repr(value) for name, value in vars(self.analyses).items() if name in RUN_OPTIONS}


def _check_tunable(layout: Layout) -> None:
    if layout.task == "multiclass" or not layout.columns:
        raise ValueError(
            f"tune_threshold needs the scores of a binary or multilabel task, but the predictions are {layout}. "
            "Leave it out, or pass logits or probabilities."
        )
