"""All that has to be seen on a real GPU, as one table and within 8 minutes. It installs and downloads nothing.

python -m benchmarks.gpu [--device cpu]

On the CPU it rehearses the same steps, with a tenth of the data. Each step has a process and a time limit of its own,
so that one that fails or hangs costs only its row.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.libraries import LIBRARIES
from benchmarks.resnet import resnet50
from benchmarks.workloads import WORKLOADS

# The project's settings and conftest.py need plugins that may not be installed.
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", "-c", os.devnull, "--rootdir=."]
RUNS = "tests/gpu/test_runs.py"
# With the seconds that each may take, as long as there is time left.
TESTS = {
    "values equal the CPU's and scikit-learn's": (["tests/gpu/test_ranking.py"], 90),
    "no waiting; full memory": ([RUNS, "-k", "test_updates"], 90),
    "one rank, on NCCL (gloo on the CPU)": ([RUNS, "-k", "test_one_rank"], 120),
    "a bf16 Trainer with torch.compile": ([RUNS, "-k", "test_bf16"], 240),
}
BENCHMARK_SECONDS = 120
TOTAL_SECONDS = 460
PEERS = ("torchmetrics", "torcheval")
MIN_SPEED_UP = 3
MAX_SHARE_OF_RESNET = 0.02
# The peers count in float32.
TOLERANCE = 1e-4


def best_seconds(functions, device, repeats):
    """They take turns, after one turn to warm up. Also returns their results."""
    times = {name: [] for name in functions}
    results = {}
    for _ in range(repeats + 1):
        for name, function in functions.items():
            wait_for(device)
            start = time.perf_counter()
            results[name] = function()
            wait_for(device)
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds[1:]) for name, seconds in times.items()}, results


def wait_for(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def resnet_seconds_per_image(device):
    """The forward pass alone, in bf16 and channels-last, which is the hardest yardstick."""
    on_gpu = device.type == "cuda"
    batch_size, num_batches = (256, 4) if on_gpu else (2, 1)
    torch.backends.cudnn.benchmark = True
    model = resnet50().eval().to(device, memory_format=torch.channels_last)
    images = torch.randn(batch_size, 3, 224, 224).to(device, memory_format=torch.channels_last)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        seconds, _ = best_seconds({"resnet": lambda: [model(images) for _ in range(num_batches)]}, device, 3)
    return seconds["resnet"] / (batch_size * num_batches)


def benchmark_rows(device):
    warnings.simplefilter("ignore")
    workload = WORKLOADS["classes-1000"]
    if device.type == "cpu":
        workload = replace(workload, rows=workload.rows // 10)
    scores, target = workload.data()
    # The libraries differ on a class without samples.
    target[: workload.columns] = torch.arange(workload.columns)
    batches = list(zip(scores.to(device).split(workload.batch), target.to(device).split(workload.batch), strict=True))
    peers = [peer for peer in PEERS if find_spec(peer)]
    runs = {name: lambda name=name: LIBRARIES[name](workload, batches) for name in ("ours", *peers)}
    seconds, values = best_seconds(runs, device, 3)

    size = f"{workload.rows:,} x {workload.columns:,}"
    rows = [(f"{size}: {name}", f"{seconds[name] * 1000:,.0f} ms", "", "") for name in runs]
    gap = max(abs(value - values["ours"][metric]) for peer in peers for metric, value in values[peer].items())
    rows.append(("largest difference from a peer", f"{gap:.1e}", f"under {TOLERANCE}", verdict(gap < TOLERANCE)))
    speed_up = min(seconds[peer] for peer in peers) / seconds["ours"]
    rows.append(("beside the fastest peer", f"{speed_up:.1f}x", f"{MIN_SPEED_UP}x", verdict(speed_up >= MIN_SPEED_UP)))
    share = seconds["ours"] / (workload.rows * resnet_seconds_per_image(device))
    is_small = share < MAX_SHARE_OF_RESNET
    rows.append(("of a ResNet-50 validation", f"{share:.2%}", f"under {MAX_SHARE_OF_RESNET:.0%}", verdict(is_small)))
    return rows


def verdict(is_met):
    return "ok" if is_met else "FAILED"


def run_step(arguments, device, limit):
    """Whether it succeeded, and the last line of its output. All output of a failed step is printed."""
    root = Path(__file__).parents[1]
    stand_ins = None if find_spec("google_crc32c") else str(root / "benchmarks" / "stand_ins")
    paths = os.pathsep.join(filter(None, [str(root), stand_ins, os.environ.get("PYTHONPATH")]))
    environment = {
        **os.environ,
        "PYTHONPATH": paths,
        "EVALKIT_TEST_DEVICE": device,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, *arguments]
    try:
        result = subprocess.run(
            command, cwd=root, env=environment, capture_output=True, text=True, timeout=limit, check=False
        )
    except subprocess.TimeoutExpired:
        return False, f"stopped after {limit} s"
    if result.returncode:
        print(result.stdout, result.stderr, sep="\n", file=sys.stderr)
    lines = result.stdout.strip().splitlines()
    return result.returncode == 0, lines[-1] if lines else "no output"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only-benchmark", action="store_true", help="in this process, as JSON")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("this torch finds no CUDA device. To rehearse on the CPU, run: make test-gpu DEVICE=cpu")
    if arguments.only_benchmark:
        print(json.dumps(benchmark_rows(torch.device(device))))
        return

    start = time.perf_counter()
    print("Running: the benchmark", file=sys.stderr)
    benchmark = ["-m", "benchmarks.gpu", "--device", device, "--only-benchmark"]
    passed, output = run_step(benchmark, device, BENCHMARK_SECONDS)
    rows = json.loads(output) if passed else [("the benchmark", output, "", verdict(False))]
    for title, (selection, limit) in TESTS.items():
        print(f"Running: {title}", file=sys.stderr)
        time_left = max(1, round(start + TOTAL_SECONDS - time.perf_counter()))
        passed, summary = run_step([*PYTEST, *selection], device, min(limit, time_left))
        rows.append((title, summary, "all pass", verdict(passed)))

    name = (
        torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU, which says nothing about a GPU"
    )
    print(f"\n{name}; torch {torch.__version__}; {time.perf_counter() - start:.0f} s\n")
    for row in [("check", "result", "target", "verdict"), ("---",) * 4, *rows]:
        print(f"| {' | '.join(row)} |")
    sys.exit(any(row[3] == verdict(False) for row in rows))


if __name__ == "__main__":
    main()
