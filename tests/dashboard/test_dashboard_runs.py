"""The tab on the logs of real Trainers: the table of runs, resumes, evaluations outside a fit, and the address."""

import re
import warnings

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from playwright.sync_api import expect
from torch.utils.tensorboard import SummaryWriter

from lightning_evalkit import EvalCallback, write_tensorboard
from lightning_evalkit.dashboard.record import record_summary
from tests.dashboard.driving import count_records, open_tab, open_view, tensorboard, wait_for_records, write
from tests.dashboard.reading import in_both_browsers, rows, saved_rows, type_threshold, value
from tests.dashboard.samples import evaluate, multiclass
from tests.dashboard.training import CLASSES, Model, crash_and_resume, fit, loader, trainer, training_loader

LONG_NAME = "sweep/resnet50_imagenet_lr={}_wd=1e-4_augment=strong_schedule=cosine/version_0"
RATES = [0.3, 0.003, 0.01, 0.03]
MANY = [f"many/{index}" for index in range(96)]


def record(skill, epoch, stage="val"):
    return record_summary(evaluate(*multiclass(3, 60, skill)), stage=stage, loader=None, epoch=epoch)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The folder, and by run what its models saw."""
    folder = tmp_path_factory.mktemp("runs")
    seen = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The winner starts first.
        for lr in RATES:
            callback = EvalCallback(class_names=CLASSES, intervals=0.95, prefix="sweep")
            seed = 20240101 + RATES.index(lr)
            model = Model(lr, optimizer={"name": "sgd", "nesterov": lr > 0.1, "schedule": object(), "seed": seed})
            fit(folder / LONG_NAME.format(lr), 2, model, callback=callback, hp_metric=False)
            seen[lr] = callback.reports["val"]
        weak = record(0.1, 0, "sweep/val")
        for run in MANY:
            write(folder / run, [(0, weak)])
        with SummaryWriter(folder / "loop") as writer:
            writer.add_hparams({"lr": 7.5, "width": 8}, {}, run_name=".")
            write_tensorboard(evaluate(*multiclass(3, 60, 0.2)), writer, stage="sweep/val")

        seen["resumed"] = crash_and_resume(folder / "resumed")
        seen["twice"] = [Model(lr) for lr in (0.3, 0.01)]
        for model in seen["twice"]:
            twice = trainer(folder / "twice", 2)
            twice.validate(model, loader(), verbose=False)
            twice.fit(model, training_loader(), loader())
        # As the first release wrote a resume: without anything but the epoch and the step.
        epochs_and_skills = [(0, 1), (1, 2), (2, 9), (3, 9), (2, 0.5)]
        write(folder / "old resume", [(4 * epoch + 3, record(skill, epoch)) for epoch, skill in epochs_and_skills])
        seen["quarters"] = fit(folder / "quarters", 2, val_check_interval=0.25)[1]
        fit(folder / "two loaders", validation={"studio": loader(), "street": loader(noise=3)})

        callback = EvalCallback(class_names=CLASSES)
        worst = ModelCheckpoint(monitor="val/f1", mode="min")
        plain, model = trainer(folder / "plain", 3, callback, worst), Model()
        plain.validate(model, loader(), verbose=False)
        plain.fit(model, training_loader(), loader())
        seen["plain"] = dict(model.f1_by_step)
        plain.validate(model, loader(seed=3), verbose=False)
        for name, noise in (("clean", 1), ("noisy", 3)):
            plain.test(model, {name: loader(5, noise=noise)}, ckpt_path="best", verbose=False)
            seen[name] = callback.reports["test"]
    return folder, seen


@pytest.fixture(scope="module")
def address(logs, has_chromium):
    with tensorboard(logs[0], "--reload_interval=1") as running:
        wait_for_records(running, count_records(logs[0]))
        yield running


@pytest.fixture
def view(page, address):
    """Opens the tab with some choices."""

    def view(**choices):
        page.goto("about:blank")
        open_view(page, address, **choices)
        expect(page.locator("#curves .marker").first).to_be_attached()
        return page

    return view


def history(page, stage="val"):
    return [(row["evaluation"], float(row["f1"])) for row in saved_rows(page, f"{stage} f1 over time")]


@in_both_browsers
def test_the_table_of_runs(view, logs):
    _, seen = logs
    page = view(stage="sweep/val")
    winner = seen[RATES[0]]
    titles = page.locator("#runs th").all_inner_texts()
    first = dict(zip(titles, rows(page, "runs")[0], strict=True))
    assert (first["run"].split("\n")[0], first["evaluation"]) == ("…lr=0.3…", "epoch 1")
    assert (first["lr"], first["optimizer/nesterov"], first["optimizer/seed"]) == ("0.3", "True", "20240101")
    assert first["samples"] == "120"
    for metric in winner:
        assert first[metric] == "{:.4f}\n{:.4f} – {:.4f}".format(winner[metric], *winner.interval(metric))
    assert page.locator("#runs mark").all_inner_texts() == [f"{winner[metric]:.4f}" for metric in winner]
    expect(page.get_by_role("checkbox", name=LONG_NAME.format(0.3))).to_be_checked()

    saved = saved_rows(page, "runs")
    assert {row["run"] for row in saved} >= {*MANY, *map(LONG_NAME.format, RATES)}
    assert {row["optimizer/schedule"] for row in saved} == {"", "object"}
    assert "width" not in titles

    page.get_by_label(f"Only {LONG_NAME.format(0.3)}").click()
    page.get_by_role("checkbox", name=LONG_NAME.format(0.03)).check()
    tile = page.locator(".tile[data-metric='f1']")
    expect(tile.locator(".name")).to_have_text(["…lr=0.3…", "…lr=0.03…"])
    expect(value(page, "f1")).to_have_text([f"{seen[lr]['f1']:.4f}" for lr in (0.3, 0.03)])

    page.locator("#runs").get_by_role("button", name="lr", exact=True).click()
    shown_rates = [row[titles.index("lr")] for row in rows(page, "runs")]
    assert list(dict.fromkeys(shown_rates)) == ["0.003", "0.01", "0.03", "0.05", "0.3", "7.5", "–"]


def test_fourteen_runs_all_look_different(view):
    page = view(stage="sweep/val", runs=MANY[:14])
    look = "lines => lines.map(getComputedStyle).map(style => style.stroke + style.strokeDasharray)"
    assert len(set(page.locator("#heading .swatch .line").evaluate_all(look))) == 14


def test_a_resumed_run_has_each_epoch_once(view, logs):
    crashed, resumed = logs[1]["resumed"]
    kept = crashed.f1_by_step | resumed.f1_by_step
    assert max(crashed.f1_by_step.values()) > max(kept.values())
    page = view(stage="val", runs=["resumed"], when="best")
    assert history(page) == [(f"epoch {epoch}", kept[4 * epoch + 4]) for epoch in range(8)]
    expect(value(page, "f1")).to_have_text(f"{max(kept.values()):.4f}")
    expect(page.locator("#heading")).to_contain_text("2 abandoned evaluations")

    page.get_by_label("Only old resume").click()
    expect(page.locator(".place")).to_have_text("val · epoch 1 · step 7")
    assert [label for label, _ in history(page)] == ["epoch 0", "epoch 1", "epoch 2"]


def test_a_second_fit_in_one_folder_is_a_run_of_its_own(view, logs):
    page = view(stage="val", runs=["twice", "twice (fit 2)"])
    expect(value(page, "f1")).to_have_text([f"{model.f1_by_step[8]:.4f}" for model in logs[1]["twice"]])
    assert [label for label, _ in history(page)] == 2 * ["before fit", "epoch 0", "epoch 1"]
    rates = {row["run"]: row["lr"] for row in saved_rows(page, "runs")}
    assert (rates["twice"], rates["twice (fit 2)"]) == ("0.3", "0.01")


def test_validate_before_and_after_a_fit(view):
    page = view(stage="val", runs=["plain"])
    expect(page.locator(".place")).to_contain_text("after fit")
    assert [label for label, _ in history(page)] == ["before fit", "epoch 0", "epoch 1", "epoch 2", "after fit"]
    dots = page.get_by_role("img", name="f1 over time").locator(".dot")
    before, first, second, third, after = (float(dot.get_attribute("cx")) for dot in dots.all())
    assert [first - before, second - first, after - second] == pytest.approx([third - second] * 3)


def test_runs_that_validate_at_different_intervals_meet_at_the_end_of_an_epoch(view, logs):
    _, seen = logs
    page = view(stage="val", runs=["plain", "quarters"], when="epoch 0")
    expect(value(page, "f1")).to_have_text([f"{f1:.4f}" for f1 in (seen["plain"][4], seen["quarters"].f1_by_step[4])])
    page.get_by_role("slider", name="Epoch").press("ArrowLeft")
    expect(page.locator(".place")).to_have_text(["val · epoch 0, check 3 (75%) · step 2"])


def test_the_tab_opens_on_the_test_and_names_its_checkpoint_and_loaders(view, logs):
    _, seen = logs
    page = view(runs=["plain"])
    expect(page.locator(".place")).to_contain_text("test · clean · checkpoint epoch=0-step=4.ckpt")
    expect(page.locator(".place")).not_to_contain_text("step 12")
    assert [row[0] for row in rows(page, "conditions")] == ["clean", "noisy"]
    drop = page.locator("#conditions .drop").first
    expect(drop).to_have_text(f"drop {seen['clean']['accuracy'] - seen['noisy']['accuracy']:.4f}")
    expect(drop).to_be_in_viewport()


def test_runs_with_different_loaders_show_together(view):
    page = view(stage="val", runs=["quarters", "two loaders"])
    page.get_by_label("Loader", exact=True).select_option(label="street")
    expect(page.locator(".tile[data-metric='f1'] .name")).to_have_text(["quarters", "two loaders · street"])
    page.set_viewport_size({"width": 390, "height": 800})
    is_cut = "names => names.some(name => name.scrollWidth > name.clientWidth)"
    assert not page.locator(".readout .name").evaluate_all(is_cut)


@in_both_browsers
def test_the_view_lives_in_the_address(page, address):
    tab = open_tab(page, address)
    tab.get_by_role("searchbox").first.fill("resumed ")
    tab.get_by_label("Only resumed").click()
    tab.get_by_label("Stage").select_option(label="val")
    tab.get_by_label("Best by").select_option(label="auroc")
    tab.get_by_role("button", name="Best", exact=True).click()
    tab.get_by_label("Class", exact=True).select_option(label="eel")
    type_threshold(tab, "recall >= 0.8")
    expect(page).to_have_url(re.compile("threshold=recall"))
    parts = tab.locator("#heading, #headline, #curves")
    expect(tab.locator("main")).to_have_attribute("aria-busy", "false")
    shown, link = parts.all_text_contents(), page.url

    page.goto("about:blank")
    page.goto(link)
    expect(parts).to_have_text(shown)
    expect(tab.get_by_label("Best by").locator("option:checked")).to_have_text("auroc")
    page.goto(link.replace("resumed", "quarters"))
    expect(tab.locator(".shown h1")).to_have_text(["quarters"])


def test_an_address_that_makes_no_sense_shows_the_defaults(view):
    page = view(runs="7", stage="none", when="never", centre="[1]", unit="x", cell="{", threshold="=")
    expect(page.locator(".problem")).to_have_count(0)
    expect(page.locator("#curves")).to_contain_text("is no threshold")

    page = view(stage="val", runs=["deleted", "plain"], className="zebra", threshold="0.83")
    expect(page.locator(".problem")).to_have_text("The address names runs that are not in these logs: deleted.")
    expect(page.locator(".threshold output")).to_have_text("0.50")


def test_the_view_stays_while_runs_and_epochs_arrive(view, logs, address):
    folder, _ = logs

    def weak_in(index, epoch):
        logits, target = multiclass(3, 90, 4)
        logits[target == index, index] -= 4
        return record_summary(evaluate(logits, target), stage="live", loader=None, epoch=epoch)

    write(folder / "live", [(0, weak_in(1, 0))])
    wait_for_records(address, count_records(folder))
    page = view(stage="live")
    expect(page.locator(".shown h1")).to_have_text(["live"])
    for index in range(3):
        write(folder / f"later/{index}", [(0, record(9, 0, "live"))])
    expect(page.get_by_role("checkbox", name="later/")).to_have_count(3)
    expect(page.locator(".shown h1")).to_have_text(["live"])

    type_threshold(page, "0.3")
    page.get_by_label("Type a number or a goal").fill("precis")
    write(folder / "live", [(1, weak_in(2, 1))])
    expect(page.locator(".place")).to_contain_text("epoch 1")
    expect(page.get_by_label("Class", exact=True).locator("option:checked")).to_have_text("1")
    expect(page.locator(".threshold output")).to_have_text("0.30")
    expect(page.get_by_label("Type a number or a goal")).to_have_value("precis")
