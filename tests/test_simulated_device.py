"""Runs the device's own tests, and a choice of the others, through the simulated device.

Any other file runs there too: `pytest -p tests.simulated.plugin tests/core/test_mask.py`.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

CHOSEN = [
    "tests/simulated/test_costs.py",
    "tests/simulated/test_limits.py",
    "tests/simulated/test_by_sample.py",
    "tests/simulated/test_units_on_device.py",
    "tests/simulated/test_calibration.py",
    "tests/simulated/test_inputs_on_device.py",
    "tests/gpu/test_ranking.py",
    *(
        f"tests/core/test_contract.py::{test}[{metric}-multiclass]"
        for test in ("test_life_cycle",)
        for metric in ("auroc", "confusion_matrix", "log_loss", "function")
    ),
    "tests/core/test_against_sklearn.py::test_one_against_one",
    "tests/core/test_stateful.py::test_several_ranks_once",
    "tests/lightning/test_trainer_features.py::test_precisions_and_modes",
]


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="the simulated device needs torch 2.13")
def test_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.simulated.plugin", *CHOSEN]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
