"""The thresholds that validation tuned, on their way through a checkpoint to the test."""

from typing import Any

from lightning_evalkit.inputs.thresholds import Thresholds

VERSION = 1


class TunedThresholds:
    def __init__(self) -> None:
        # By validation loader.
        self.cuts: dict[str, Thresholds] = {}
        # The checkpoint whose weights they were tuned for, and the step of a fit at which they were.
        self.checkpoint: str | None = None
        self.step: int | None = None
        self.restored = False
        self.stale: str | None = None

    def tuned(self, cuts: dict[str, Thresholds], checkpoint: str | None, step: int | None) -> None:
        self.cuts, self.checkpoint, self.step, self.stale = cuts, checkpoint, step, None

    def state(self) -> dict[str, Any]:
        """Primitives only, so that `weights_only=True` loads it."""
        if not self.cuts:
            return {}
        cuts = {name: {k: list(map(float, v)) for k, v in own._asdict().items()} for name, own in self.cuts.items()}
        return {"version": VERSION, "step": self.step, "thresholds": cuts}

    def load(self, state: dict[str, Any], saved_at: int | None = None) -> None:
        """`saved_at` is the step of the checkpoint that holds the `state`."""
        if state.get("version") != VERSION:
            raise ValueError(
                f"The checkpoint's tuned thresholds have format version {state.get('version')!r}, and this "
                f"release reads version {VERSION}. Upgrade lightning-evalkit."
            )
        cuts = {name: Thresholds(**{k: tuple(v) for k, v in own.items()}) for name, own in state["thresholds"].items()}
        self.tuned(cuts, None, state["step"])
        self.restored = True
        if None not in (saved_at, self.step) and saved_at != self.step:
            self.stale = (
                f"The checkpoint was saved at step {saved_at}, and its threshold was tuned at step "
                f"{self.step}, for other weights. Save checkpoints right after validation, as "
                "ModelCheckpoint(monitor=...) does."
            )

    def begin_run(self, fitting: bool) -> None:
        self.restored = False
        if fitting:
            self.tuned({}, None, None)

    def end_fit(self, step: int) -> None:
        if self.cuts and self.step not in (None, step):
            self.stale = (
                f"The fit ended at step {step}, and the threshold was tuned at step {self.step}, for other "
                "weights. Call trainer.validate() before the test, or test a checkpoint that was saved right "
                "after a validation."
            )

    def check_for_test(self, checkpoint: str | None, made_anew: bool) -> str | None:
        """Raises unless there are thresholds for the weights under test. Returns what to warn of.

        `made_anew`: the module has a `configure_callbacks`, which Lightning calls for each run.
        """
        if self.restored:
            self.checkpoint = checkpoint
        if self.cuts and checkpoint in (None, self.checkpoint):
            return self.stale
        if checkpoint is None:
            cause, fix = "no validation has run with this callback", "trainer.validate() first"
            if made_anew:
                cause += " (one that configure_callbacks() constructs is new in each fit, validate and test)"
                fix = "EvalCallback() once, in the module's __init__, and return that one"
            fix += ", pass the ckpt_path of a fit"
        else:
            cause = f"{checkpoint} holds none (it was saved without tune_threshold, before any validation, "
            cause += "with another prefix, or with save_weights_only=True)"
            fix = "trainer.validate() with the same ckpt_path first"
        raise ValueError(
            f"tune_threshold is set, and the test has no tuned threshold to apply: {cause}. A threshold is "
            f"never tuned on test data. Call {fix}, or remove tune_threshold."
        )

    def for_loader(self, name: str) -> Thresholds | None:
        """Those of the validation loader with this name or index, else those of the first."""
        return self.cuts.get(name, next(iter(self.cuts.values()), None))
