"""Time and memory as the data grows, past max_score_bytes, and over many epochs; and the cost of intervals.

python -m benchmarks.scale [growth] [histograms] [segmentation] [epochs] [intervals]
"""

import math
import sys
import time
import warnings
from dataclasses import replace

import torch

from benchmarks.memory import resident, with_peak
from benchmarks.workloads import WORKLOADS
from lightning_evalkit import Evaluator

LARGE = ("classes-1000", "binary", "labels-527")


def evaluate(workload, data, evaluator):
    for batch in zip(*(part.split(workload.batch) for part in data), strict=True):
        evaluator.update(*batch)
    return evaluator.compute()


def best_seconds(workload, repeats=3, **options):
    data, times = workload.data(), []
    for _ in range(repeats):
        start = time.perf_counter()
        evaluate(workload, data, Evaluator(list(workload.metrics), **options))
        times.append(time.perf_counter() - start)
    return min(times)


def growth():
    for name in LARGE:
        small = WORKLOADS[name]
        times = [best_seconds(each, max_score_bytes=2**33) for each in (small, replace(small, rows=small.rows * 10))]
        allowed = 10 * math.log(small.rows * 10) / math.log(small.rows)
        print(
            f"{small.title}: 10 times the rows take {times[1] / times[0]:.1f} times as long; n log n is {allowed:.1f}"
        )


def histograms():
    for name, workload in WORKLOADS.items():
        if "auroc" in workload.metrics:
            data = workload.data()
            exact = evaluate(workload, data, Evaluator())["auroc"]
            approximate = evaluate(workload, data, Evaluator(max_score_bytes=data[0].nbytes // 4)).results["auroc"]
            error = abs(approximate.value - exact)
            print(f"{workload.title}: error {error:.1e}, guaranteed bound {approximate.error_bound:.1e}")
            assert error <= approximate.error_bound + 1e-12, name


def segmentation():
    def run():
        evaluator = Evaluator()
        for _ in range(191):
            target = torch.randint(20, (2, 512, 512))
            evaluator.update(torch.randn(2, 20, 512, 512).scatter_(1, target[:, None], 2.5, reduce="add"), target)
        return evaluator.compute()

    start = time.perf_counter()
    report, _ = with_peak(run)
    print(
        f"{report.num_rows * 20:,} scores in {time.perf_counter() - start:.0f} s, making them included. "
        "The whole process "
        f"peaked at {resident('VmHWM') / 1e9:.2f} GB. "
        f"AUROC {report['auroc']:.5f} +- {report.results['auroc'].error_bound:.1e}"
    )


def epochs():
    workload, evaluator, sizes = WORKLOADS["labels-527"], Evaluator(), []
    data = workload.data()
    for _ in range(100):
        evaluate(workload, data, evaluator)
        evaluator.reset()
        sizes.append(resident() / 1e6)
    print(f"{workload.title}: resident MB after epochs 5, 50 and 100: {sizes[4]:.0f}, {sizes[49]:.0f}, {sizes[99]:.0f}")


def intervals():
    for workload in (WORKLOADS[name] for name in ("classes-10", *LARGE)):
        counts = replace(workload, metrics=workload.metrics[:4])
        times = [best_seconds(each, 2, intervals=0.95) for each in (counts, workload)]
        print(f"{workload.title}, with intervals: count metrics {times[0]:.2f} s, with AUROC {times[1]:.2f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (segmentation, growth, histograms, epochs, intervals)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
