"""What the view shows, read as a user would, and what it should show."""

import re

import numpy as np
from playwright.sync_api import expect
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

MARKUP = "<img src=x>"


def rows(view, label):
    """The cells of a table's body, as text."""
    table = view.get_by_role("table", name=re.compile(f"^{label}")).first
    expect(table).to_be_visible()
    return table.evaluate("t => [...t.tBodies[0].rows].map(row => [...row.cells].map(c => c.innerText.trim()))")


def value(view, metric):
    return view.locator(f".tile[data-metric='{metric}'] .value b")


def threshold(view):
    return float(view.locator(".threshold output").inner_text())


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
