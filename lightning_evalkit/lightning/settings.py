"""The callback's options, checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_evalkit.lightning.capture import LossCapture
from lightning_evalkit.metrics import registry
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import Options
from lightning_evalkit.writers.names import segment

TEST_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Settings:
    metrics: Any
    # As given, without those that were left out: the step's loss may yet tell them.
    options: dict[str, Any]
    analyses: dict[str, Any]
    extract: Callable[[Any, Any], Any] | None
    loss: int | str | None
    prefix: str
    prog_bar: bool | Sequence[str]
    per_class: bool
    train: bool
    x_axis: str

    def __post_init__(self) -> None:
        if self.extract is not None and not callable(self.extract):
            raise ValueError(f"extract={self.extract!r} is no function. Pass lambda outputs, batch: (preds, target).")
        if not isinstance(self.prefix, str):
            raise ValueError(f'prefix={self.prefix!r} is no text. Pass a name, such as prefix="head".')
        if self.x_axis not in ("step", "epoch"):
            raise ValueError(f'x_axis={self.x_axis!r} is unknown. Use "step" or "epoch".')
        names = [] if isinstance(self.prog_bar, bool) else self.prog_bar
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ValueError(f'prog_bar={self.prog_bar!r} names no metrics. Pass True, or a list such as ["f1"].')
        LossCapture(self.loss)
        # A wrong option fails here, and not after the first epoch.
        self.evaluation("val", {}, None)

    @property
    def tunes(self) -> bool:
        return self.analyses["tune_threshold"] is not None

    @property
    def given(self) -> dict[str, Any]:
        """The options that the user set, on the callback or on a metric."""
        modules = registry.resolve_metrics(self.metrics).values()
        return {name: value for metric in modules for name, value in metric.options.given().items()} | self.options

    def root(self, stage: str) -> str:
        """What the stage's keys start with."""
        return "/".join([*(segment(part) for part in self.prefix.split("/") if part), stage])

    def evaluation(self, stage: str, told: dict[str, Any], cuts: Any) -> MetricCollection:
        """`told` is what the step's output or loss says about the predictions. The user's options win."""
        analyses = dict(self.analyses)
        if analyses["intervals"] == "test":
            analyses["intervals"] = TEST_CONFIDENCE if stage == "test" else None
        if stage != "val":
            analyses["tune_threshold"] = None
        if stage == "train":
            analyses.update(intervals=None, save_predictions=False)
        given = self.given if told else {}
        told = {name: value for name, value in told.items() if name not in given}
        return MetricCollection(self.metrics, Options.create(**{**told, **self.options}, **analyses), cuts)
