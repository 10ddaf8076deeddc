"""k-fold cross-validation: every sample is scored once, by a model that never saw it."""

import weakref
from collections.abc import Callable, Mapping
from copy import deepcopy
from os import PathLike
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_only

from lightning_evalkit.kfold import checks, fit, split
from lightning_evalkit.kfold.folder import Folder, describe, describe_training
from lightning_evalkit.kfold.inputs import fingerprint
from lightning_evalkit.kfold.pooling import pooled_report
from lightning_evalkit.kfold.result import CrossValidation
from lightning_evalkit.lightning.callback import EvalCallback
from lightning_evalkit.messages import counted, warn
from lightning_evalkit.options import Options
from lightning_evalkit.report import Report
from lightning_evalkit.report.text import number, printable

# Options that change no result, so that a run can resume with others.
HARMLESS = {
    "enable_model_summary",
    "enable_progress_bar",
    "log_every_n_steps",
    "logger",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "profiler",
}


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
    """Train `k` models, and score each on the fold that it did not see.

    Args:
        make_model: Returns a new LightningModule on each call.
        dataset: A map-style dataset.
        k: The number of folds.
        stratify: True reads the labels from the dataset. Or one label per sample, or False.
        groups: One value per sample, such as a patient. A group is never split.
        seed: Fixes the folds, the initial weights and the order of the batches.
        val_fraction: About this share of a fold's training data serves as its validation set.
        eval_dataset: The same samples without augmentation, to validate and score on.
        batch_size: Of all loaders.
        loader: More `DataLoader` arguments.
        trainer: `Trainer` arguments, copied for each fold, or a function from the fold's folder to them.
        log_dir: Holds the folds. A second call takes over those that are finished.
        options: `EvalCallback` options.
    """
    eval_dataset = dataset if eval_dataset is None else eval_dataset
    loader = {"batch_size": batch_size, **(loader or {})}
    options = {**options, "save_predictions": True, "seed": seed}
    checks.arguments(make_model, dataset, eval_dataset, k, seed, val_fraction, loader)
    checks.callback_options(options)
    EvalCallback(**options)  # A wrong option fails here, before any training.
    level = options.get("intervals", "test")
    scoring = Options.from_arguments({**options, "intervals": 0.95 if level == "test" else level})

    strata = split.read_strata(dataset, stratify)
    groups = None if groups is None else split.encode(groups, len(dataset), "groups")
    fold_of = split.deal_folds(len(dataset), k, strata, groups, seed)
    settings: dict[str, Any] = {"k": k, "seed": seed, "samples": len(dataset), "val_fraction": val_fraction}
    settings |= {"labels": strata, "groups": groups, "folds": fold_of, "inputs": fingerprint(eval_dataset), **options}
    trainer = {} if trainer is None else trainer
    if not callable(trainer):
        checks.trainer_options(trainer, shared=True)
    for title, given in (("loader", loader), ("trainer", {} if callable(trainer) else trainer)):
        settings |= {f"{title}.{name}": value for name, value in _relevant(given).items()}
    folder = Folder.open(log_dir, settings)
    reports = folder.finished()
    kind = ("stratified " if strata is not None else "") + ("grouped " if groups is not None else "")
    _say(f"Cross-validation of {counted(len(dataset), 'sample')} in {k} {kind}folds, kept in {folder.path}")

    if len(reports) == k:
        rank_zero_only(warn)(
            f"All folds in {folder.path} were finished earlier, so these are their results and make_model was not "
            "called. For another model, give another log_dir."
        )

    used: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    for fold in range(k):
        title = f"fold {fold} ({fold + 1} of {k})"
        if fold in reports:
            _say(f"{title}: finished earlier, not trained again. {_summary(reports[fold])}")
            continue
        path = folder.fold_path(fold)
        trainer_options = trainer(path) if callable(trainer) else deepcopy(dict(trainer))
        checks.trainer_options(trainer_options, shared=False)
        with fit.seeded((seed + fold) % 2**32):
            model = make_model()
            validates = fit.has_step(model, "validation_step") and val_fraction > 0
            checks.fresh_model(model, used)
            checks.tuning(validates, options, trainer_options)
            training = describe_training(model, _relevant(trainer_options))
            if reports:
                folder.check_training(training)
            else:
                rank_zero_only(folder.begin)(training)
            rest, validation = np.flatnonzero(fold_of != fold), None
            if validates:
                rest, aside = split.set_aside(rest, val_fraction, strata, groups, seed)
                validation = fit.make_loader(eval_dataset, aside, loader, train=False)
            train = fit.make_loader(dataset, rest, loader, train=True)
            held_out = fit.make_loader(eval_dataset, np.flatnonzero(fold_of == fold), loader, train=False)
            _say(f"{title}: training on {counted(len(rest), 'sample')}")
            run, report = fit.fit_and_test(model, (train, validation, held_out), path, trainer_options, options)
        checks.ranks_agree((folder.path, fold, describe(settings)), run.strategy.root_device)
        if run.is_global_zero:
            folder.save(fold, report)
        run.strategy.barrier()
        reports[fold] = folder.load(fold)
        _say(f"{title}: {_summary(reports[fold])}")
        del model, run

    folds = [reports[fold] for fold in range(k)]
    indices = [np.flatnonzero(fold_of == fold) for fold in range(k)]
    pooled = pooled_report(folds, options.get("metrics"), scoring)
    if pooled.num_samples != len(dataset):
        pooled.notes["pooled"] = f"It counts {pooled.num_samples:,} samples, and the dataset has {len(dataset):,}."
    rank_zero_only(pooled.save)(f"{folder.path}/pooled.json")
    return CrossValidation(folds, pooled, indices, folder.path)


@rank_zero_only
def _say(text: str) -> None:
    print(printable(text), flush=True)


def _summary(report: Report) -> str:
    return ", ".join(f"{name} {number(r.value)}" for name, r in report.results.items() if r.value is not None)


def _relevant(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in HARMLESS}
