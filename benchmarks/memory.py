"""Peak memory of a stretch of code. On the CPU it reads Linux's own high-water mark."""

import ctypes
import gc
import re
from pathlib import Path

import torch


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def with_peak(function, device="cpu"):
    """The function's result, and the most bytes that it held beyond those held before."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return function(), torch.cuda.max_memory_allocated() - before
    if not Path("/proc/self/clear_refs").exists():
        return function(), float("nan")
    # Freed memory that the allocator still holds would hide new use.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    return function(), resident("VmHWM") - before
