"""The tables of the view: what they mark, what comes first, and what can be read."""

import uuid

import numpy as np
import torch
from playwright.sync_api import expect

from lightning_evalkit import Evaluator
from tests.dashboard.reading import rows
from tests.dashboard.samples import evaluate, multiclass, yes_or_no


def test_the_worst_slice_is_the_reports_and_is_on_the_first_page(page, show):
    scores, target = yes_or_no(3000)
    sites = np.array([f"site {index % 30:02d}" for index in range(3000)], object)
    sites[(np.arange(3000) < 200) & (target.numpy() == 0)] = "no positives"
    scores[sites == "site 29"] = scores[sites == "site 29"] ** 2
    report = evaluate(scores, target, groups={"site": sites.tolist()})
    assert report.slice("site", "no positives")["f1"] == 0
    show(report)
    find_marks = """marks => marks.map(mark => mark.closest("td"))
        .map(cell => [cell.cellIndex, cell.parentNode.cells[0].innerText, cell.innerText])"""
    expected = [(index + 2, *report.worst_slice("site", metric)) for index, metric in enumerate(report)]
    marks = page.locator("#slices mark").evaluate_all(find_marks)
    assert sorted(marks) == [[column, name, f"{worst:.4f}"] for column, name, worst in expected]


def test_classes_without_samples_come_last_and_find_puts_an_exact_match_first(page, show):
    logits, target = multiclass(200, 1000, 3)
    target = target.clamp(min=30)
    report = evaluate(logits, target)
    show(report)
    assert min(int(row[0]) for row in rows(page, "classes")) >= 30
    page.locator("#classes").get_by_role("searchbox").fill(" 19 ")
    found = [row[0] for row in rows(page, "classes")]
    assert (found[0], len(found)) == ("19", 12)
    page.locator("#classes").get_by_role("button", name="190", exact=True).click()
    expect(page.locator("#curves figcaption").first).to_contain_text(
        f"auroc of class 190 {report.per_class('auroc')['190']:.4f}"
    )


def test_long_ids_and_the_rates_can_be_read_on_a_phone(page, show):
    ids = [f"/data/scans/2024/{uuid.UUID(int=index)}/{uuid.UUID(int=index)}.png" for index in range(200)]
    show(evaluate(*yes_or_no(200), ids=ids))
    is_cut = "cells => cells.some(cell => cell.scrollWidth > cell.clientWidth + 1)"
    assert not page.locator("#mistakes td, #mistakes td span").evaluate_all(is_cut)
    page.set_viewport_size({"width": 390, "height": 800})
    page.locator(".readout").scroll_into_view_if_needed()
    for name in ("tp", "precision", "recall", "f1"):
        expect(page.locator(f".readout [data-name='{name}']")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_units_dice_and_entities(page, show):
    generator = torch.Generator().manual_seed(0)
    tags = torch.randint(5, (60, 12), generator=generator)
    logits = 2 * torch.nn.functional.one_hot(tags) + torch.randn(60, 12, 5, generator=generator)
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    evaluator = Evaluator(["entity_f1", "dice"], class_names=names, intervals=0.95)
    evaluator.update(logits, tags, unit=torch.arange(60) // 2)
    report = evaluator.compute()
    show(report)
    expect(page.locator("#heading")).to_contain_text("60 samples of 30 units")
    for table, metric in (("entity types", "entity_f1"), ("classes", "dice")):
        expected = report.per_class(metric).items()
        cells = [[name, "{:.4f}\n{:.4f} – {:.4f}".format(v, *report.interval(metric, name))] for name, v in expected]
        assert [row[:2] for row in rows(page, table)] == cells
