"""Real reports to write, and readers for what was written."""

import csv
import io
import warnings
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from lightning_evalkit import Evaluator

# A failed write is only a warning, which may come from the writing thread.
STRICT = pytest.mark.filterwarnings(
    "error::lightning_evalkit.EvalWarning", "error::pytest.PytestUnhandledThreadExceptionWarning"
)
ODD_NAMES = ["a/b", "x|y", "$5_$", "_bg_", "<b>b</b>", "two\nlines", "猫", "犬", "**[a](b)** &amp; `c`", ".."]


def sample(classes=3, rows=300, seed=0):
    """Probabilities and targets; higher classes are easier."""
    generator = torch.Generator().manual_seed(seed)
    target = torch.arange(rows) % classes
    logits = torch.randn(rows, classes, generator=generator, dtype=torch.float64)
    logits[torch.arange(rows), target] += 1 + 2 * target / classes
    return logits.softmax(1), target


def evaluate(preds, target, *, weights=None, ids=None, groups=None, **options):
    evaluator = Evaluator(**options)
    evaluator.update(preds, target, weights=weights, ids=ids, groups=groups)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return evaluator.compute()


def events(folder):
    """Tag -> step -> value. The loader stops at a wrong checksum."""
    found = {}
    for file in sorted(folder.rglob("events.out.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, {})[event.step] = value
    return found


def picture(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class _Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.rows, self.in_cell = [], False

    def handle_starttag(self, tag, attributes):
        assert not self.in_cell, f"a name became the element <{tag}>"
        if tag == "tr":
            self.rows.append([])
        self.in_cell = tag in ("td", "th")
        if self.in_cell:
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.in_cell = False

    def handle_data(self, text):
        if self.in_cell:
            self.rows[-1][-1] += text


def shown_rows(value):
    """A table as TensorBoard's Text tab renders it."""
    page = _Page()
    page.feed(plugin_util.markdown_to_safe_html(value.tensor.string_val[0]))
    return [dict(zip(page.rows[0], row, strict=True)) for row in page.rows[1:]]
