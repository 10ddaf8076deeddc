"""A base class that the Trainers and CLIs of both Lightning packages accept."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    _PACKAGES = sorted(["lightning.pytorch", "pytorch_lightning"], key=lambda name: name not in sys.modules)
    _users = import_module(_PACKAGES[0])
    # Each package points the messages of both at its own logger. They stay with the one that the user set up.
    _log = rank_zero.log
    _other = import_module(_PACKAGES[1])
    rank_zero.log = _log

    class Callback(_users.Callback, _other.Callback):
        pass
