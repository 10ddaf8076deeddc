"""All updates and the compute, beside torchmetrics, torcheval and scikit-learn, each in its own process.

python -m benchmarks.peers [WORKLOAD ...] [--device cuda] [--threads N]
"""

import argparse
import json
import logging
import subprocess
import sys
import time
import warnings
from statistics import median

import torch

from benchmarks.libraries import LIBRARIES
from benchmarks.memory import with_peak
from benchmarks.workloads import WORKLOADS

PEERS = ("torchmetrics", "torcheval", "sklearn")
# scikit-learn is the reference. The other two count in float32.
TOLERANCES = {"sklearn": 1e-12, "torchmetrics": 1e-4, "torcheval": 1e-4}


def measure(library, workload, device):
    """The median of up to 15 runs, as many as fit in a few seconds, after one on a few batches."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    scores, target = (part.to(device) for part in workload.data())
    batches = list(zip(scores.split(workload.batch), target.split(workload.batch), strict=True))
    run = LIBRARIES[library]
    run(workload, batches[: max(len(batches) // 8, 1)] if library != "sklearn" or workload.columns < 500 else batches)
    start = time.perf_counter()
    values, peak = with_peak(lambda: run(workload, batches), device)
    times = [first] if (first := time.perf_counter() - start) > 10 else []
    while sum(times) < 10 and (len(times) < 3 or (len(times) < 15 and sum(times) < 3)):
        start = time.perf_counter()
        run(workload, batches)
        times.append(time.perf_counter() - start)
    return {"seconds": median(times), "peak": peak / scores.nbytes, "values": values}


def in_own_process(library, name, arguments):
    command = [sys.executable, "-m", "benchmarks.peers", name, "--one", library]
    command += ["--device", arguments.device, "--threads", str(arguments.threads)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def row(name, arguments):
    results = {library: in_own_process(library, name, arguments) for library in LIBRARIES}
    ours = results["ours"]
    for peer in PEERS:
        for metric, value in results[peer]["values"].items():
            if not abs(value - ours["values"][metric]) <= TOLERANCES[peer]:
                sys.exit(f"{name}: {metric} is {ours['values'][metric]} here but {value} in {peer}")
    times = [
        f"{results[library]['seconds'] * 1000:,.{int(results[library]['seconds'] < 0.1)}f}" for library in LIBRARIES
    ]
    speedup = min(results[peer]["seconds"] for peer in PEERS) / ours["seconds"]
    leanest = min(results[peer]["peak"] for peer in PEERS)
    return [WORKLOADS[name].title, *times, f"{speedup:.1f}x", f"{ours['peak']:.2f}", f"{leanest:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--one", choices=LIBRARIES, help="measure this library alone, in this process")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(WORKLOADS)}")
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("this torch finds no CUDA device")
    torch.set_num_threads(arguments.threads)
    if not arguments.one:
        print("Times in ms; peak extra memory in multiples of the scores' size. Values are checked to agree.\n")
        titles = ["workload", *LIBRARIES, "speed-up", "our memory", "leanest peer's"]
        print("| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")
    for name in arguments.workloads or WORKLOADS:
        if arguments.one:
            print(json.dumps(measure(arguments.one, WORKLOADS[name], arguments.device)))
        else:
            print("| " + " | ".join(row(name, arguments)) + " |", flush=True)


if __name__ == "__main__":
    main()
