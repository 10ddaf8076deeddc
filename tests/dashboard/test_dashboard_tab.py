"""The tab inside a real TensorBoard, with each of its two data servers."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lightning_evalkit import Report
from lightning_evalkit.dashboard.migrations import VERSION
from lightning_evalkit.dashboard.record import record_summary
from tests.dashboard.driving import open_tab, open_view, tensorboard, write
from tests.dashboard.reading import MARKUP, assert_readout, rows, type_threshold, value
from tests.dashboard.samples import evaluate, multiclass

NAMES = ["cat", MARKUP, "犬 | $5_$"]
METRICS = ["accuracy", "f1", "auroc", "log_loss"]
EPOCHS, BEST = 250, 77


def report(skill, **options):
    return evaluate(*multiclass(3, 300, skill), metrics=METRICS, class_names=NAMES, **options)


def record(report, epoch, stage="val", loader=None, position=0):
    return record_summary(report, stage=stage, loader=loader, epoch=epoch, position=position)


def spoiled(report, epoch, header=None, blob=None):
    summary = record(report, epoch)
    if header is not None:
        summary.value[0].metadata.plugin_data.content = header
    if blob is not None:
        summary.value[0].tensor.string_val[0] = blob
    return summary


@pytest.fixture(scope="module")
def reports():
    return {"weak": report(0.5), "fair": report(1.5, intervals=0.95), "strong": report(3)}


@pytest.fixture(scope="module")
def logs(reports, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    weak, fair, strong = reports.values()
    special = {BEST: strong, EPOCHS - 1: fair}
    write(folder / "long", [(10 * e, record(special.get(e, weak), e)) for e in range(EPOCHS)])
    write(folder / "repeats", [(5, record(weak, 0)), (9, record(strong, 0)), (12, record(fair, 0))])
    write(folder / "plain", [(40, record(weak, None, "test")), (80, record(fair, None, "test"))])
    conditions = [record(weak, 0, "head/val", MARKUP, 1), record(strong, 0, "head/val", "clean", 0)]
    write(folder / "shift", [(3, summary) for summary in conditions])
    damaged = [
        spoiled(weak, 0, header=b"\xff{"),
        spoiled(weak, 1, header=json.dumps({"version": VERSION + 1}).encode()),
        record(fair, 2),
        spoiled(weak, 3, blob=gzip.compress(b'{"classes": 7}')),
        spoiled(weak, 4, blob=record(weak, 4).value[0].tensor.string_val[0][:-20]),
    ]
    write(folder / "damaged", enumerate(damaged))
    shutil.copytree(Path(__file__).parent / "record_v1", folder / "saved")
    for name in ("record_v1_findings", "record_v2"):
        shutil.copytree(Path(__file__).parent / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def servers(logs, has_chromium):
    flags = "--reload_interval=1"
    with tensorboard(logs, flags) as default, tensorboard(logs, flags, "--load_fast=false") as python:
        yield {"default": default, "python": python}


def show(page, address, run, framed=False):
    """TensorBoard's own frame takes seconds to load, so most tests open the tab's page alone."""
    tab = open_tab(page, address) if framed else open_view(page, address)
    tab.get_by_label(f"Only {run}", exact=True).click()
    expect(tab.locator(".shown h1")).to_have_text([run])
    return tab


def expect_shown(tab, metric, *reports):
    expect(value(tab, metric)).to_have_text([f"{report[metric]:.4f}" for report in reports])


@pytest.mark.parametrize("server", ["default", "python"])
def test_every_evaluation_is_kept_and_new_ones_arrive(page, servers, server, logs, reports):
    weak, fair, strong = reports.values()
    tab = show(page, servers[server], "long")
    expect_shown(tab, "f1", fair)
    slider = tab.get_by_role("slider", name="Epoch")
    expect(slider).to_have_attribute("max", str(EPOCHS - 1))
    tab.get_by_role("button", name="Best", exact=True).click()
    expect_shown(tab, "f1", strong)
    expect(tab.locator(".place")).to_have_text(f"val · epoch {BEST} · step {10 * BEST}")
    slider.press("ArrowRight")
    expect_shown(tab, "f1", weak)
    tab.get_by_label("Best by").select_option(label="log_loss")
    tab.get_by_role("button", name="Best", exact=True).click()
    expect_shown(tab, "log_loss", strong)

    tab.get_by_label("Only repeats").click()
    expect(tab.locator(".place")).to_have_text("val · epoch 0, check 2 · step 9")
    tab.get_by_role("button", name="Last").click()
    expect(tab.locator(".place")).to_have_text("val · epoch 0 · step 12")
    expect_shown(tab, "f1", fair)

    run = f"live-{server}"
    write(logs / run, [(0, record(weak, 0))])
    tab.get_by_label(f"Only {run}").click()
    expect_shown(tab, "f1", weak)
    write(logs / run, [(1, record(strong, 1))])
    expect_shown(tab, "f1", strong)


@pytest.mark.parametrize("server", ["default", "python"])
def test_bad_records_get_a_message_and_hide_nothing(page, servers, server, reports):
    tab = show(page, servers[server], "damaged")
    notices = tab.locator("#notices .problem")
    expect(notices).to_contain_text(["step 0: This evaluation's record is damaged", f"version {VERSION + 1}, newer"])
    tab.get_by_role("checkbox", name="repeats").check()
    expect(tab.locator(".shown .problem")).to_contain_text("damaged")
    expect_shown(tab, "f1", reports["fair"])
    tab.get_by_label("Only damaged").click()
    tab.get_by_role("slider", name="Epoch").press("ArrowLeft")
    expect(tab.locator(".shown")).to_contain_text("epoch 3")
    expect(tab.locator(".shown .problem")).to_contain_text("damaged")
    tab.get_by_role("slider", name="Epoch").press("ArrowLeft")
    expect_shown(tab, "f1", reports["fair"])


def test_values_and_slider_match_the_report(page, servers, reports):
    fair = reports["fair"]
    tab = show(page, servers["default"], "long", framed=True)
    for metric in METRICS:
        expect_shown(tab, metric, fair)
        low, high = fair.interval(metric)
        expect(tab.locator(f"[data-metric='{metric}'] .interval")).to_have_text(f"95% CI {low:.4f} – {high:.4f}")
    counts = fair.confusion_matrix.tolist()
    assert rows(tab, "Confusion matrix") == [[n, *map(str, row)] for n, row in zip(NAMES, counts, strict=True)]

    tab.get_by_label("Class", exact=True).select_option(label=MARKUP)
    logits, target = multiclass(3, 300, 1.5)
    markers = tab.locator("#curves .marker")
    places = set()
    for position in ("0.2", "0.5", "0.83"):
        type_threshold(tab, position)
        expect(tab.locator(".threshold output")).to_have_text(f"{float(position):.2f}")
        assert_readout(tab, logits.double().softmax(1)[:, 1], target == 1)
        places |= {marker.get_attribute("cx") for marker in markers.all()}
    assert len(places) == 6
    expect(tab.locator("img")).to_have_count(0)


def test_runs_stages_and_loaders(page, servers, reports):
    weak, fair, strong = reports.values()
    tab = show(page, servers["default"], "long")
    tab.get_by_role("checkbox", name="repeats").check()
    tab.get_by_role("slider", name="Epoch").press("Home")
    tab.get_by_role("slider", name="Epoch").press("ArrowRight")
    expect(tab.locator(".shown").first).to_contain_text("No evaluation at epoch 0, check 2")
    expect_shown(tab, "f1", strong)
    tab.get_by_role("button", name="Best", exact=True).click()
    expect(tab.locator(".place")).to_contain_text([f"epoch {BEST}", "epoch 0, check 2"])
    expect(tab.locator(".matrix")).to_have_count(2)

    tab.get_by_role("checkbox", name="plain").check()
    tab.get_by_label("Stage").select_option(label="test")
    expect(tab.locator(".place")).to_have_text(["test · step 80"])
    expect_shown(tab, "f1", fair)

    tab.get_by_label("Only shift").click()
    expect_shown(tab, "f1", strong)
    clean, shifted = rows(tab, "conditions")
    assert (clean[0], shifted[0]) == ("clean", MARKUP)
    assert shifted[3] == f"{weak['f1']:.4f}\ndrop {strong['f1'] - weak['f1']:.4f}"
    assert shifted[5] == f"{weak['log_loss']:.4f}\ndrop {weak['log_loss'] - strong['log_loss']:.4f}"
    tab.get_by_label("Loader", exact=True).select_option(label=MARKUP)
    expect_shown(tab, "f1", weak)
    expect(tab.locator("img")).to_have_count(0)


def test_version_1_records_stay_readable_in_both_themes(page, servers):
    """Saved from scores [.1, .4, .35, .8] and targets [0, 0, 1, 1]. Never write this file anew."""
    tab = show(page, servers["default"], "saved", framed=True)
    expect(value(tab, "auroc")).to_have_text("0.7500")
    assert rows(tab, "Confusion matrix") == [["no", "2", "0"], ["yes", "1", "1"]]
    type_threshold(tab, "0.3")
    assert_readout(tab, [0.1, 0.4, 0.35, 0.8], [False, False, True, True])
    assert [row[:3] for row in rows(tab, "slices by site")] == [["A", "2", "0.5000"], ["B", "2", "1.0000"]]

    expect(tab.locator("#curves")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.get_by_role("button", name="Menu for changing light or dark theme").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(tab.locator("#curves")).to_have_css("background-color", "rgb(46, 48, 52)")


@pytest.mark.parametrize("run", ["record_v1_findings", "record_v2"])
def test_findings_and_notes_of_each_version_are_shown(page, servers, run):
    source = Report.load(Path(__file__).parents[1] / "core/stored/report-v1-multiclass.json")
    tab = show(page, servers["default"], run)
    expect_shown(tab, "f1", source)
    assert tab.locator(".findings li > :last-child").all_text_contents() == [*source.findings, *source.notes.values()]
