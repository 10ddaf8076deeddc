"""The threshold: typed, dragged or tuned, and what a user gets who copies it."""

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from sklearn.metrics import precision_recall_curve

from lightning_evalkit import Report
from tests.dashboard.reading import assert_readout, in_both_browsers, rows, threshold, type_threshold
from tests.dashboard.samples import evaluate, multiclass, yes_or_no

# Presses the arrow key until the slider's end, and gives the threshold, tp and fp of each stop.
VISIT_ALL = """slider => {
    const read = () => ["output", "[data-name=tp]", "[data-name=fp]"]
        .map(part => document.querySelector(`#curves ${part}`).textContent.replaceAll(",", ""));
    const stops = [read()];
    for (;;) {
        slider.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowRight" }));
        if (String(read()) === String(stops.at(-1))) return stops;
        stops.push(read());
    }
}"""


def all_stops(page):
    page.get_by_role("slider").press("Home")
    return page.get_by_role("slider").evaluate(VISIT_ALL)


def predicted_at(text, logits, probabilities):
    if text.startswith("logit "):
        return logits >= float(text.removeprefix("logit ").replace("∞", "inf"))
    return probabilities >= float(text)


@pytest.mark.parametrize("scale", [1, 25])
def test_a_copied_threshold_gives_the_shown_counts_in_float32(page, show, scale, tmp_path):
    scores, target = yes_or_no(400)
    logits = scale * scores.logit().float()
    evaluate(logits, target).save(tmp_path / "report.json")
    show(Report.load(tmp_path / "report.json"))
    stops = all_stops(page)
    assert len({text for text, *_ in stops}) == len(stops)
    # The score of every positive is a stop, also past 30, where its probability is 1.
    assert {int(tp) for _, tp, _ in stops} == set(range(int(target.sum()) + 1))
    assert scale == 1 or (logits > 40).sum() > 10
    for text, tp, fp in stops:
        predicted = predicted_at(text, logits, torch.sigmoid(logits))
        assert (int(tp), int(fp)) == (predicted[target == 1].sum(), predicted[target == 0].sum()), text


def test_the_same_for_a_softmax(page, show):
    logits, target = multiclass(3, 150)
    logits *= 12
    show(evaluate(logits, target))
    page.get_by_label("Class", exact=True).select_option(label="0")
    log_odds = logits[:, 0].double() - logits[:, 1:].double().logsumexp(1)
    stops = all_stops(page)
    assert {int(tp) for _, tp, _ in stops} == set(range(51))
    for text, tp, fp in stops:
        predicted = predicted_at(text, log_odds, logits.softmax(1)[:, 0])
        assert (int(tp), int(fp)) == (predicted[target == 0].sum(), predicted[target != 0].sum()), text


def test_a_typed_threshold_counts_the_scores_that_equal_it(page, show):
    scores, target = yes_or_no(400)
    logits = (4 * scores.logit()).round().float()
    votes = ((200 * scores).round() / 200).float()
    typed_logits = ["logit 8", "logit 2", "logit -3", "logit 2.5"]
    for given, probabilities, texts in ((logits, logits.sigmoid(), typed_logits), (votes, votes, ["0.715", "0.505"])):
        show(evaluate(given, target))
        for text in texts:
            type_threshold(page, text)
            predicted = predicted_at(text, logits, probabilities)
            counts = [str(int(predicted[target == truth].sum())) for truth in (1, 0)]
            assert rows(page, "At this threshold")[0][:2] == counts, text


@in_both_browsers
def test_typed_thresholds_and_goals_and_the_matrix_follows(page, show):
    scores, target = yes_or_no(600)
    scores = torch.sigmoid(3 * scores.logit() + 5)
    show(evaluate(scores, target))
    expect(page.locator("#confusion")).to_contain_text("At threshold 0.50")
    precision, recall, _ = precision_recall_curve(target, scores)
    goals = {
        "precision 0.9": (5, recall[precision >= 0.9].max()),
        "Sensitivity >= 95%": (4, precision[recall >= 0.95].max()),
    }
    for text, (column, expected) in goals.items():
        type_threshold(page, text)
        assert rows(page, "At this threshold")[0][column] == f"{expected:.4f}"
        assert_readout(page, scores, target == 1)
        tp, fp, fn, tn, *_ = rows(page, "At this threshold")[0]
        assert rows(page, "Confusion matrix") == [["0", tn, fp], ["1", fn, tp]]
        expect(page.locator("#confusion")).to_contain_text(f"At threshold {threshold(page)}")

    for typed in (0.9973, 0.99995, 0.12345):
        type_threshold(page, str(typed))
        assert_readout(page, scores, target == 1)
        assert threshold(page) == pytest.approx(typed, abs=0.01 if typed < 0.99 else 2e-4)
        expect(page.locator(".remarks .hint")).to_have_count(int(threshold(page) != typed))
    for text in ("1.5", "precision <= 0.9", "auroc 0.9", "logit"):
        type_threshold(page, text)
        expect(page.locator(".remarks")).to_contain_text("is no threshold")

    slider = page.get_by_role("slider")
    last = int(slider.get_attribute("max"))
    dragged = []
    for position in (last - 30, last - 20, last - 10):
        slider.fill(str(position))
        dragged.append(threshold(page))
        assert_readout(page, scores, target == 1)
    assert (np.diff([0.99, *dragged, 1]) > 0).all()


@pytest.mark.parametrize("labels", [(), (3,)])
def test_tuned_is_the_tuned_threshold(page, show, labels):
    scores, target = yes_or_no(20_000, *labels)
    logits = scores.logit().float()
    report = evaluate(logits, target, tune_threshold="precision>=0.9", task="multilabel" if labels else "binary")
    show(report)
    if not labels:
        in_heading = float(page.locator("#heading").inner_text().split()[-1])
        assert report.tuned_threshold - 2e-6 < in_heading < report.tuned_threshold
    page.get_by_role("button", name="Tuned", exact=True).click()
    for index, tuned in enumerate(np.atleast_1d(report.tuned_threshold)):
        if labels:
            page.get_by_label("Class", exact=True).select_option(index=index)
        assert threshold(page) == pytest.approx(tuned, abs=1e-6)
        column, truth = (values.reshape(20_000, -1)[:, index] for values in (logits, target))
        assert_readout(page, torch.sigmoid(column), truth == 1)
        assert float(rows(page, "At this threshold")[0][4]) >= 0.9
