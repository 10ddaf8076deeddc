"""Started by test_launchers.py: validates on 2 processes, each of which saves its report."""

import sys

from lightning_utilities.core import rank_zero

from lightning_evalkit import EvalCallback
from tests.lightning.kit import Echo, loader, trainer

# Importing `pytorch_lightning` must not move Lightning's messages to that package's logger.
assert rank_zero.log.name.startswith("lightning.")
callback = EvalCallback()
launched = trainer(callback, strategy="ddp", devices=2)
launched.validate(Echo(), loader(), verbose=False)
callback.reports["val"].save(f"{sys.argv[1]}/{launched.global_rank}.json")
