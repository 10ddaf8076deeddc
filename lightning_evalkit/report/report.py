"""The `Report` that users get."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from lightning_evalkit.report.data import ReportData, attach_predictions
from lightning_evalkit.report.dataframe import to_dataframe
from lightning_evalkit.report.file_io import write_atomically
from lightning_evalkit.report.json_file import load_report, save_report
from lightning_evalkit.report.migrations import code_of_version_1_finding
from lightning_evalkit.report.notebook import report_html
from lightning_evalkit.report.text import report_text
from lightning_evalkit.report.view.page import html_page

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(eq=False, repr=False)
class Report(ReportData):
    """The result of an evaluation. Print it to read it.

    A report works like a dict from metric name to value: `report["f1"]` is a float, or an array with one value for
    each class if the metric has `average=None`. `dict(report)` gives all values.

    Attributes:
        task: `"binary"`, `"multiclass"` or `"multilabel"`.
        scores: How the predictions were read: as `"logits"`, `"probabilities"` or `"labels"`. Once a
            temperature is applied they are logits, and `calibration.scores` says what the model gave.
        num_samples: The number of samples, also of those that are wholly masked or ignored.
        num_rows: The number of predictions that were counted. Each token or pixel is one. Those that are masked,
            or whose target is `ignore_index`, are left out.
        num_units: The number of units, if `unit` was given and the samples fit in `max_score_bytes`.
        aggregate: `"mean"` or `"max"` if each unit's probabilities were pooled. The samples, rows, mistakes and
            predictions of this report are then the units.
        class_names: The names of the classes or labels. A binary task has two: the negative class, then the
            positive class.
        support: How often each class is the true class, or the sum of those samples' weights.
        results: A `Result` for each metric name, with the per-class values, the interval and more.
        curves: A `Curve` for each class name, if a metric such as AUROC needs the scores. A binary task has the
            curve of its positive class only.
        confusion: For a binary or multiclass task, the cells of `confusion_matrix` that are not zero.
        label_confusion: For a multilabel task, `[[tn, fp], [fn, tp]]` for each label.
        reliability: The bins of the metric `calibration_error`, if that is one of the metrics.
        ignore_index: The target value that was not counted, if there is one: a whole number or NaN.
        flattened: True if the model's output was already flattened into tokens or pixels. They are not independent
            samples, so intervals and `compare` cannot use them.
        threshold: The probability from which a prediction counts as positive, or a list with one for each label.
            It is None for a multiclass task, and if the model gave labels.
        tuned_threshold: The best threshold on these samples, with the option `tune_threshold`. It is a list for a
            multilabel task. If the report has a `temperature`, it is a threshold for the calibrated probabilities.
        tuned_confusion: `[[tn, fp], [fn, tp]]` at the tuned threshold, for each label. A binary task has one.
        temperature: What the logits are to be divided by, with the option `calibrate`. Or what they were divided by.
        calibration: With a `temperature`, the log loss, calibration error and reliability curve before and after it.
        decision_curves: A `DecisionCurve` for the positive class or for each label, if `net_benefit` is one of the
            metrics and the model gave scores.
        confidence: The level of the intervals, such as 0.95. It is None if none were asked for.
        slices: `slices[group][value]` is the report of one slice. The values are text. See `slice`.
        findings: Sentences about problems of the model, such as a class that is never predicted.
        finding_codes: A code for each of `findings`: `"majority class"`, `"never predicted"`, `"poor calibration"`,
            `"weak slice"` or `"macro of two classes"`. Use the codes in programs: the sentences can change between
            releases.
        mistakes: The 100 most confident wrong predictions, each a `Mistake`, by margin. They need scores. `evaluate`
            and the callback's test always list them, and anything else if it has ids, inputs or saved indices.
        notes: The warnings about this report's numbers. Each key is a code that stays the same between releases,
            such as `"zero division"`, and each value is the text.
        predictions: All `Predictions`, with the option `save_predictions=True`. They have `to_pandas()`.
        ids_are_indices: True if no ids were given, and the predictions have their indices in the dataset as ids,
            or their positions in `evaluate`.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["accuracy", "auroc"])
        >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        >>> report = evaluator.compute()
        >>> dict(report)
        {'accuracy': 0.75, 'auroc': 0.75}
        >>> report.task, report.num_samples
        ('binary', 4)
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.decision_curves = {}  # Older pickles lack it.
        vars(self).update(state)
        if "finding_codes" not in state:  # The first release pickled it.
            self.finding_codes = [code_of_version_1_finding(sentence) for sentence in self.findings]
        attach_predictions(self, self.predictions)

    def __repr__(self) -> str:
        return report_text(self)

    def _repr_html_(self) -> str:
        return report_html(self)

    def to_pandas(self) -> pandas.DataFrame:
        """All values as a table, with one row for each value. This needs pandas.

        Returns:
            A DataFrame with the columns `metric`, `class`, `group`, `slice`, `value`, `low`, `high` and `support`.
            `class` is empty for an average over classes. `group` and `slice` are empty for the whole dataset.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["recall"], class_names=["healthy", "ill"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> frame = evaluator.compute().to_pandas()
            >>> frame[frame["class"] == "ill"]["value"].tolist()
            [0.5]
        """
        return to_dataframe(self)

    def plot(
        self,
        kind: str | None = None,
        ax: Axes | None = None,
        *,
        class_name: str | int | None = None,
        metric: str | None = None,
        group: str | None = None,
    ) -> Figure:
        """Draw the report, at the width of one column of a paper. This needs matplotlib.

        A notebook shows the figure. In a script, call its `savefig`, or its `show` for a window.

        Args:
            kind: `"roc"`, `"pr"`, `"reliability"`, `"confusion"`, `"threshold"`, `"decision"` or `"slices"`. Without
                it, an overview of all that this report can give.
            ax: The matplotlib axes to draw on. By default a new figure is made.
            class_name: The name or index of one class or label to draw against the rest, in place of all.
            metric: The metric of `"slices"`, which is the first by default. Or the only metric of `"threshold"`:
                `"f1"`, `"precision"`, `"recall"` or `"specificity"`.
            group: The only group of `"slices"`.

        Returns:
            The matplotlib figure, also if `ax` was given.

        Raises:
            ValueError: If the report lacks what the kind needs. The message says what to add.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator()
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> evaluator.compute().plot("roc").savefig("roc.pdf")
        """
        from lightning_evalkit.report.plots.figures import plot_models  # matplotlib is optional.

        return plot_models({"": [self]}, kind, ax, class_name=class_name, metric=metric, group=group)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole report to a JSON file, which every later release can open.

        A reader sees either the old file or the new one, never a part of it. Missing folders are made.

        Args:
            path: A local path, or a URL that fsspec knows, such as `s3://bucket/report.json`.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> evaluator.compute().save("results/report.json")
        """
        save_report(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Report:
        """Read a report that `save` or the callback wrote, in this release or an earlier one.

        Args:
            path: A local path, or a URL that fsspec knows.

        Returns:
            The report.

        Raises:
            ValueError: If the file is not a report, is damaged, is too large, or comes from a newer release.

        Example:
            >>> from lightning_evalkit import Evaluator, Report
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> evaluator.compute().save("report.json")
            >>> Report.load("report.json")["accuracy"]
            0.75
        """
        return load_report(cls, path)

    def save_html(self, path: str | PathLike[str]) -> None:
        """Write the report as one interactive web page, with the view of TensorBoard's Evaluation tab.

        The page needs no network and no other file. Its title is the file's name. It holds class names, slice names
        and the listed mistakes with their ids, thumbnails and texts, but not the saved predictions.

        Args:
            path: A local path, or a URL that fsspec knows.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator()
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> evaluator.compute().save_html("report.html")
        """
        write_atomically(path, html_page(self, title=PurePath(path).stem).encode())
