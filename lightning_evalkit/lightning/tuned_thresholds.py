"""The thresholds and temperatures from validation, their state in a checkpoint, and whether a test may apply them."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_evalkit.analysis.reporting import Tuned
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.lightning.callback_options import TUNING_OPTIONS
from lightning_evalkit.lightning.setup_checks import overrides
from lightning_evalkit.lightning.weight_sample import WeightSample, weights_differ

# Of the state in a checkpoint.
VERSION = 2


class TunedThresholds:
    """The thresholds and the temperature of each validation loader, and which weights they were found for.

    `options` are those of `TUNING_OPTIONS` that the callback has. A checkpoint can hold more than they ask for.
    """

    def __init__(self, options: Sequence[str] = ("tune_threshold",)) -> None:
        self._options = list(options)
        self._by_loader: dict[str, Tuned] = {}
        # The weights are those of this checkpoint, or of this step of a fit.
        self._checkpoint_path: str | None = None
        self._step: int | None = None
        self._weights: WeightSample = {}
        # Set when the weights have changed since.
        self._stale_warning: str | None = None
        self._restored_in_this_run = False

    def for_loader(self, name: str) -> tuple[Thresholds | None, float | None]:
        """The thresholds and the temperature for a test to apply. Call `check_for_test` first.

        They are those of the validation loader with this name or index, and otherwise those of the first.
        """
        tuned = self._by_loader.get(name, next(iter(self._by_loader.values())))
        if "calibrate" not in self._options:
            return tuned.thresholds, None
        return tuned.calibrated_thresholds if "tune_threshold" in self._options else None, tuned.temperature

    def begin_run(self, fitting: bool) -> None:
        self._restored_in_this_run = False
        if fitting:
            self._set({})

    def set_from_validation(self, trainer: Trainer, by_loader: dict[str, Tuned], weights: WeightSample) -> None:
        if trainer.state.fn == "fit":
            self._set(by_loader, step=trainer.global_step)
        else:
            self._set(by_loader, checkpoint_path=_checkpoint_path(trainer))
        self._weights = weights

    def end_fit(self, step: int) -> None:
        """Notice training steps after the last validation."""
        if self._by_loader and self._step not in (None, step):
            self._stale_warning = (
                f"The fit ended at step {step}, and the {self._what_happened} at step {self._step}, so it belongs to "
                "other weights. Call trainer.validate() before the test, or test a checkpoint that was saved right "
                "after a validation."
            )

    def check_for_test(self, trainer: Trainer) -> str | None:
        """Raises unless all that the options ask for is there for the weights under test. Returns any warning."""
        path = _checkpoint_path(trainer)
        if self._restored_in_this_run:
            self._checkpoint_path = path
        found = {}
        if self._by_loader and path in (None, self._checkpoint_path):
            tuned = next(iter(self._by_loader.values()))
            found = {"tune_threshold": tuned.thresholds, "calibrate": tuned.temperature}
        option = next((option for option in self._options if found.get(option) is None), None)
        if option is None:
            return self._stale_warning
        cause, fix = _why_missing(trainer, path, option)
        verb, noun = TUNING_OPTIONS[option].split()
        raise ValueError(
            f"{option} is set, but the test has no {verb} {noun} to apply: {cause}. A {noun} is never {verb} on test "
            f"data. {fix}, or remove {option}."
        )

    def check_weights(self, trainer: Trainer) -> str | None:
        """A warning if the model's weights are not those that the thresholds were tuned for."""
        if not weights_differ(self._weights, trainer.lightning_module):
            return None
        return (
            f"The model's weights have changed since the {self._what_happened}, as they do after weight averaging "
            "(SWA), so it belongs to other weights. Call trainer.validate() with these weights before the test."
        )

    def state_dict(self) -> dict[str, Any]:
        """Only primitives, so that `weights_only=True` loads it."""
        if not self._by_loader:
            return {}
        thresholds = {}
        temperatures = {}
        for name, tuned in self._by_loader.items():
            if tuned.thresholds is not None:
                thresholds[name] = _to_stored(tuned.thresholds)
            if tuned.temperature is not None:
                temperatures[name] = {"value": tuned.temperature, "thresholds": _to_stored(tuned.calibrated_thresholds)}
        state = {"version": VERSION, "step": self._step, "thresholds": thresholds, "weights": self._weights}
        return state | {"temperatures": temperatures} if temperatures else state

    def load_state_dict(self, state: dict[str, Any], checkpoint_step: int | None = None) -> None:
        """`checkpoint_step` is the step at which the checkpoint with this `state` was saved."""
        if state.get("version") == 1:  # It has no sample of the weights.
            state = {**state, "version": 2, "weights": {}}
        if state.get("version") != VERSION:
            raise ValueError(
                f"The checkpoint's tuned thresholds have format version {state.get('version')!r}, but this "
                f"release of lightning-evalkit reads versions up to {VERSION}. Upgrade lightning-evalkit."
            )
        by_loader = {name: Tuned(_from_stored(stored)) for name, stored in state["thresholds"].items()}
        for name, stored in state.get("temperatures", {}).items():
            thresholds = _from_stored(state["thresholds"].get(name))
            by_loader[name] = Tuned(thresholds, stored["value"], _from_stored(stored["thresholds"]))
        self._set(by_loader, step=state["step"])
        self._weights = state["weights"]
        self._restored_in_this_run = True
        if None not in (checkpoint_step, self._step) and checkpoint_step != self._step:
            self._stale_warning = (
                f"The checkpoint was saved at step {checkpoint_step}, and its {self._what_happened} at step "
                f"{self._step}, so it belongs to other weights. Save checkpoints right after a "
                "validation, as ModelCheckpoint(monitor=...) does."
            )

    def restore_for_test(self, trainer: Trainer, state_key: str) -> None:
        """Read the tested checkpoint's state, unless Lightning has. Version 2.4 restores callbacks only for a fit."""
        if trainer.ckpt_path is None or self._restored_in_this_run:
            return
        try:
            checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(trainer.ckpt_path)
        except Exception:  # It may be sharded, or gone by now. `check_for_test` then says what to do.
            return
        state = checkpoint.get("callbacks", {}).get(state_key)
        if state:
            self.load_state_dict(state, checkpoint.get("global_step"))

    def for_parent(self) -> dict[str, Any]:
        """What a spawned process sends to its parent, as plain data."""
        return {"state": self.state_dict(), "checkpoint": self._checkpoint_path, "stale": self._stale_warning}

    def set_from_child(self, sent: dict[str, Any]) -> None:
        """Take over what `for_parent` returned in a spawned process."""
        self._set({})
        if sent["state"]:
            self.load_state_dict(sent["state"])
            self._checkpoint_path = sent["checkpoint"]
            self._stale_warning = sent["stale"]

    @property
    def _what_happened(self) -> str:
        if len(self._options) > 1:
            return "threshold (with its temperature) was tuned"
        return "temperature was fitted" if self._options == ["calibrate"] else "threshold was tuned"

    def _set(self, by_loader: dict[str, Tuned], checkpoint_path: str | None = None, step: int | None = None) -> None:
        self._by_loader = by_loader
        self._checkpoint_path = checkpoint_path
        self._step = step
        self._weights = {}
        self._stale_warning = None


