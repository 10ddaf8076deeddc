"""`cross_validate`: evaluates every sample once, with a model that never saw it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from os import PathLike
from typing import Any

from lightning_evalkit import progress
from lightning_evalkit.kfold import checks
from lightning_evalkit.kfold.arguments import Arguments
from lightning_evalkit.kfold.folder import RunFolder
from lightning_evalkit.kfold.labels import read_groups, read_labels, read_units
from lightning_evalkit.kfold.pooling import pooled_report, with_units
from lightning_evalkit.kfold.result import CrossValidation
from lightning_evalkit.kfold.run_description import describe_settings
from lightning_evalkit.kfold.split import Folds, make_folds
from lightning_evalkit.kfold.training import FoldRunner
from lightning_evalkit.lightning.folds import is_rank_zero
from lightning_evalkit.options import IGNORE_NAN, to_plain
from lightning_evalkit.report import Report, codes


def cross_validate(
    make_model: Callable[[], Any],
    dataset: Any,
    k: int = 5,
    *,
    stratify: Any = True,
    groups: Any = None,
    seed: int = 0,
    val_fraction: float = 0.1,
    eval_dataset: Any = None,
    batch_size: int = 32,
    loader: Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | Callable[[str], Mapping[str, Any]] | None = None,
    log_dir: str | PathLike[str] | None = None,
    **options: Any,
) -> CrossValidation:
    """Run k-fold cross-validation: train `k` models, and test each on the fold that it did not see.

    Early stopping, checkpoints, `tune_threshold` and `calibrate` see only a validation set that is taken from the
    training data, never the held-out fold. Each fold is saved when it finishes, so the same call resumes a run that
    crashed.

    Args:
        make_model: A function or class that returns a new LightningModule on each call. The module is tested with
            its `test_step`, or with its `validation_step` if it has no `test_step`.
        dataset: A map-style dataset: it supports `len(dataset)` and `dataset[i]`.
        k: The number of folds, at least 2.
        stratify: What to spread evenly over the folds. True reads the labels from the dataset. You can also pass
            one label per sample, or False to split without labels.
        groups: One integer or string per sample, such as a patient id. The samples of a group stay together,
            and it is their `unit`: intervals and tests count groups, and `aggregate` pools them.
        seed: Fixes the folds, the initial weights, the order of the batches and the bootstrap.
        val_fraction: About this fraction of a fold's training data becomes its validation set, from 0 to 0.5.
            It gets every class of which training can keep a sample too, and you get a warning if it lacks one.
            With 0, or with a module that has no `validation_step`, the model trains on all of that data.
        eval_dataset: The same samples in the same order but without augmentation, for validation and test.
            By default, `dataset`.
        batch_size: The batch size of all loaders.
        loader: More `DataLoader` arguments, such as `{"num_workers": 4}`.
        trainer: `Trainer` arguments, such as `{"max_epochs": 10}`, which are copied for each fold. To use a logger,
            pass a function that takes the fold's folder and returns the arguments.
        log_dir: The folder of the run. Folds that are finished there are not trained again. By default
            `lightning_logs/cross_validation_N`: an unfinished run with the same arguments, or else a new folder.
        **options: Options of `EvalCallback`, such as `metrics` or `tune_threshold`.

    Returns:
        A `CrossValidation`. It has each fold's report in `folds`, their `mean` and `std` by metric, the report of
        all held-out predictions in `pooled`, the held-out `indices`, and the `log_dir`.

    Raises:
        ValueError: If an argument is wrong, or if `log_dir` has folds that were made with other arguments.

    Example:
        >>> import lightning as L
        >>> import torch
        >>> from lightning_evalkit import cross_validate
        >>> class Classifier(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = torch.nn.Linear(1, 2)
        ...     def training_step(self, batch):
        ...         x, y = batch
        ...         return torch.nn.functional.cross_entropy(self.net(x), y)
        ...     test_step = training_step
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=1.0)
        >>> x = torch.tensor([[-2.0], [2.0]]).repeat(20, 1)
        >>> dataset = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
        >>> quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        >>> result = cross_validate(Classifier, dataset, k=2, metrics=["f1"], trainer={"max_epochs": 3, **quiet})
        Cross-validation of 40 samples in 2 stratified folds, saved in lightning_logs/cross_validation_0
        fold 0 (1 of 2): training on 20 samples
        fold 0 (1 of 2): f1 1.0000
        fold 1 (2 of 2): training on 20 samples
        fold 1 (2 of 2): f1 1.0000
        >>> result.mean["f1"], result.pooled.num_samples
        (1.0, 40)
    """
    arguments = Arguments(
        make_model=make_model,
        dataset=dataset,
        eval_dataset=dataset if eval_dataset is None else eval_dataset,
        k=k,
        seed=seed,
        val_fraction=val_fraction,
        loader={"batch_size": batch_size, **to_plain(loader or {})},
        trainer={} if trainer is None else to_plain(trainer),
        callback_options={**to_plain(options), "save_predictions": True, "seed": seed},
    )
    with _progress_bars(arguments.shared_trainer_arguments):
        folds = _split_dataset(arguments, stratify, groups)
    folder = RunFolder.open(log_dir, describe_settings(arguments, folds))
    runner = FoldRunner(arguments, folds, folder)
    reports = runner.run()
    with _progress_bars(runner.latest_trainer_arguments):
        pooled = _pool_folds(arguments, folds, reports)
    if is_rank_zero():
        folder.save_pooled(pooled)
    indices = [folds.test_indices(fold) for fold in range(k)]
    return CrossValidation(reports, pooled, indices, folder.path)


def _progress_bars(trainer_arguments: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Hide the progress bars of the steps around the folds if the user has turned off the Trainer's."""
    if trainer_arguments.get("enable_progress_bar") is False:
        return progress.progress_bars(show=False)
    return progress.progress_bars()


def _split_dataset(arguments: Arguments, stratify: Any, groups: Any) -> Folds:
    num_samples = len(arguments.dataset)
    has_mask = arguments.callback_options.get("mask") is not None
    nan_is_unknown = has_mask or arguments.test_options().ignore_index == IGNORE_NAN
    labels = read_labels(arguments.dataset, stratify, nan_is_unknown)
    group_numbers = read_groups(groups, num_samples)
    if groups is None and arguments.callback_options.get("unit") is not None:
        checks.check_unit_without_groups(arguments.callback_options)
    folds = make_folds(num_samples, arguments.k, labels, group_numbers, arguments.seed)
    if group_numbers is None or arguments.callback_options.get("unit") is not None:
        return folds
    checks.check_groups_can_be_pooled(arguments.callback_options, arguments.loader)
    return replace(folds, units=read_units(groups, group_numbers))


def _pool_folds(arguments: Arguments, folds: Folds, reports: list[Report]) -> Report:
    if folds.units is not None:
        reports = [with_units(report, folds.units[folds.test_indices(fold)]) for fold, report in enumerate(reports)]
    else:
        checks.check_units_stay_in_one_fold(reports)
    pooled = pooled_report(reports, arguments.callback_options.get("metrics"), arguments.test_options())
    num_samples = len(arguments.dataset)
    if pooled.num_samples != num_samples and not pooled.aggregate:
        pooled.notes[codes.POOLED_COUNT_DIFFERS] = (
            f"The pooled report counts {pooled.num_samples:,} samples, but the dataset has {num_samples:,}. "
            "If you do not expect this, check limit_test_batches and what the model's step evaluates."
        )
    return pooled
