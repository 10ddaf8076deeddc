"""The view on every kind of report, through `save_html`."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

from tests.dashboard.reading import MARKUP, assert_readout, rows, threshold, value
from tests.dashboard.samples import evaluate, multiclass, yes_or_no


def test_binary_with_weights_by_keyboard_and_pointer(page, show):
    scores, target = yes_or_no(5000)
    weights = torch.linspace(0.1, 2, 5000, dtype=torch.float64)
    report = evaluate(scores, target, weights=weights, threshold=0.375)
    show(report)
    assert threshold(page) == 0.375
    assert_readout(page, scores, target == 1, weights)
    assert rows(page, "At this threshold")[0][4:] == [f"{report[m]:.4f}" for m in ("precision", "recall", "f1")]

    page.get_by_role("button", name="Save Reliability curve as CSV").press("Tab")
    expect(page.get_by_role("slider")).to_be_focused()
    seen = []
    for _ in range(6):
        page.keyboard.press("ArrowRight")
        seen.append(threshold(page))
        assert_readout(page, scores, target == 1, weights)
    assert (np.diff([0.375, *seen]) > 0).all()
    for key, end in (("End", 1), ("Home", 0)):
        page.keyboard.press(key)
        assert threshold(page) == end
        assert_readout(page, scores, target == 1, weights)

    page.get_by_role("img", name="ROC curve").hover(position={"x": 150, "y": 70})
    hovered, recall = page.locator(".tooltip dd").all_inner_texts()[:2]
    page.get_by_role("img", name="ROC curve").click(position={"x": 150, "y": 70})
    assert (threshold(page), rows(page, "At this threshold")[0][5]) == (float(hovered), recall)
    assert_readout(page, scores, target == 1, weights)


def test_names_stay_text_and_tables_sort(page, show):
    names = [MARKUP, "</script><b>x", "__proto__", "a\nb 犬 {0}"]
    logits, target = multiclass(4, 400, 1.5)
    logits[:, 0] -= 30
    sites = [MARKUP if index < 150 else "B" for index in range(400)]
    ids = torch.arange(400) + 2**60
    report = evaluate(logits, target, class_names=names, ids=ids, groups={MARKUP: sites}, intervals=0.9)
    show(report)
    expect(page.locator("main img")).to_have_count(0)
    assert report.findings
    lines = report.findings + list(report.notes.values())
    assert page.locator(".findings li > :last-child").all_text_contents() == lines
    assert rows(page, "mistakes")[0][0] == str(report.mistakes[0].id)
    for name, samples, accuracy, *_ in rows(page, "slices by"):
        part = report.slice(MARKUP, name)
        low, high = part.interval("accuracy")
        assert (int(samples), accuracy) == (part.num_samples, f"{part['accuracy']:.4f}\n{low:.4f} – {high:.4f}")

    f1 = page.locator("#classes").get_by_role("button", name=re.compile("^f1"))
    column = page.locator("#classes th").all_inner_texts().index("f1")
    ascending = sorted((score, name) for name, score in report.per_class("f1").items())
    cells = {name: "{:.4f}\n{:.4f} – {:.4f}".format(score, *report.interval("f1", name)) for score, name in ascending}
    for expected in (ascending, ascending[::-1]):
        f1.press("Enter")
        assert [(r[column], r[0]) for r in rows(page, "classes")] == [
            (cells[n], n.replace("\n", " ")) for _, n in expected
        ]
    expect(f1).to_be_focused()

    for button, axis in (("% of true", 1), ("% of predicted", 0)):
        page.get_by_role("button", name=button).click()
        shown = [[float(cell.rstrip("%")) for cell in row[1:]] for row in rows(page, "Confusion matrix")]
        counts = report.confusion_matrix
        np.testing.assert_allclose(shown, 100 * counts / counts.sum(axis, keepdims=True).clip(1), atol=0.0501)

    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_thousand_classes(page, show):
    logits, target = multiclass(1000, 6000, 4)
    logits[target == 700, 31] += 20
    report = evaluate(logits, target, class_names=[f"c{index}" for index in range(1000)])
    counts = report.confusion_matrix
    show(report)

    def shown_rows():
        columns = [int(name[1:]) for name in page.locator(".matrix thead th").all_inner_texts()[:-1]]
        found = rows(page, "Confusion matrix")
        for name, *cells in found:
            row = counts[int(name[1:])]
            assert list(map(int, cells)) == [*row[columns], row.sum() - row[columns].sum()]
        return [row[0] for row in found]

    assert shown_rows()[:2] == ["c700", "c31"]
    assert rows(page, "confusions")[0] == ["c700", "c31", "6", "100%"]
    page.get_by_role("img", name="Map of the whole matrix").click(position={"x": 20, "y": 100})
    assert "c500" in shown_rows()

    page.locator("#classes").get_by_role("button", name="Next page").click()
    expect(page.locator("#classes .range")).to_have_text("13–24 of 1,000")
    page.locator("#classes").get_by_role("searchbox").fill("C987")
    page.locator("#classes").get_by_role("button", name="c987").click()
    assert shown_rows()[0] == "c987"
    confused = [(f"c{i}", f"c{j}") for i, j in np.argwhere(counts) if i != j and 987 in (i, j)]
    assert {tuple(row[:2]) for row in rows(page, "confusions")} == set(confused)
    page.get_by_role("slider").press("Home")
    assert_readout(page, logits.softmax(1)[:, 987], target == 987)


def test_multilabel_with_a_threshold_for_each_label(page, show):
    scores, target = yes_or_no(300, 3)
    target[:, 2] = 0
    report = evaluate(scores, target, task="multilabel", threshold=[0.333, 0.6, 0.5], class_names=list("abc"))
    show(report)
    expected = [[str(n) for n in cells.ravel()[[3, 1, 2, 0]]] for cells in report.confusion_matrix]
    assert [row[1:5] for row in rows(page, "label confusion")] == expected
    assert [row[5] for row in rows(page, "label confusion")] == ["0.333", "0.60", "0.50"]
    for index, level in enumerate([0.333, 0.6, 0.5]):
        page.get_by_label("Class", exact=True).select_option(index=index)
        assert threshold(page) == level
        assert_readout(page, scores[:, index], target[:, index] == 1)
        page.get_by_role("slider").press("PageUp")  # It must not carry over to the next label.
        assert threshold(page) > level
    expect(page.locator("#curves")).to_contain_text("needs positives and negatives")


def test_reliability_is_the_reports(page, show):
    report = evaluate(*multiclass(3, 600), metrics=["auroc", "calibration_error"])
    show(report)
    page.get_by_label("Class", exact=True).select_option(label="1")
    for button, bins in (("This class", report.curves["1"].reliability()), ("Overall", report.reliability)):
        page.get_by_role("button", name=button).click()
        dots = page.get_by_role("img", name="Reliability curve").locator(".dot")
        expect(dots).to_have_count(len(bins.count))
        dots.last.hover()
        expected = [f"{bins.predicted[-1]:.2f}", f"{bins.observed[-1]:.4f}", f"{bins.count[-1]:.0f}"]
        expect(page.locator(".tooltip dd")).to_have_text(expected)


def test_reports_that_lack_parts(page, show):
    target = torch.arange(2000) * 16
    show(evaluate(target, target, task="multiclass", num_classes=32_000))
    expect(page.locator("#curves")).to_contain_text("the model gave labels")
    expect(page.locator("#confusion")).to_contain_text("no confusion matrix")
    expect(page.locator("#classes .range")).to_have_text("1–12 of 32,000")

    show(evaluate(*multiclass(3, 30), metrics=["f1", "auroc"], average=None))
    expect(page.locator(".tile")).to_have_count(0)
    expect(page.locator("#classes th")).to_have_text(["class", "f1", "auroc", "support"])

    show(evaluate(torch.tensor([0.2, 0.9]), torch.tensor([1, 1]), task="binary"))
    expect(value(page, "auroc")).to_have_text("–")


def test_folded_scores_show_their_bound_and_exact_counts(page, show):
    scores, target = yes_or_no(200_000)
    folded = evaluate(scores, target, metrics=["auroc"], max_score_bytes=2**19)
    show(folded)
    bound = page.locator("[data-metric='auroc'] .interval").inner_text().removeprefix("error at most ")
    assert float(bound) == pytest.approx(folded.results["auroc"].error_bound, rel=0.06)
    for key in ("PageUp", "ArrowRight", "ArrowRight", "PageUp"):
        page.get_by_role("slider").press(key)
        assert_readout(page, scores, target == 1)