def _to_stored(thresholds: Thresholds | None) -> dict[str, list[float]] | None:
    if thresholds is None:
        return None
    return {"probabilities": list(map(float, thresholds.probabilities)), "logits": list(map(float, thresholds.logits))}


def _from_stored(stored: dict[str, list[float]] | None) -> Thresholds | None:
    return None if stored is None else Thresholds(tuple(stored["probabilities"]), tuple(stored["logits"]))


def _checkpoint_path(trainer: Trainer) -> str | None:
    return None if trainer.ckpt_path is None else str(trainer.ckpt_path)


def _why_missing(trainer: Trainer, checkpoint_path: str | None, option: str) -> tuple[str, str]:
    """Why a test has nothing to apply for `option`, and what to do."""
    if checkpoint_path is not None:
        cause = (
            f"{checkpoint_path} holds none (it was saved without {option}, before any validation, with another "
            "prefix, or with save_weights_only=True)"
        )
        return cause, "Call trainer.validate() with the same ckpt_path first"
    cause = "no validation has run with this callback, or none could be evaluated"
    fix = "Call trainer.validate() first"
    if overrides(trainer.lightning_module, "configure_callbacks"):
        cause += " (if configure_callbacks() constructs it, each fit, validate and test gets a new one)"
        fix = "Create the EvalCallback once in the module's __init__ and return that one"
    return cause, f"{fix}, pass the ckpt_path of a fit"
