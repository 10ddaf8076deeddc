"""The only part of the package that imports Lightning. Start reading at `callback.py`."""

# This has to run before any other module here imports Lightning.
import lightning_evalkit.lightning.callback_base  # noqa: F401
