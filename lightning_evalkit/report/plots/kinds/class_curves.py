"""Finds the curve of each class: among a report's stored curves, or from its saved predictions."""

from collections.abc import Callable

import numpy as np

from lightning_evalkit.report import codes
from lightning_evalkit.report.curves import Curve
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.plots.kinds.saved_predictions import SavedScores, has_saved_scores
from lightning_evalkit.report.plots.kinds.selection import CannotPlotError, PlotSelection

# Sorting more saved scores than this takes many seconds, so stored curves serve instead, if they can.
_MAX_SORTED_SCORES = 20_000_000


def class_curves(selection: PlotSelection, report: ReportData, suffices: Callable[[Curve], bool]) -> dict[str, Curve]:
    """The curve of the selected class, or those of all classes that have rows.

    Stored curves are thinned. Unless all are what `suffices`, the saved predictions give whole ones.
    """
    _check_has_scores(report, selection.describe(report))
    wanted = [selection.class_in(report)] if selection.one_class else report.class_names
    curves = {name: report.curves[name] for name in wanted if name in report.curves}
    are_exact = codes.HISTOGRAMS not in report.notes and all(map(suffices, curves.values()))
    if has_saved_scores(report) and not (curves and are_exact):
        is_quick = report.num_rows * len(wanted) <= _MAX_SORTED_SCORES
        if is_quick or not curves:
            scores = SavedScores(report)
            curves = {name: scores.curve(name) for name in wanted}
    return {name: curve for name, curve in curves.items() if curve.positives + curve.negatives > 0}


def _check_has_scores(report: ReportData, subject: str) -> None:
    if report.scores == "labels":
        raise CannotPlotError(
            f"it needs scores, and {subject} has only predicted labels. Evaluate the model's logits or probabilities"
        )
    if report.curves or has_saved_scores(report):
        return
    if codes.ABRIDGED in report.notes:
        raise CannotPlotError(
            f"{subject} was saved without its curves, to save disk space. Use the last file of its stage, or keep "
            "a whole report with report.save(path)"
        )
    raise CannotPlotError(
        f"{subject} has neither curves nor saved predictions. Add 'auroc' to the metrics, or pass save_predictions=True"
    )


def is_whole(curve: Curve) -> bool:
    """Whether the curve has a point at the score of every positive."""
    return bool(np.isclose((curve.tp - curve.tp_above).sum(), curve.positives, rtol=1e-9, atol=0))


def has_grid(curve: Curve) -> bool:
    return curve.grid is not None


def no_grid_error() -> CannotPlotError:
    return CannotPlotError(
        "it needs the counts at the thresholds 0, 0.01, ..., 1. A report lacks them with more than 100 classes, or if "
        "its scores passed max_score_bytes. Pass save_predictions=True and choose a class with class_name=, or raise "
        "max_score_bytes"
    )


def with_positives(selection: PlotSelection, curves: dict[str, Curve], and_negatives: bool = False) -> dict[str, Curve]:
    """The curves that are defined. There is at least one."""
    defined = {
        name: curve for name, curve in curves.items() if curve.positives and (curve.negatives or not and_negatives)
    }
    if defined:
        return defined
    needed = "both positive and negative samples" if and_negatives else "positive samples"
    subject = "the class does not have" if selection.one_class else f"no {selection.display.class_word} has"
    raise CannotPlotError(f"{subject} {needed} in the report. Evaluate data that has them")
