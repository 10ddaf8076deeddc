"""What the view shows, read as a user would, and what it should show."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from tests.dashboard.driving import FIREFOX

MARKUP = "<img src=x>"

in_both_browsers = pytest.mark.parametrize(
    "browser", ["chromium", "firefox"] if FIREFOX else ["chromium"], indirect=True
)


def rows(view, label):
    """The cells of a table's body, as text."""
    table = view.get_by_role("table", name=re.compile(f"^{label}")).first
    expect(table).to_be_visible()
    return table.evaluate("t => [...t.tBodies[0].rows].map(row => [...row.cells].map(c => c.innerText.trim()))")


def value(view, metric):
    return view.locator(f".tile[data-metric='{metric}'] .value b")


def threshold(view):
    return float(view.locator(".threshold output").inner_text())


def type_threshold(view, text):
    box = view.get_by_label("Type a number or a goal")
    box.fill(text)
    box.press("Enter")


def saved_file(page, label):
    """The bytes that the button "Save <label>" downloads."""
    with page.expect_download() as download:
        page.get_by_role("button", name=f"Save {label}").click()
    return Path(download.value.path()).read_bytes()


def saved_rows(page, title):
    """The rows of a saved CSV file, each as a dict."""
    return list(csv.DictReader(io.StringIO(saved_file(page, f"{title} as CSV").decode("utf-8-sig"), newline="")))


def assert_readout(view, scores, truth, weights=None):
    """The counts and rates under the slider are scikit-learn's at the threshold on show."""
    predicted = np.asarray(scores) >= threshold(view)
    tn, fp, fn, tp = confusion_matrix(truth, predicted, labels=[False, True], sample_weight=weights).ravel()
    rates = precision_recall_fscore_support(
        truth, predicted, average="binary", sample_weight=weights, zero_division=np.nan
    )[:3]
    (shown,) = rows(view, "At this threshold")
    counts = [float(cell.replace(",", "")) for cell in shown[:4]]
    np.testing.assert_allclose(counts, [tp, fp, fn, tn], rtol=0, atol=0.005)
    shown_rates = [float(cell.replace("–", "nan")) for cell in shown[4:]]
    np.testing.assert_allclose(shown_rates, rates, rtol=0, atol=0.0000501)
