"""Event files, a real TensorBoard and real browsers, for the tab's tests and its benchmark."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# The path of a Firefox, if the main tests are to run there too.
FIREFOX = os.environ.get("FIREFOX")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def write(folder, records):
    """Adds an event file of `(step, summary)` pairs to a run."""
    writer = EventFileWriter(str(folder))
    for step, summary in records:
        writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
    writer.close()


@contextmanager
def tensorboard(logdir, *flags):
    """Yields the address of a TensorBoard on a free local port."""
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", "--port=0"]
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        with log.open("w") as output:
            server = subprocess.Popen([*command, *flags], stderr=output, start_new_session=True)
        try:
            deadline = time.monotonic() + 120
            while not (address := re.search(r"(http://127\.0\.0\.1:\d+)/", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"TensorBoard did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield address[1]
        finally:
            # The group holds the data server too.
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def count_records(logdir):
    events = (event for file in Path(logdir).rglob("*tfevents*") for event in LegacyEventFileLoader(str(file)).Load())
    return sum(value.tag.startswith("evalkit/") for event in events for value in event.summary.value)


def wait_for_records(address, count):
    """TensorBoard answers before it has read all logs."""
    deadline = time.monotonic() + 300
    while len(json.load(urlopen(f"{address}/data/plugin/evalkit/index"))["headers"]) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"TensorBoard did not read {count} records.")
        time.sleep(0.1)


@contextmanager
def running_browser(name="chromium"):
    with sync_playwright() as playwright:
        if name == "firefox":
            # This channel drives an installed Firefox, and not Playwright's own build.
            browser = playwright.firefox.launch(channel="moz-firefox", executable_path=FIREFOX)
        else:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


def open_view(page, address, **choices):
    """The tab's page alone, with these choices in its address. TensorBoard's own frame takes seconds to load."""
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in choices.items()}
    parts = "&".join(f"p.evalkit.{name}={quote(value, safe='')}" for name, value in values.items())
    page.goto(f"{address}/data/plugin_entry.html?name=evalkit#{parts}")
    return page


def open_tab(page, address):
    """Clicks the tab as a user would, and returns its frame."""
    page.goto(address)
    page.get_by_role("tab", name="Evaluation").click()
    return page.frame_locator("iframe[src*='name=evalkit']")
