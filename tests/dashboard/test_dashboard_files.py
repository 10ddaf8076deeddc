"""What leaves the page: CSV, SVG and PNG files, and paper."""

import io
import re
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from tests.dashboard.reading import MARKUP, in_both_browsers, saved_file, saved_rows
from tests.dashboard.samples import evaluate, multiclass

METRICS = ["accuracy", "precision", "recall", "f1", "auroc", "log_loss", "mcc", "brier", "specificity"]
LONG_NAME = "kind_19 whose name is long and differs at its very end"
NAMES = ["=1+1", 'a,"b"\n犬', f"{MARKUP}\x01", *(f"kind_{index}" for index in range(3, 19)), LONG_NAME]


@pytest.fixture(scope="module")
def data():
    return multiclass(20, 1500, 2)


@pytest.fixture(scope="module")
def report(data):
    ids = [f"/data/scans/2024/a_long_folder_name/patient_{index:05d}/slice.png" for index in range(1500)]
    groups = {"site": [f"site{index % 17}" for index in range(1500)]}
    weights = torch.full((1500,), 1234.0)
    return evaluate(*data, metrics=METRICS, class_names=NAMES, ids=ids, groups=groups, weights=weights, intervals=0.95)


@in_both_browsers
def test_tables_and_curves_are_saved_whole(page, show, report, data):
    show(report)
    page.locator("#classes").get_by_role("searchbox").fill("kind_7")
    escaped = ["'=1+1", *NAMES[1:]]
    classes = {row["class"]: row for row in saved_rows(page, "classes")}
    assert sorted(classes) == sorted(escaped)
    for name, shown in zip(NAMES, escaped, strict=True):
        saved = [float(classes[shown][title]) for title in ("f1", "f1 low", "f1 high")]
        assert saved == pytest.approx([report.per_class("f1")[name], *report.interval("f1", name)], rel=1e-7)
    matrix = saved_rows(page, "Confusion matrix")
    assert [[float(row[name]) for name in escaped] for row in matrix] == report.confusion_matrix.tolist()
    assert [row["id"] for row in saved_rows(page, "mistakes")] == [mistake.id for mistake in report.mistakes]
    assert {row["metric"]: float(row["value"]) for row in saved_rows(page, "metrics")} == dict(report)
    assert len(saved_rows(page, "slices by site")) == 17 + 1

    logits, target = data
    points = saved_rows(page, "ROC curve of " + page.get_by_label("Class", exact=True).locator(":checked").inner_text())
    assert {row["class"] for row in points} == set(escaped)
    scores = logits.softmax(1)[:, 7]
    of_class = [row for row in points if row["class"] == "kind_7"]
    assert len(of_class) > 101
    for row in of_class:
        assert float(row["tp"]) == 1234 * (scores[target == 7] >= float(row["threshold"])).sum()


@in_both_browsers
def test_every_chart_is_saved_as_svg_and_png(page, show, data):
    show(evaluate(*data, class_names=NAMES, metrics=["auroc", "f1"]))
    page.get_by_label("Class", exact=True).select_option(index=2)
    expect(page.get_by_role("button", name=re.compile("as SVG$"))).to_have_count(
        page.locator(".chart, .matrix").count()
    )
    for title, words in (("ROC curve", "True-positive rate"), ("Confusion matrix", LONG_NAME)):
        pattern = f"{title} of {NAMES[2]}" if title == "ROC curve" else title
        source = saved_file(page, f"{pattern} as SVG").decode()
        svg = ElementTree.fromstring(source)
        texts = [node.text for node in svg.iter("{http://www.w3.org/2000/svg}text")]
        assert words in texts
        assert any(MARKUP in text for text in texts)
        assert not re.search(r"var\(|color\(|class=", source)

        picture = Image.open(io.BytesIO(saved_file(page, f"{pattern} as PNG"))).convert("RGB")
        assert picture.size == (4 * int(svg.get("width")), 4 * int(svg.get("height")))
        red, _, blue = np.moveaxis(np.asarray(picture, int), -1, 0)
        assert picture.getpixel((0, 0)) == (255, 255, 255)
        assert (blue - red > 60).mean() > 0.003


def test_the_printed_page_has_every_value(page, show, report, tmp_path):
    show(report, name="resnet & co")
    page.pdf(path=tmp_path / "page.pdf", format="A4")
    command = ["pdftotext", "-layout", tmp_path / "page.pdf", "-"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert page.title() == "Evaluation: resnet & co"
    assert re.search(r"Evaluation: resnet & co\s+saved \d{4}-\d\d-\d\d", text)
    numbers_of = lambda name: " ".join(re.findall(rf"^\s*{name} +(.*)$", text, re.MULTILINE)).split()  # noqa: E731
    for index, name in list(enumerate(NAMES))[3:-1]:
        printed = numbers_of(name)
        assert printed[:20] == [f"{count:,.0f}" for count in report.confusion_matrix[index]]
        by_class = [result.per_class[index] for result in report.results.values() if result.per_class is not None]
        assert printed[20:-1] == [f"{number:.4f}" for number in by_class]
    for name, part in report.slices["site"].items():
        assert numbers_of(name)[1:] == [f"{part[metric]:.4f}" for metric in METRICS]
    assert all(f"{report[metric]:.4f}" in text for metric in METRICS)
    assert all(f"{mistake.confidence:.4f}" in text and f"{mistake.margin:.4f}" in text for mistake in report.mistakes)
    # An id can wrap anywhere, and the other cells of its row come between its lines.
    first_cells = "".join(re.findall(r"^\s*(\S+)", text, re.MULTILINE))
    assert all(mistake.id in first_cells for mistake in report.mistakes)
    expect(page.locator("#classes tbody tr")).to_have_count(12)
    assert "…" not in text
    pages_of_mistakes = [sheet for sheet in text.split("\f") if "/data/scans" in sheet]
    assert len(pages_of_mistakes) > 1
    assert all(re.search("predicted +confidence +margin", sheet) for sheet in pages_of_mistakes)
