"""The folder of a cross-validation: saves finished folds, and finds them again to resume."""

from __future__ import annotations

import itertools
from os import PathLike, fspath
from typing import Any

from lightning_evalkit.kfold.manifest import Manifest, read_manifest, write_manifest
from lightning_evalkit.kfold.run_description import changed_names
from lightning_evalkit.kfold.validation import ValidationRule
from lightning_evalkit.report import Report

DEFAULT_ROOT = "lightning_logs"
_MAX_CHANGES_SHOWN = 10
_MAX_CHARACTERS_SHOWN = 1000


class RunFolder:
    """Holds `manifest.json`, `pooled.json` and a folder for each fold.

    Each process opens it by itself, because the `ddp` launcher starts them before a process group exists. They see
    the same folds, because a fold is saved only after all have joined it, and all wait until it is saved.
    """

    def __init__(self, path: str, settings: dict[str, Any]) -> None:
        self.path = path.rstrip("/")
        self.settings = settings
        self._manifest_path = f"{self.path}/manifest.json"

    @classmethod
    def open(cls, log_dir: str | PathLike[str] | None, settings: dict[str, Any]) -> RunFolder:
        """Without `log_dir`, the first default folder that is unused or has an unfinished run with these settings."""
        if log_dir is not None:
            return cls(fspath(log_dir), settings)
        folders = (cls(f"{DEFAULT_ROOT}/cross_validation_{number}", settings) for number in itertools.count())
        return next(folder for folder in folders if folder._is_unused_or_resumable())

    def fold_path(self, fold: int) -> str:
        return f"{self.path}/fold_{fold}"

    def load_finished_folds(self) -> dict[int, Report]:
        """The saved reports by fold. Raises ValueError if they were made with other settings."""
        # A damaged or newer manifest is refused even without finished folds, so that it is not overwritten.
        read_manifest(self._manifest_path)
        reports = {}
        # Not the stored `k`, which could be any number. A run with another `k` shows in these folds too.
        for fold in range(self.settings["k"]):
            try:
                reports[fold] = self.load_fold(fold)
            except FileNotFoundError:
                continue
        if reports:
            self._check_unchanged(self._required_manifest().settings, self.settings)
        return reports

    def start(self, training: dict[str, Any], validation_rule: ValidationRule) -> None:
        """Write the manifest. It may replace an older one, as long as no fold is finished."""
        write_manifest(self._manifest_path, Manifest(self.settings, training, validation_rule))

    def validation_rule(self) -> ValidationRule:
        """The rule that the finished folds were split with."""
        return self._required_manifest().validation_rule

    def check_same_training(self, training: dict[str, Any]) -> None:
        """Refuse a model or Trainer that differs from those of the finished folds."""
        self._check_unchanged(self._required_manifest().training, training)

    def save_fold(self, fold: int, report: Report) -> None:
        report.save(f"{self.fold_path(fold)}/report.json")

    def load_fold(self, fold: int) -> Report:
        return Report.load(f"{self.fold_path(fold)}/report.json")

    def save_pooled(self, report: Report) -> None:
        report.save(f"{self.path}/pooled.json")

    def _is_unused_or_resumable(self) -> bool:
        try:
            manifest = read_manifest(self._manifest_path)
        except ValueError:
            return False
        if manifest is None:
            return True
        is_same_run = not changed_names(manifest.settings, self.settings)
        return is_same_run and len(self.load_finished_folds()) < self.settings["k"]

    def _required_manifest(self) -> Manifest:
        manifest = read_manifest(self._manifest_path)
        if manifest is None:
            raise ValueError(
                f"{self.path} has finished folds but no manifest.json, so their settings are unknown. "
                "Delete the folder, or give another log_dir."
            )
        return manifest

    def _check_unchanged(self, stored: dict[str, Any], current: dict[str, Any]) -> None:
        changed = changed_names(stored, current)
        if not changed:
            return
        changes = []
        for name in changed[:_MAX_CHANGES_SHOWN]:
            before = _shortened(repr(stored.get(name, "not given")))
            now = _shortened(repr(current.get(name, "not given")))
            changes.append(f"{_shortened(name)} was {before} and is now {now}")
        if len(changed) > len(changes):
            changes.append(f"and {len(changed) - len(changes):,} more")
        raise ValueError(
            f"{self.path} has folds of a different cross-validation: {'; '.join(changes)}. To resume it, use "
            "the same arguments as before. To start a new one, give another log_dir or delete that folder."
        )


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS_SHOWN else f"{text[:_MAX_CHARACTERS_SHOWN]}..."
