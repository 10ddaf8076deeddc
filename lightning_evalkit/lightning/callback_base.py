"""A base class for callbacks that the Trainers and CLIs of both Lightning packages accept."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    # The package that the user has already imported comes first.
    _PACKAGES = sorted(["lightning.pytorch", "pytorch_lightning"], key=lambda name: name not in sys.modules)
    _first_package = import_module(_PACKAGES[0])
    # Importing a package sends the messages of both to its logger. They should stay with the one that the user set up.
    _logger = rank_zero.log
    _second_package = import_module(_PACKAGES[1])
    rank_zero.log = _logger

    class Callback(_first_package.Callback, _second_package.Callback):
        pass
