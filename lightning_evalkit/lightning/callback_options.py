"""The callback's options, checked, and how they differ between training, validation and test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_evalkit.inputs.sample_inputs import Decode, check_decode
from lightning_evalkit.inputs.thresholds import DEFAULT_THRESHOLD
from lightning_evalkit.lightning.fold_units import FoldUnits
from lightning_evalkit.lightning.predictions.lookups import Lookups
from lightning_evalkit.lightning.predictions.losses.torch_losses import check_loss_option
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import Options
from lightning_evalkit.writers.names import key_part

# What `intervals="test"` stands for.
TEST_CONFIDENCE = 0.95
# The options with which validation finds something for the test to apply, and what messages call that.
TUNING_OPTIONS = {"tune_threshold": "tuned threshold", "calibrate": "fitted temperature"}


@dataclass(frozen=True)
class CallbackOptions:
    """`EvalCallback` explains each option."""

    metrics: dict[str, Metric]
    # The options that the callback shares with `Evaluator`.
    evaluation: Options
    # `intervals="test"` and `scores="auto"`, which `Options` cannot express.
    intervals_in_test_only: bool
    scores_from_values: bool
    extract: Callable[[Any, Any], Any] | None
    lookups: Lookups
    loss: int | str | None
    prefix: str
    prog_bar: bool | Sequence[str]
    per_class: bool
    train: bool
    x_axis: str
    decode: Decode | None = None
    # Set by `cross_validate`, where it has groups.
    fold_units: FoldUnits | None = None

    def __post_init__(self) -> None:
        if self.extract is not None and not callable(self.extract):
            raise ValueError(
                f"extract={self.extract!r} must be a function, such as `lambda outputs, batch: (outputs, batch[1])`. "
                "It gets the step's result and the batch, and returns the predictions and the target."
            )
        if not isinstance(self.prefix, str):
            raise ValueError(f'prefix={self.prefix!r} must be a string, such as "head". Every key starts with it.')
        if self.x_axis not in ("step", "epoch"):
            raise ValueError(f'x_axis={self.x_axis!r} is not supported. Use "step" or "epoch".')
        if not isinstance(self.prog_bar, bool) and not _is_list_of_strings(self.prog_bar):
            raise ValueError(
                f'prog_bar={self.prog_bar!r} must be True, False or a list of metric names, such as ["f1"].'
            )
        check_loss_option(self.loss)
        check_decode(self.decode)
        if self.decode is not None and self.lookups.inputs is None:
            raise ValueError(
                'decode turns the token ids of inputs into text, but there are no inputs. Add inputs="input_ids", '
                "with their key in your batch."
            )
        # Metrics and options that do not fit together fail here, and not after the first epoch.
        MetricCollection(self.metrics, self.for_stage("val", inferred={}))

    @property
    def tunes_threshold(self) -> bool:
        return self.evaluation.tune_threshold is not None

    @property
    def tuning_options(self) -> list[str]:
        """Those of `TUNING_OPTIONS` that are set."""
        return [name for name in TUNING_OPTIONS if getattr(self.evaluation, name) is not None]

    def stages_in(self, trainer_method: str) -> list[str]:
        """The stages that are evaluated during "fit", "validate", "test" or "predict"."""
        if trainer_method == "fit":
            return ["val", "train"] if self.train else ["val"]
        return {"validate": ["val"], "test": ["test"]}.get(trainer_method, [])

    def key_root(self, stage: str) -> str:
        """What the stage's keys start with: `val`, or `<prefix>/val`."""
        prefix_parts = [key_part(part) for part in self.prefix.split("/") if part]
        return "/".join([*prefix_parts, stage])

    def given(self) -> dict[str, Any]:
        """The data and scoring options that the user set, on the callback or on a metric."""
        given: dict[str, Any] = {}
        for metric in self.metrics.values():
            given.update(metric.options.given())
        given.update(self.evaluation.given())
        if self.scores_from_values:
            given["scores"] = "auto"
        return given

    def for_stage(self, stage: str, inferred: Mapping[str, Any]) -> Options:
        """The options of one stage. `inferred` comes from the step or its loss, and fills what the user left out."""
        given = self.given()
        changes = {name: value for name, value in inferred.items() if name not in given}
        if stage != "val":
            changes |= dict.fromkeys(TUNING_OPTIONS)
        if stage == "val" and self.intervals_in_test_only:
            changes["intervals"] = None
        if stage == "train":
            changes["intervals"] = None
            changes["save_predictions"] = False
            if self.tunes_threshold and self.evaluation.threshold is None:
                # A threshold makes two logits a binary task, as they are in the validation and the test.
                changes["threshold"] = DEFAULT_THRESHOLD
        return self.evaluation.updated(**changes)


def _is_list_of_strings(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
