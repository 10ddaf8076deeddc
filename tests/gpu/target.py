"""The device that the tests in this folder run on: CUDA, unless EVALKIT_TEST_DEVICE names another."""

import os

import pytest
import torch

DEVICE = torch.device(os.environ.get("EVALKIT_TEST_DEVICE", "cuda"))
IS_CUDA = DEVICE.type == "cuda"
needs_device = pytest.mark.skipif(IS_CUDA and not torch.cuda.is_available(), reason="needs CUDA")
