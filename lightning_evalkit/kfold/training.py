"""Trains, tests and saves the folds of a run, one after another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset

from lightning_evalkit.kfold import checks
from lightning_evalkit.kfold.arguments import Arguments
from lightning_evalkit.kfold.folder import RunFolder
from lightning_evalkit.kfold.run_description import describe_training
from lightning_evalkit.kfold.split import Folds
from lightning_evalkit.kfold.validation import ValidationRule, split_validation
from lightning_evalkit.lightning.callback_options import TUNING_OPTIONS
from lightning_evalkit.lightning.folds import FoldTrainer, is_rank_zero, overrides, seeded
from lightning_evalkit.messages import counted, warn
from lightning_evalkit.report import Report
from lightning_evalkit.report.table_model import format_score
from lightning_evalkit.report.text import printable


class FoldRunner:
    """Takes the finished folds from the folder, and trains the others."""

    def __init__(self, arguments: Arguments, folds: Folds, folder: RunFolder) -> None:
        self._arguments = arguments
        self._folds = folds
        self._folder = folder
        self._reports = folder.load_finished_folds()
        # All folds of a run are split in the same way, so finished folds decide the rule.
        self._validation_rule = folder.validation_rule() if self._reports else ValidationRule.EVERY_CLASS
        self._trained_parameters = checks.TrainedParameters()
        # Where `trainer` is a function, its arguments are known only once a fold has started.
        self.latest_trainer_arguments = arguments.shared_trainer_arguments

    def run(self) -> list[Report]:
        """The report of each fold."""
        self._announce_run()
        for fold in range(self._arguments.k):
            if fold in self._reports:
                self._print_status(fold, f"finished earlier, not trained again. {_summary(self._reports[fold])}")
            else:
                self._reports[fold] = self._run_fold(fold)
                self._print_status(fold, _summary(self._reports[fold]))
        return [self._reports[fold] for fold in range(self._arguments.k)]

    def _run_fold(self, fold: int) -> Report:
        arguments = self._arguments
        path = self._folder.fold_path(fold)
        trainer_arguments = arguments.trainer_arguments(path)
        self.latest_trainer_arguments = trainer_arguments
        with seeded((arguments.seed + fold) % 2**32):
            model = arguments.make_model()
            has_validation = overrides(model, "validation_step") and arguments.val_fraction > 0
            self._trained_parameters.check_and_add(model)
            for option in TUNING_OPTIONS:
                if arguments.callback_options.get(option) is not None:
                    checks.check_tuning(option, has_validation, trainer_arguments)
            self._write_or_check_manifest(model, trainer_arguments)

            train_indices, val_indices = self._split(fold, has_validation)
            val_loader = None if val_indices is None else self._eval_loader(val_indices)
            self._print_status(fold, f"training on {counted(len(train_indices), 'sample')}")
            trainer = FoldTrainer(model, path, trainer_arguments, arguments.callback_options, self._folds.units)
            trainer.fit(self._train_loader(train_indices), val_loader)
            report = trainer.test(self._eval_loader(self._folds.test_indices(fold)))
        return self._save(fold, report, trainer)

    def _write_or_check_manifest(self, model: Any, trainer_arguments: Mapping[str, Any]) -> None:
        training = describe_training(model, trainer_arguments)
        if self._reports:
            self._folder.check_same_training(training)
        elif is_rank_zero():
            self._folder.start(training, self._validation_rule)

    def _split(self, fold: int, has_validation: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """The indices to train on, and those to validate on."""
        if not has_validation:
            return self._folds.other_indices(fold), None
        arguments = self._arguments
        split = split_validation(self._folds, fold, arguments.val_fraction, arguments.seed, self._validation_rule)
        if is_rank_zero():
            for text in split.warnings:
                warn(text)
        return split.train_indices, split.val_indices

    def _train_loader(self, indices: np.ndarray) -> DataLoader:
        samples = Subset(self._arguments.dataset, indices.tolist())
        return DataLoader(samples, shuffle=True, **self._arguments.loader)

    def _eval_loader(self, indices: np.ndarray) -> DataLoader:
        samples = Subset(self._arguments.eval_dataset, indices.tolist())
        loader_arguments: dict[str, Any] = {**self._arguments.loader, "drop_last": False}
        return DataLoader(samples, shuffle=False, **loader_arguments)

    def _save(self, fold: int, report: Report, trainer: FoldTrainer) -> Report:
        """Save on the first process and load on all, so that each has what a resumed run would have."""
        checks.check_ranks_agree((self._folder.path, fold, self._folder.settings), trainer.device)
        if trainer.is_global_zero:
            self._folder.save_fold(fold, report)
        trainer.barrier()
        return self._folder.load_fold(fold)

    def _announce_run(self) -> None:
        k = self._arguments.k
        path = self._folder.path
        samples = counted(len(self._arguments.dataset), "sample")
        stratified = "" if self._folds.labels is None else "stratified "
        grouped = "" if self._folds.groups is None else "grouped "
        _print_on_rank_zero(f"Cross-validation of {samples} in {k} {stratified}{grouped}folds, saved in {path}")
        if len(self._reports) == k and is_rank_zero():
            warn(
                f"All folds in {path} were finished earlier. Their saved results are returned, and make_model was "
                "not called. To evaluate another model, give another log_dir."
            )

    def _print_status(self, fold: int, text: str) -> None:
        _print_on_rank_zero(f"fold {fold} ({fold + 1} of {self._arguments.k}): {text}")


def _print_on_rank_zero(text: str) -> None:
    if is_rank_zero():
        print(printable(text), flush=True)


def _summary(report: Report) -> str:
    """The metrics that are single numbers, on one line."""
    values = {name: result.value for name, result in report.results.items() if result.value is not None}
    return ", ".join(f"{name} {format_score(value)}" for name, value in values.items())
