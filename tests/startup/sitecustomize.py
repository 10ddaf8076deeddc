"""Shortens the start and end of each Python process that a test launches. `tests/overhead.py` puts it on their path."""

import atexit
import gc
import sys

# Lightning imports torchmetrics, which imports these for its text, audio and plots wherever they are installed.
OPTIONAL = ("transformers", "scipy", "matplotlib")


def hide_optional_packages():
    """Only from the checks that torchmetrics makes. They can still be imported."""
    from lightning_utilities.core import imports

    is_installed = imports.package_available
    is_met = imports.RequirementCache.__bool__
    imports.package_available = lambda name: name not in OPTIONAL and is_installed(name)
    imports.RequirementCache.__bool__ = lambda self: not str(self.requirement).startswith(OPTIONAL) and is_met(self)


class BeforeTorchmetrics:
    """An import hook that finds nothing. A process that never imports torchmetrics must not load more than it would."""

    def find_spec(self, name, path=None, target=None):
        if name == "torchmetrics":
            hide_optional_packages()


sys.meta_path.insert(0, BeforeTorchmetrics())
# Otherwise the collector visits the libraries' million objects again and again while they load, and at the exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
