"""The passes of one stage (train, val or test) within one call of `fit`, `validate` or `test`."""

from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_evalkit.lightning import trainers
from lightning_evalkit.lightning.capture import LossCapture
from lightning_evalkit.lightning.feed import Feed, Reader
from lightning_evalkit.lightning.keys import Keys
from lightning_evalkit.lightning.settings import Settings
from lightning_evalkit.lightning.thresholds import TunedThresholds
from lightning_evalkit.messages import listed, warn
from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.writers.publisher import Publisher


class Stage:
    def __init__(self, name: str, settings: Settings, thresholds: TunedThresholds) -> None:
        self.name, self._settings, self._thresholds = name, settings, thresholds
        self.keys = Keys(settings, name)
        self.capture = LossCapture(settings.loss)
        self.reports: Report | Conditions | None = None
        self.begun = False
        self._readers: dict[str, Reader] = {}
        self._names: list[str] = []
        self._feeds: list[Feed] = []
        self._watching = self._pulls = False
        self._said: set[tuple[str, str]] = set()
        self._unsaid: list[str] = []
        self._stale: str | None = None

    @property
    def running(self) -> bool:
        return bool(self._feeds)

    def begin(self, trainer: Trainer) -> None:
        self.begun = True
        tests_cuts = self.name == "test" and self._settings.tunes
        if tests_cuts:
            self._stale = self._thresholds.check_for_test(_checkpoint(trainer), trainers.makes_callbacks(trainer))
        self._ranks, self._pulls = trainers.ranks_of(trainer), trainers.step_takes_iterator(trainer)
        coverages = trainers.coverages(trainer, self._ranks)
        self._names, self._feeds = list(coverages), []
        for name, coverage in coverages.items():
            if name not in self._readers:
                self._readers[name] = Reader(self._settings.extract, self.capture, self._settings.given)
            reader = self._readers[name]
            cuts = self._thresholds.for_loader(name) if tests_cuts else None
            build = partial(self._settings.evaluation, self.name, cuts=cuts)
            self._feeds.append(Feed(reader, coverage, build, self._ranks, together=trainer.world_size > 1))

    def before_step(self, loader: int) -> None:
        if self._pulls:  # Such a step tells its loader only afterwards.
            self._watching = any(feed.reader.needs_loss for feed in self._feeds)
        else:
            self._watching = self._feeds[loader].reader.needs_loss
        if self._watching:
            self.capture.start()

    def after_step(self, trainer: Trainer, outputs: Any, batch: Any, batch_idx: int, loader: int) -> None:
        if self._watching:
            self.capture.stop()
        feed = self._feeds[loader]
        if batch is None and trainer.training:  # Lightning ran no step for it.
            feed.coverage.skip()
            return
        if self._pulls and batch_idx != feed.coverage.position:
            feed.coverage.lose_track("a step takes several batches from dataloader_iter")
        reader = feed.reader
        try:
            feed.add(outputs, batch)
        finally:  # The warning may name the cause of an error.
            if reader.warning and trainer.world_size == 1:
                self._warn(trainer, self._names[loader], "loss", reader.warning)
                self.emit_warnings()
        if reader.description and not self._said_before(self._names[loader], "description"):
            rank_zero_info(f"EvalCallback, {self._title(self._names[loader])}: {reader.description}")

    def discard(self) -> None:
        """End the pass without a trace."""
        self.capture.stop()
        self._feeds = []

    def end_sanity_check(self, trainer: Trainer) -> str | None:
        """Returns the first error that a real pass would end in on this rank."""
        feeds, taken = dict(zip(self._names, self._feeds, strict=False)), set(self._logged_by_others(trainer))
        self.discard()
        error = next((feed.failure for feed in feeds.values() if feed.failure), None)
        if error is not None or not self.keys.may_clash(taken):
            return error
        reports = {name: report for name, feed in feeds.items() if (report := feed.preview()) is not None}
        return self.keys.clash(trainer, reports, taken)

    def _logged_by_others(self, trainer: Trainer) -> list[str]:
        return [key for key in trainers.logged_now(trainer) if key.startswith(self.keys.root) or key == "step"]

    def finish(self, trainer: Trainer, in_hook: bool = True) -> None:
        """Compute and log. Every rank makes the same collectives here, and raises the same errors."""
        feeds, self._feeds, self.reports = self._feeds, [], None
        own = (self._names, self._logged_by_others(trainer), [feed.reader.warning for feed in feeds])
        all_names, taken, doubts = zip(*self._ranks.gather(own), strict=True)
        if any(names != self._names for names in all_names):
            theirs = [names if len(names) > 1 else "one loader" for names in all_names]
            raise ValueError(
                f"The ranks have different {self.name} loaders: {listed(theirs)}. Give every rank the same "
                "loaders, in the same order."
            )
        reports, cuts = {}, {}
        limits = trainers.batch_limits(trainer)
        for index, (name, feed, limit) in enumerate(zip(self._names, feeds, limits, strict=False)):
            doubt = next((texts[index] for texts in doubts if texts[index]), "")
            if doubt:
                self._warn(trainer, name, "loss", doubt)
            if feed.coverage.position >= limit and _is_limited(trainer, self.name):
                feed.coverage.stop_short()
            try:
                report, tuned = feed.finish()
            except ValueError as error:
                raise ValueError(f"EvalCallback, {self._title(name)}: {error} {doubt}".rstrip()) from None
            if report is None:
                self._warn(trainer, name, "empty", "No rank had a sample to count, so nothing is logged.")
                continue
            if self._stale:
                report.notes["stale threshold"] = self._stale
            reports[name] = report
            if tuned is not None:
                cuts[name] = tuned
            for cause, text in report.notes.items():
                self._warn(trainer, name, cause, text)
        if self.name == "val" and self._settings.tunes:
            fitting = trainer.state.fn == "fit"
            self._thresholds.tuned(cuts, *((None, trainer.global_step) if fitting else (_checkpoint(trainer), None)))
        self.keys.log(trainer, reports, {key for keys in taken for key in keys}, in_hook)
        if reports and self.keys.not_in_bar:
            unknown, known = listed(self.keys.not_in_bar), listed(self.keys.values, 12)
            self._warn(trainer, trainers.ONLY, "prog_bar", f"prog_bar names {unknown}; the keys are {known}.")
        if reports:
            self.reports = reports[trainers.ONLY] if trainers.ONLY in reports else Conditions(reports)

    def publish(self, trainer: Trainer, publisher: Publisher, suffix: str) -> None:
        """Curves, tables and files, at the step of the scalars."""
        if self.reports is None or not trainer.is_global_zero:
            return
        step = trainer.current_epoch if self._settings.x_axis == "epoch" else trainers.logger_step(trainer)
        self.keys.write(trainer, step)
        if trainer.loggers and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            epoch = trainer.current_epoch if trainer.state.fn == "fit" else None
            folder = trainers.log_folder(trainer)
            root = self.keys.root + suffix
            publisher.publish(trainer.loggers, self.reports, stage=root, step=step, epoch=epoch, folder=folder)

    def _title(self, loader: str) -> str:
        return self.keys.root if loader == trainers.ONLY else f"{self.keys.root} loader {loader!r}"

    def _said_before(self, loader: str, cause: str) -> bool:
        said = (loader, cause) in self._said
        self._said.add((loader, cause))
        return said

    def _warn(self, trainer: Trainer, loader: str, cause: str, text: str) -> None:
        if not self._said_before(loader, cause) and trainer.is_global_zero:
            self._unsaid.append(f"EvalCallback, {self._title(loader)}: {text}")

    def emit_warnings(self) -> None:
        """Never before one of the pass's collectives: as errors, they would stop rank 0 alone."""
        texts, self._unsaid = self._unsaid, []
        for text in texts:
            warn(text)


def _checkpoint(trainer: Trainer) -> str | None:
    return None if trainer.ckpt_path is None else str(trainer.ckpt_path)


def _is_limited(trainer: Trainer, stage: str) -> bool:
    return type(getattr(trainer, f"limit_{stage}_batches")) is int
