"""`EvalCallback` and its options."""

from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from lightning_evalkit.lightning import bases  # noqa: F401 (before anything else imports Lightning)
from lightning_evalkit.lightning.hooks import Hooks
from lightning_evalkit.lightning.settings import Settings


class EvalCallback(Hooks):
    """Logs exact metrics of each validation and test epoch, such as `val/f1`, on any number of ranks.

    The predictions are what the step returns, `(preds, target)` or a dict, else what it gives its loss.
    `reports["val"]` and `reports["test"]` hold the latest reports.

    Args:
        metrics: Names or modules, in a list or dict. By default accuracy, precision, recall, F1 and AUROC.
        task: Left out, it comes from the shapes or the loss.
        num_classes: For a multiclass task.
        num_labels: For a multilabel task.
        threshold: The probability from which a score is positive; one, or one per label.
        average: How classes are averaged. None gives a value per class.
        ignore_index: Targets with this value do not count.
        zero_division: The value of 0/0 in a count metric.
        scores: How to read the predictions.
        class_names: For tables, figures and per-class keys.
        class_dim: The axis of the classes, where the shapes leave it open.
        intervals: A confidence level for validation and test, or None. "test" means 0.95, for the test only.
        tune_threshold: What to pick the best threshold for, on validation. The test applies it.
        save_predictions: Keep the predictions with the report.
        max_score_bytes: Past this many bytes of scores on a rank, they fold into histograms.
        seed: For the bootstrap.
        extract: `(outputs, batch) -> (preds, target)`, or a dict as a step would return it.
        loss: Which of a step's losses to take the predictions from: its position or its name.
        prefix: Makes the keys `<prefix>/val/f1`, so that two callbacks can serve two heads.
        prog_bar: The metrics to show in the progress bar; True for all.
        per_class: Also log each class's values.
        train: Also evaluate the predictions of each training epoch.
        x_axis: What loggers show the values against.
    """

    def __init__(
        self,
        metrics: list[str | nn.Module] | dict[str, str | nn.Module] | None = None,
        *,
        task: Literal["binary", "multiclass", "multilabel"] | None = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        threshold: float | list[float] | None = None,
        average: Literal["default", "micro", "macro", "weighted"] | None = "default",
        ignore_index: int | None = None,
        zero_division: float | Literal["nan", "warn"] | None = None,
        scores: Literal["auto", "logits", "probabilities"] | None = None,
        class_names: list[str] | None = None,
        class_dim: int | None = None,
        intervals: Literal["test"] | float | None = "test",
        tune_threshold: str | None = None,
        save_predictions: bool = False,
        max_score_bytes: int = 2**30,
        seed: int = 0,
        extract: Callable[[Any, Any], Any] | None = None,
        loss: int | str | None = None,
        prefix: str = "",
        prog_bar: bool | list[str] = False,
        per_class: bool = False,
        train: bool = False,
        x_axis: Literal["step", "epoch"] = "step",
    ) -> None:
        options = {
            "task": task,
            "num_classes": num_classes,
            "num_labels": num_labels,
            "threshold": threshold,
            "ignore_index": ignore_index,
            "zero_division": zero_division,
            "scores": scores,
            "class_names": class_names,
            "class_dim": class_dim,
        }
        analyses = {
            "intervals": intervals,
            "tune_threshold": tune_threshold,
            "save_predictions": save_predictions,
            "max_score_bytes": max_score_bytes,
            "seed": seed,
        }
        settings = Settings(
            metrics=metrics,
            options={name: value for name, value in options.items() if value is not None} | {"average": average},
            analyses=analyses,
            extract=extract,
            loss=loss,
            prefix=prefix,
            prog_bar=[prog_bar] if isinstance(prog_bar, str) else prog_bar,
            per_class=per_class,
            train=train,
            x_axis=x_axis,
        )
        super().__init__(settings)
