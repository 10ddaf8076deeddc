"""The temperature, the decision curve, and metrics that are best at one value, in the saved page."""

import numpy as np
import pytest
from playwright.sync_api import expect

from lightning_evalkit.dashboard.record import read_content, read_header, record_summary
from tests.dashboard.reading import rows, threshold
from tests.dashboard.samples import evaluate, yes_or_no


def test_the_page_and_the_record(page, tmp_path):
    scores, target = yes_or_no(3000)
    # The three sites have slopes near 0.5, 1 and 2.
    logits = scores.logit().numpy() * np.repeat([4, 2, 1], 1000)
    metrics = ["calibration_slope", "net_benefit"]
    groups = {"site": np.repeat(["a", "b", "c"], 1000)}
    report = evaluate(
        logits, target, groups=groups, metrics=metrics, calibrate="temperature", tune_threshold="recall>=0.95"
    )
    report.save_html(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())

    after = report.calibration.after
    numbers = (report.temperature, after.log_loss, after.calibration_error)
    assert rows(page, "temperature")[1] == ["after", *(f"{number:.4f}" for number in numbers)]
    expect(page.locator("#heading")).to_contain_text(f"fitted temperature {report.temperature:.4g}")
    expect(page.get_by_role("img", name="Reliability after curve")).to_be_visible()
    expect(page.get_by_role("img", name="Decision curve").locator("path.line")).to_have_count(3)
    expect(page.locator(".tile[data-metric='calibration_slope']")).to_contain_text("best at 1")
    expect(page.locator("#slices mark").filter(has_text=f"{report.slice('site', 'c')[metrics[0]]:.4f}")).to_have_count(
        1
    )
    page.get_by_role("button", name="Tuned", exact=True).click()
    assert threshold(page) == pytest.approx(report.calibration.uncalibrated_threshold, rel=1e-3)
    expect(page.locator(".problem")).to_have_count(0)

    (value,) = record_summary(report, stage="val", loader=None, epoch=0).value
    assert [metric["best"] for metric in read_header(value.metadata.plugin_data.content)["metrics"]][:2] == [1, None]
    content = read_content(value.tensor.string_val[0])
    assert content["calibration"]["temperature"] == report.temperature
    assert content["decision_curves"][0]["model"] == pytest.approx(report.decision_curves["1"].model)
