"""Routes Lightning's hooks to the stages of a run, and keeps what outlives the run."""

import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_evalkit.lightning import trainers
from lightning_evalkit.lightning.bases import Callback
from lightning_evalkit.lightning.handover import Handover, Reports
from lightning_evalkit.lightning.settings import Settings
from lightning_evalkit.lightning.stage import Stage
from lightning_evalkit.lightning.thresholds import TunedThresholds
from lightning_evalkit.messages import warn
from lightning_evalkit.writers.failures import Failures
from lightning_evalkit.writers.publisher import Publisher


class Hooks(Callback):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reports: Reports = {}
        self._thresholds = TunedThresholds()
        self._handover = Handover()
        self._publisher = Publisher()
        self._stages: dict[str, Stage] = {}
        self._sanity_error: str | None = None
        self._saved_at: int | None = None
        # Lightning reads the key in every hook. Only a callback that tunes has state to find by it.
        self._key = f"EvalCallback[{settings.root('val') if settings.tunes else id(self)}]"

    def __getstate__(self) -> dict[str, Any]:
        self._receive()
        return {**self.__dict__, "_stages": {}}

    @property
    def reports(self) -> Reports:
        """The latest report of "val", "test" and "train". Several loaders give a dict of reports by name."""
        self._receive()
        return self._reports

    def _receive(self) -> None:
        if received := self._handover.receive():
            self._reports, sent = received
            self._thresholds.tuned({}, None, None)
            if sent["state"]:
                self._thresholds.load(sent["state"])
                self._thresholds.checkpoint = sent["checkpoint"]
                self._thresholds.stale = sent["stale"]

    @property
    def state_key(self) -> str:
        return self._key

    def state_dict(self) -> dict[str, Any]:
        self._receive()
        return self._thresholds.state()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved_at = checkpoint.get("global_step")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._thresholds.load(state_dict, self._saved_at)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._receive()
        self._thresholds.begin_run(fitting=stage == "fit")
        self._sanity_error = None
        names = {"fit": ["val"] + ["train"] * self._settings.train, "validate": ["val"], "test": ["test"]}
        self._stages = {name: Stage(name, self._settings, self._thresholds) for name in names.get(stage, [])}
        if stage == "fit" and not self._settings.train and trainer.is_global_zero:
            inherited = getattr(pl_module.validation_step, "__qualname__", "") == "LightningModule.validation_step"
            if inherited:
                warn(
                    f"{type(pl_module).__name__} has no validation_step, so EvalCallback logs nothing during "
                    "fit(). Add one, or pass EvalCallback(train=True) for the training epoch's metrics."
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The first hook that every rank reaches, with or without validation batches."""
        if trainer.world_size == 1:
            return
        said = trainers.ranks_of(trainer).gather((trainers.validation_batches(trainer), self._sanity_error))
        empty = [rank for rank, (batches, _) in enumerate(said) if batches == 0]
        if 0 < len(empty) < len(said):
            raise ValueError(
                f"Ranks {empty} have no validation batch. Lightning would skip validation on them during "
                "fit(), and the others would wait for ever. Give every rank a batch: a DistributedSampler "
                "does, and EvalCallback leaves its padding out."
            )
        for rank, (_, error) in enumerate(said):
            if error is not None:
                raise ValueError(f"EvalCallback, sanity check on rank {rank}: {error}")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if stage := self._stages.get("train"):
            if not stage.running:  # An epoch that is resumed in the middle has no hook for its start.
                stage.begin(trainer)
            stage.before_step(0)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (stage := self._stages.get("train")) and stage.running:
            stage.after_step(trainer, outputs, batch, batch_idx, 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if stage := self._stages.get("train"):
            stage.capture.stop()
            if not stage.running:
                stage.begin(trainer)
            self._finish(trainer, stage)
            self._publish(trainer, stage)

    def _evaluated(self) -> Stage:
        return self._stages.get("val") or self._stages["test"]

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated().begin(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._evaluated().before_step(dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._evaluated().after_step(trainer, outputs, batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stage = self._evaluated()
        stage.capture.stop()
        if not trainer.sanity_checking:
            self._finish(trainer, stage)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._publish(trainer, self._evaluated())
            return
        # Only now has the module logged all its keys.
        self._sanity_error = self._evaluated().end_sanity_check(trainer)
        if self._sanity_error is not None and trainer.world_size == 1:
            raise ValueError(self._sanity_error)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._settings.tunes and trainer.ckpt_path is not None and not self._thresholds.restored:
            # Lightning 2.4 restores callbacks for a fit only.
            checkpoint = trainers.read_checkpoint(trainer)
            if state := checkpoint.get("callbacks", {}).get(self.state_key):
                self._thresholds.load(state, checkpoint.get("global_step"))
        self._evaluated().begin(trainer)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _finish(self, trainer: Trainer, stage: Stage, in_hook: bool = True) -> None:
        self._reports.pop(stage.name, None)
        stage.finish(trainer, in_hook)
        if stage.reports is not None:
            self._reports[stage.name] = stage.reports

    def _publish(self, trainer: Trainer, stage: Stage) -> None:
        # Callbacks with one prefix can differ in their keys, but their curves and files would share names.
        twins = [
            other
            for other in trainer.callbacks  # type: ignore[attr-defined]
            if isinstance(other, Hooks) and other._settings.root(stage.name) == stage.keys.root
        ]
        stage.publish(trainer, self._publisher, f"-{twins.index(self) + 1}" if self in twins[1:] else "")
        stage.emit_warnings()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        stages, self._stages = self._stages, {}
        if trainer.state.fn == "fit":
            self._thresholds.end_fit(trainer.global_step)
        for stage in stages.values():
            stage.discard()
            stage.keys.explain(exception)
        self._publisher.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        stages = self._stages
        if stage == "fit":
            self._thresholds.end_fit(trainer.global_step)
        for own in stages.values():
            own.discard()
            if not own.begun and trainers.skipped_evaluation(trainer):
                # The other ranks are waiting for this one at the end of their pass.
                start = self.on_test_epoch_start if trainer.testing else self.on_validation_epoch_start
                start(trainer, pl_module)
                self._finish(trainer, own, in_hook=False)
                self._publish(trainer, own)
        self._stages = {}
        self._publisher.close()
        if "test" in stages and trainer.is_global_zero and trainer.test_loop.verbose:
            _print(stages["test"])
        if trainers.is_spawned(trainer) and trainer.local_rank == 0:
            tuned = self._thresholds
            thresholds = {"state": tuned.state(), "checkpoint": tuned.checkpoint, "stale": tuned.stale}
            Failures().attempt(
                "the reports for the parent process", lambda: self._handover.send(self._reports, thresholds)
            )
        for own in stages.values() if trainers.is_spawned(trainer) else ():
            own.keys.thin_out(trainer)


def _print(stage: Stage) -> None:
    if stage.reports is None:
        return
    sections = [f"{stage.keys.root}: {stage.reports!r}"]
    if isinstance(stage.reports, dict):
        sections = [f"{stage.keys.root} loader {name!r}: {report!r}" for name, report in stage.reports.items()]
        sections.append(repr(stage.reports))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print("\n\n".join(sections).encode(encoding, "backslashreplace").decode(encoding), flush=True)
