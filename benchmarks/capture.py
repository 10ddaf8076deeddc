"""How much slower a validation step is when its loss is watched: `python benchmarks/capture.py`.

The noise between two runs of a step is larger than the cost that we look for. So watched and plain steps
alternate, and the figure is the median of their differences.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

from lightning_evalkit.lightning.predictions.losses.torch_losses import LossCapture


def conv(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def encoder(width, layers):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), layers)


def workloads():
    """Name, model, input, and the shape and range of the target."""
    tiny = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    yield "MLP 64-64-10, batch 32", tiny, torch.randn(32, 64), (32,), 10
    mlp = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    yield "MLP 784-512-512-10, batch 256", mlp, torch.randn(256, 784), (256,), 10
    cnn = nn.Sequential(conv(3, 32), conv(32, 64, 2), conv(64, 64, 2), nn.Flatten(), nn.Linear(4096, 10))
    yield "CNN on 32 x 32, batch 64", cnn, torch.randn(64, 3, 32, 32), (64,), 10
    text = nn.Sequential(encoder(128, 2), nn.Flatten(), nn.Linear(64 * 128, 10))
    yield "Transformer, 64 tokens, batch 32", text, torch.randn(32, 64, 128), (32,), 10
    pixels = nn.Sequential(conv(3, 64), conv(64, 64), conv(64, 64), nn.Conv2d(64, 21, 1))
    yield "Segmentation, 21 x 128 x 128, batch 2", pixels, torch.randn(2, 3, 128, 128), (2, 128, 128), 21
    tokens = nn.Sequential(encoder(256, 4), nn.Flatten(0, 1), nn.Linear(256, 32000))
    yield "Language model, 512 x 32,000 scores", tokens, torch.randn(4, 128, 256), (512,), 32000


def measure(model, x, y, seconds):
    """The plain step's time, and the time that watching adds."""
    capture = LossCapture()

    def plain():
        F.cross_entropy(model(x), y)

    def watched():
        capture.start()
        plain()
        capture.stop()
        capture.take()

    def timed(step):
        start = time.perf_counter()
        step()
        if x.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for _ in range(4):
        timed(watched)
    times, extras, end = [], [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        first, second, third, fourth = map(timed, (plain, watched, watched, plain))
        times.append((first + fourth) / 2)
        extras.append((second + third) / 2 - times[-1])
    return statistics.median(times), statistics.median(extras)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=10, help="per workload")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(f"torch {torch.__version__}, {args.device}, {args.threads} thread(s)")
    print(f"{'workload':40}{'step, ms':>10}{'added, ms':>11}{'slower':>9}")
    for name, model, x, shape, classes in workloads():
        model, x, y = (part.to(args.device) for part in (model.eval(), x, torch.randint(classes, shape)))
        with torch.inference_mode():
            step, extra = measure(model, x, y, args.seconds)
        print(f"{name:40}{step * 1e3:10.3f}{extra * 1e3:11.3f}{extra / step:9.1%}", flush=True)


if __name__ == "__main__":
    main()
