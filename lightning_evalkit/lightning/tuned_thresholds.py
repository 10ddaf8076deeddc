"""The thresholds that validation tuned, their state in a checkpoint, and whether a test may apply them."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.lightning.setup_checks import overrides
from lightning_evalkit.lightning.weight_sample import WeightSample, weights_differ

# Of the state in a checkpoint.
VERSION = 2


class TunedThresholds:
    """The thresholds of each validation loader, and which weights they were tuned for."""

    def __init__(self) -> None:
        self._by_loader: dict[str, Thresholds] = {}
        # The weights are those of this checkpoint, or of this step of a fit.
        self._checkpoint_path: str | None = None
        self._step: int | None = None
        self._weights: WeightSample = {}
        # Set when the weights have changed since.
        self._stale_warning: str | None = None
        self._restored_in_this_run = False

    def for_loader(self, name: str) -> Thresholds | None:
        """Those of the validation loader with this name or index, and otherwise those of the first."""
        first = next(iter(self._by_loader.values()), None)
        return self._by_loader.get(name, first)

    def begin_run(self, fitting: bool) -> None:
        self._restored_in_this_run = False
        if fitting:
            self._set({})

    def set_from_validation(self, trainer: Trainer, by_loader: dict[str, Thresholds], weights: WeightSample) -> None:
        if trainer.state.fn == "fit":
            self._set(by_loader, step=trainer.global_step)
        else:
            self._set(by_loader, checkpoint_path=_checkpoint_path(trainer))
        self._weights = weights

    def end_fit(self, step: int) -> None:
        """Notice training steps after the last validation."""
        if self._by_loader and self._step not in (None, step):
            self._stale_warning = (
                f"The fit ended at step {step}, and the threshold was tuned at step {self._step}, so it belongs to "
                "other weights. Call trainer.validate() before the test, or test a checkpoint that was saved right "
                "after a validation."
            )

    def check_for_test(self, trainer: Trainer) -> str | None:
        """Raises unless there are thresholds for the weights under test. Returns a warning if they are stale."""
        path = _checkpoint_path(trainer)
        if self._restored_in_this_run:
            self._checkpoint_path = path
        if self._by_loader and path in (None, self._checkpoint_path):
            return self._stale_warning
        cause, fix = _why_missing(trainer, path)
        raise ValueError(
            f"tune_threshold is set, but the test has no tuned threshold to apply: {cause}. A threshold is never "
            f"tuned on test data. {fix}, or remove tune_threshold."
        )

    def check_weights(self, trainer: Trainer) -> str | None:
        """A warning if the model's weights are not those that the thresholds were tuned for."""
        if not weights_differ(self._weights, trainer.lightning_module):
            return None
        return (
            "The model's weights have changed since the threshold was tuned, as they do after weight averaging (SWA), "
            "so the threshold belongs to other weights. Call trainer.validate() with these weights before the test."
        )

    def state_dict(self) -> dict[str, Any]:
        """Only primitives, so that `weights_only=True` loads it."""
        if not self._by_loader:
            return {}
        stored = {
            name: {"probabilities": list(map(float, probabilities)), "logits": list(map(float, logits))}
            for name, (probabilities, logits) in self._by_loader.items()
        }
        return {"version": VERSION, "step": self._step, "thresholds": stored, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any], checkpoint_step: int | None = None) -> None:
        """`checkpoint_step` is the step at which the checkpoint with this `state` was saved."""
        if state.get("version") == 1:  # It has no sample of the weights.
            state = {**state, "version": 2, "weights": {}}
        if state.get("version") != VERSION:
            raise ValueError(
                f"The checkpoint's tuned thresholds have format version {state.get('version')!r}, but this "
                f"release of lightning-evalkit reads versions up to {VERSION}. Upgrade lightning-evalkit."
            )
        by_loader = {
            name: Thresholds(tuple(stored["probabilities"]), tuple(stored["logits"]))
            for name, stored in state["thresholds"].items()
        }
        self._set(by_loader, step=state["step"])
        self._weights = state["weights"]
        self._restored_in_this_run = True
        if None not in (checkpoint_step, self._step) and checkpoint_step != self._step:
            self._stale_warning = (
                f"The checkpoint was saved at step {checkpoint_step}, and its threshold was tuned at step "
                f"{self._step}, so the threshold belongs to other weights. Save checkpoints right after a "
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

    def _set(
        self, by_loader: dict[str, Thresholds], checkpoint_path: str | None = None, step: int | None = None
    ) -> None:
        self._by_loader = by_loader
        self._checkpoint_path = checkpoint_path
        self._step = step
        self._weights = {}
        self._stale_warning = None


def _checkpoint_path(trainer: Trainer) -> str | None:
    return None if trainer.ckpt_path is None else str(trainer.ckpt_path)


def _why_missing(trainer: Trainer, checkpoint_path: str | None) -> tuple[str, str]:
    """Why a test has no thresholds, and what to do."""
    if checkpoint_path is not None:
        cause = (
            f"{checkpoint_path} holds none (it was saved without tune_threshold, before any validation, with another "
            "prefix, or with save_weights_only=True)"
        )
        return cause, "Call trainer.validate() with the same ckpt_path first"
    cause = "no validation has run with this callback, or none could be evaluated"
    fix = "Call trainer.validate() first"
    if overrides(trainer.lightning_module, "configure_callbacks"):
        cause += " (if configure_callbacks() constructs it, each fit, validate and test gets a new one)"
        fix = "Create the EvalCallback once in the module's __init__ and return that one"
    return cause, f"{fix}, pass the ckpt_path of a fit"
