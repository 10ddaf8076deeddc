import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from lightning_evalkit import arrays
from tests.overhead import prepare_launches, remove_overhead

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("first-failure", settings.get_profile("seeded"), phases=[Phase.generate])
settings.load_profile("seeded")

# tests/test_simulated_device.py runs these in a process of their own.
collect_ignore = ["simulated"]

if os.environ.get("PYTEST_XDIST_WORKER"):
    # Threads that spin while other workers hold the cores make small operations many times slower.
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_collection_finish():
    remove_overhead()
    prepare_launches()


@pytest.fixture(params=["numpy", "torch"])
def either_path(request, monkeypatch):
    """Runs a test on the CPU's NumPy path, and again on the torch code that other devices take."""
    if request.param == "torch":
        from_tensor = arrays.from_tensor
        monkeypatch.setattr(arrays, "from_tensor", lambda tensor: torch.as_tensor(from_tensor(tensor)))
