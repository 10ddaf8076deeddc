"""The size of an epoch's record, and how soon the Evaluation tab shows a run of 200 epochs, or a sweep of 100 runs.

Run from the repository's root, with chromium on PATH: python -m benchmarks.dashboard
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from lightning_evalkit.dashboard.origin import Origin
from lightning_evalkit.dashboard.record import record_summary
from lightning_evalkit.report.text import table
from tests.dashboard.driving import open_view, running_browser, tensorboard, wait_for_records, write
from tests.dashboard.samples import evaluate, multiclass

SAMPLES, EPOCHS, REPEATS = 50_000, 200, 5
SWEEP_RUNS, SWEEP_EPOCHS = 100, 50
SERVERS = {"default": [], "--load_fast=false": ["--load_fast=false"]}


def record(report, epoch=0, origin=None):
    return record_summary(report, stage="val", loader=None, epoch=epoch, origin=origin)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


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
                wait_for_records(address, EPOCHS)
                row.append(f"{statistics.median(time_to_show(browser, address) for _ in range(REPEATS)):.2f} s")
    return row


# The seconds from a click on the element until the page is loaded and painted again.
CLICK = """async element => {
    const start = performance.now();
    element.click();
    do await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    while (document.querySelector("main").ariaBusy === "true");
    return (performance.now() - start) / 1000;
}"""


def measure_sweep(browser):
    reports = [evaluate(*multiclass(10, 2000, seed=seed), intervals=0.95) for seed in range(7)]
    with tempfile.TemporaryDirectory() as logs:
        for run in range(SWEEP_RUNS):
            first = Origin(hyperparameters={f"option_{index}": run % (index + 1) for index in range(10)})
            epochs = range(SWEEP_EPOCHS)
            records = ((epoch, record(reports[(run + epoch) % 7], epoch, None if epoch else first)) for epoch in epochs)
            write(Path(logs, f"version_{run}"), records)
        with tensorboard(logs) as address:
            wait_for_records(address, SWEEP_RUNS * SWEEP_EPOCHS)
            times = {"shown": [time_to_show(browser, address) for _ in range(REPEATS)]}
            page = open_view(browser.new_page(), address)
            targets = {
                "sort": page.locator("#runs th button").nth(3),
                "tick a run": page.locator("#runs [type=checkbox]").nth(50),
                "Best or Last": page.locator("aside [aria-label='Which epoch'] [aria-pressed=false]"),
            }
            times |= {name: [target.evaluate(CLICK) for _ in range(REPEATS)] for name, target in targets.items()}
    return [list(times), [f"{statistics.median(taken):.2f} s" for taken in times.values()]]


if __name__ == "__main__":
    with running_browser() as browser:
        head = ["classes", "record", "with weights", "time to write", *(f"shown, {name}" for name in SERVERS)]
        print(table([head, *(measure(classes, browser) for classes in (10, 1000))]))
        print(f"\n{SWEEP_RUNS} runs of {SWEEP_EPOCHS} epochs\n{table(measure_sweep(browser))}")
