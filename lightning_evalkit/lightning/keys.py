"""Logs the values of reports, so that loggers, checkpoints, schedulers and the progress bar see them."""

from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer

from lightning_evalkit.internals.classes import is_a
from lightning_evalkit.lightning.settings import Settings
from lightning_evalkit.lightning.trainers import ONLY, is_spawned, settle_logged
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics import registry
from lightning_evalkit.report import Report
from lightning_evalkit.writers.names import ascii_key, segment
from lightning_evalkit.writers.scalars import scalars

# `self.log` takes up to a millisecond a key. Per-class keys past this many go around it.
MOST_THROUGH_LOG = 100
# A spawned process deadlocks when its results pass 64 KB, which is about 250 keys.
MOST_FROM_SPAWN = 150
OWN_PREFIX = 'Rename it, or give the callback keys of its own, as in EvalCallback(prefix="eval").'


def _clash(values: Mapping[str, float], taken: set[str]) -> str | None:
    if not (clashes := [key for key in values if key in taken]):
        return None
    return (
        f"EvalCallback logs {listed(clashes)}, and so does the module or another callback; Lightning "
        f"would mix the values. {OWN_PREFIX}"
    )


class Keys:
    """The keys of one stage."""

    def __init__(self, settings: Settings, stage: str) -> None:
        self._settings = settings
        self.root = settings.root(stage)
        self.values: dict[str, float] = {}
        # What Lightning does not write to the loggers for us.
        self.unwritten: dict[str, float] = {}
        self.not_in_bar: list[str] = []

    def log(self, trainer: Trainer, reports: Mapping[str, Report], taken: set[str], in_hook: bool) -> None:
        """Call on every rank. `taken` holds the keys that others logged; `self.log` works only `in_hook`."""
        values, in_bar = self._named(trainer, reports)
        if clash := _clash(values, taken):
            raise ValueError(clash)
        known = trainer.callback_metrics
        for key in self.values.keys() - values.keys():
            known.pop(key, None)  # Lightning would keep the last epoch's value.
        self.values = values
        main = [key for key in values if "_per_class/" not in key or key in in_bar]
        through = list(values) if len(values) <= MOST_THROUGH_LOG else main
        through = through[: (MOST_THROUGH_LOG if is_spawned(trainer) else None) if in_hook else 0]
        tensors = dict(zip(values, torch.tensor(list(values.values()), dtype=torch.float64, device="cpu"), strict=True))
        by_epoch = self._settings.x_axis == "epoch"
        # In a fit, Lightning's own "step" key would move the module's other scalars too.
        aside = by_epoch and trainer.state.fn == "fit"
        for key in through:
            self._log(trainer, key, tensors.pop(key), prog_bar=key in in_bar, logger=False if aside else None)
        if by_epoch and not aside and in_hook and "step" not in taken:
            self._log(trainer, "step", torch.tensor(float(trainer.current_epoch)))
        settle_logged(trainer, [*through, *(["step"] if "step" not in taken else [])])
        known.update({key: tensor.clone() for key, tensor in tensors.items()})
        self.unwritten = values if aside else {key: values[key] for key in tensors}

    def may_clash(self, taken: set[str]) -> bool:
        """Tells most modules' keys from ours without a report."""
        names = ["threshold", "_tuned", *map(segment, registry.resolve_metrics(self._settings.metrics))]
        return any(name in key or ascii_key(name) in key for name in names for key in taken)

    def clash(self, trainer: Trainer, reports: Mapping[str, Report], taken: set[str]) -> str | None:
        """The error that `log` would raise."""
        return _clash(self._named(trainer, reports)[0], taken)

    def _named(self, trainer: Trainer, reports: Mapping[str, Report]) -> tuple[dict[str, float], set[str]]:
        plain = any(is_a(logger, "MLFlowLogger") for logger in trainer.loggers)
        wanted = self._settings.prog_bar
        names = [] if isinstance(wanted, bool) else list(wanted)
        values, in_bar, shown = {}, set(), set()
        for loader, report in reports.items():
            start = self.root if loader == ONLY else f"{self.root}/{segment(loader)}"
            for name, value in scalars(report, per_class=self._settings.per_class).items():
                key = ascii_key(f"{start}/{name}") if plain else f"{start}/{name}"
                values[key] = value
                chosen = {given for given in names if name in (given, segment(given))}
                if chosen or (wanted is True and "/" not in name):
                    in_bar.add(key)
                    shown |= chosen
        self.not_in_bar = [name for name in names if name not in shown]
        return values, in_bar

    @staticmethod
    def _log(trainer: Trainer, key: str, value: torch.Tensor, **where: bool | None) -> None:
        # Every rank has the same value. The two flags together say so: no collective, no advice to add one.
        # Few others log a sum, so Lightning refuses their use of this key where it would average the two.
        trainer.lightning_module.log(
            key,
            value,
            reduce_fx="sum",
            sync_dist=True,
            rank_zero_only=True,
            add_dataloader_idx=False,
            **where,  # type: ignore[arg-type]
        )

    def write(self, trainer: Trainer, step: int) -> None:
        """On rank 0, once the step is known."""
        values, self.unwritten = self.unwritten, {}
        for logger in trainer.loggers if values else ():
            logger.log_metrics({**values, "epoch": trainer.current_epoch}, step=step)
            logger.save()

    def thin_out(self, trainer: Trainer) -> None:
        """Before a spawned process sends `callback_metrics` to its parent, which has the reports anyway."""
        known = trainer.callback_metrics
        for key in sorted(self.values, key=lambda key: "_per_class/" in key)[::-1]:
            if len(known) > MOST_FROM_SPAWN:
                known.pop(key, None)

    def explain(self, error: BaseException) -> None:
        """Lightning refuses a key's second `self.log` in one hook, without saying who logged the first."""
        text = str(error)
        if "twice in" in text and any(f"self.log({key}," in text for key in self.values):
            error.args = (f"{text}. EvalCallback logs this key as well. {OWN_PREFIX}",)
