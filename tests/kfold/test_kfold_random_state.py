"""Cross-validation leaves the caller's random state as it was, and does not initialise CUDA."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from lightning_evalkit.lightning.folds import seeded
from tests.kfold.models import QUICK, crash, run


class FakeCuda:
    """Follows `torch.cuda`: reading the state initialises it, and seeding does not. The state is (seed, draws)."""

    def __init__(self):
        self.initialized = False
        self.state = (None, 0)

    def is_available(self):
        return True

    def is_initialized(self):
        return self.initialized

    def manual_seed_all(self, seed):
        self.state = (seed, 0)

    def get_rng_state_all(self):
        self.initialized = True
        return [self.state]

    def set_rng_state_all(self, states):
        (self.state,) = states

    def draw(self):
        self.initialized = True
        self.state = (self.state[0], self.state[1] + 1)


def install_fake_cuda(monkeypatch):
    fake = FakeCuda()
    for name in ("is_available", "is_initialized", "manual_seed_all", "get_rng_state_all", "set_rng_state_all"):
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    # The optimizer asks this wherever CUDA is available.
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    torch.manual_seed(123)
    return fake


@pytest.fixture
def cuda(monkeypatch):
    return install_fake_cuda(monkeypatch)


def test_the_parent_of_forked_processes_does_not_initialise_cuda_or_keep_the_seed_of_a_fold():
    # Lightning's fit() initialises CUDA in the process that trains, so only a parent can be checked.
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    finished = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines()[-1] == "initialized: False, state: (123, 0)"


@pytest.mark.parametrize("earlier_draws", [0, 2])
def test_a_fold_seeds_cuda_and_the_caller_continues_where_it_was(cuda, earlier_draws):
    for _ in range(earlier_draws):
        cuda.draw()
    for seed in (7, 8):
        with seeded(seed):
            cuda.draw()
            assert cuda.state == (seed, 1)
        assert cuda.state == (123, earlier_draws)


def test_a_fold_that_fails_restores_the_random_state_too(monkeypatch):
    def seed():
        random.seed(1)
        np.random.seed(2)
        torch.manual_seed(3)

    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.initial_seed()

    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    monkeypatch.delenv("PL_SEED_WORKERS", raising=False)
    seed()
    expected = draw()
    seed()
    crash(0)
    assert draw() == expected
    assert os.environ["PL_GLOBAL_SEED"] == "5"
    assert "PL_SEED_WORKERS" not in os.environ


if __name__ == "__main__":
    parent_cuda = install_fake_cuda(pytest.MonkeyPatch())
    run(k=2, trainer={**QUICK, "strategy": "ddp_fork", "devices": 2})
    print(f"initialized: {parent_cuda.initialized}, state: {parent_cuda.state}")
