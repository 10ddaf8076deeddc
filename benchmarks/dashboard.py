"""The size of an epoch's record, and how soon the Evaluation tab shows a run of 200 epochs.

Run from the repository's root, with chromium on PATH: python -m benchmarks.dashboard
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import torch

from lightning_evalkit.dashboard.record import record_summary
from lightning_evalkit.report.text import table
from tests.dashboard.driving import running_browser, tensorboard, write
from tests.dashboard.samples import evaluate, multiclass

SAMPLES, EPOCHS, REPEATS = 50_000, 200, 5
SERVERS = {"default": [], "--load_fast=false": ["--load_fast=false"]}


def record(report, epoch=0):
    return record_summary(report, stage="val", loader=None, epoch=epoch)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def wait_until_read(address):
    while len(json.load(urlopen(f"{address}/data/plugin/evalkit/index"))) < EPOCHS:
        time.sleep(0.2)


def time_to_show(browser, address):
    """From asking for the tab's page to painted curves and tables, in a browser with an empty cache."""
    page = browser.new_page()

    def show():
        page.goto(f"{address}/data/plugin_entry.html?name=evalkit", wait_until="commit")
        page.wait_for_function(
            "() => document.querySelector('#curves .marker') && document.querySelector('#classes td')"
        )
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    taken = seconds(show)
    page.close()
    return taken


def measure(classes, browser):
    data = multiclass(classes, SAMPLES)
    report, weighted = evaluate(*data), evaluate(*data, weights=torch.rand(SAMPLES, dtype=torch.float64))
    row = [f"{classes:,}", *(f"{record(one).ByteSize() / 1000:.0f} KB" for one in (report, weighted))]
    row.append(f"{statistics.median(seconds(lambda: record(report)) for _ in range(REPEATS)) * 1000:.0f} ms")
    with tempfile.TemporaryDirectory() as logs:
        write(Path(logs, "run"), ((epoch, record(report, epoch)) for epoch in range(EPOCHS)))
        for flags in SERVERS.values():
            with tensorboard(logs, *flags) as address:
                wait_until_read(address)
                row.append(f"{statistics.median(time_to_show(browser, address) for _ in range(REPEATS)):.2f} s")
    return row


if __name__ == "__main__":
    with running_browser() as browser:
        head = ["classes", "record", "with weights", "time to write", *(f"shown, {name}" for name in SERVERS)]
        print(table([head, *(measure(classes, browser) for classes in (10, 1000))]))
