"""A pytest plugin that runs other tests through the simulated device: `pytest -p tests.simulated.plugin FILE`.

The tensors that a test gives to a metric, an `Evaluator` or the callback go to the device first.
"""

import os
from functools import wraps

import pytest

from lightning_evalkit.metrics import base
from lightning_evalkit.pipeline import Pipeline
from tests.gpu.cases import moved
from tests.simulated.device import DEVICE, Device

os.environ["EVALKIT_TEST_DEVICE"] = str(DEVICE)


def under_device(method, moves_arguments=False):
    """The mode holds for one thread, and some tests have a thread for each rank."""

    @wraps(method)
    def run(*arguments, **options):
        with Device():
            if moves_arguments:
                arguments, options = moved(arguments, DEVICE), moved(options, DEVICE)
            return method(*arguments, **options)

    return run


def pytest_collection_modifyitems(items):
    # With the device in place, both values of `either_path` would do the same.
    items[:] = [
        item for item in items if getattr(getattr(item, "callspec", None), "params", {}).get("either_path") != "torch"
    ]


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """The device's counters. Tests that are written for a device place their tensors themselves."""
    if request.path.parent.name in ("gpu", "simulated"):
        with Device() as counters:
            yield counters
        return
    monkeypatch.setattr(Pipeline, "update", under_device(Pipeline.update, moves_arguments=True))
    for name in ("sync", "flush", "move"):
        monkeypatch.setattr(Pipeline, name, under_device(getattr(Pipeline, name)))
    monkeypatch.setattr(base.Metric, "_apply", under_device(base.Metric._apply))
    to_tensor = under_device(base._to_tensor)
    monkeypatch.setattr(base, "_to_tensor", lambda *arguments: to_tensor(*arguments).cpu())
    yield None
