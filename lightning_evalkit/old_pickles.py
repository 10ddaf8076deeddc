"""Lets pickles of the first release load, although the modules that they name have moved.

A checkpoint holds such a pickle if a metric is among the module's saved hyperparameters. Results and the settings of
metrics come back. Any other object, such as a metric's accumulated batches, becomes a `RemovedObject`.
"""

import re
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OLD_MODULE = re.compile(
    r"lightning_evalkit\.((batch|comparison|formulas|merging|sampling)(\.\w+)?|evaluation"
    r"|metrics\.(agreement|counts|plan|probabilities|ranking)|report\.(conditions|parts)"
    r"|states\.(bank|histograms|runs|scores|sums|tallies)|lightning\.(handover|kfold_result|settings|thresholds))"
)
# Where the classes that are still of use live now.
_NEW_MODULES = {
    "Comparison": "analysis.comparison",
    "Difference": "analysis.comparison",
    "CrossValidation": "kfold.result",
    **dict.fromkeys(["Conditions", "Confusion", "Mistake", "Predictions", "Result"], "report"),
}


class RemovedObject:
    """Stands for an internal object of an older release. It keeps that object's arguments and attributes."""

    pickled_arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "RemovedObject":
        instance = super().__new__(cls)
        instance.pickled_arguments = arguments
        return instance


class _OldModuleImporter:
    """Python asks it only for modules that it has found nowhere else."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _OLD_MODULE.fullmatch(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find_class


def _find_class(name: str) -> Any:
    if not name[:1].isupper():
        raise AttributeError(name)
    package = import_module("lightning_evalkit")
    if name in package.__all__:
        return getattr(package, name)
    if name in _NEW_MODULES:
        return getattr(import_module(f"lightning_evalkit.{_NEW_MODULES[name]}"), name)
    return RemovedObject


def install() -> None:
    sys.meta_path.append(_OldModuleImporter())
