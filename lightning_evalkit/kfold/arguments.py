"""The arguments of one `cross_validate` call."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from lightning_evalkit.kfold import checks
from lightning_evalkit.options import Options, to_plain


@dataclass(frozen=True)
class Arguments:
    """Checked when it is made, so that a mistake shows before any training. `cross_validate` explains each field."""

    make_model: Callable[[], Any]
    dataset: Any
    eval_dataset: Any
    k: int
    seed: int
    val_fraction: float
    loader: Mapping[str, Any]
    trainer: Mapping[str, Any] | Callable[[str], Mapping[str, Any]]
    callback_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        checks.check_make_model(self.make_model)
        checks.check_datasets(self.dataset, self.eval_dataset)
        checks.check_split_arguments(self.k, self.seed, self.val_fraction)
        checks.check_loader_arguments(self.loader)
        checks.check_callback_options(self.callback_options)
        checks.check_trainer_arguments(self.shared_trainer_arguments)
        checks.check_no_shared_logger(self.shared_trainer_arguments)

    @property
    def shared_trainer_arguments(self) -> Mapping[str, Any]:
        """The Trainer arguments that are known before any fold starts: none, if `trainer` is a function."""
        return {} if callable(self.trainer) else self.trainer

    def trainer_arguments(self, fold_path: str) -> Mapping[str, Any]:
        """New Trainer arguments for one fold, so that no callback carries state from the fold before."""
        if not callable(self.trainer):
            return deepcopy(dict(self.trainer))
        arguments = to_plain(self.trainer(fold_path))
        checks.check_trainer_arguments(arguments)
        return arguments

    def test_options(self) -> Options:
        """The options that the callback evaluates a held-out fold with."""
        intervals = self.callback_options.get("intervals", "test")
        if intervals == "test":
            intervals = 0.95
        return Options.from_arguments({**self.callback_options, "intervals": intervals})
