"""Every report can be plotted, the figures are legible, and the user's matplotlib is left alone."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.text import Text

from lightning_evalkit import EvalCallback, Report, evaluate
from lightning_evalkit.report.plots.drawing.style import short_names
from lightning_evalkit.report.plots.figures import plot_models
from tests.plots.drawn import KINDS, NAMES, axes_of, data, legend, report_of

STORED = Path(__file__).parents[1] / "core" / "stored"


@pytest.fixture(scope="module")
def report():
    logits, _, target = data("binary")
    return report_of(logits, target, update={"groups": {"$5_$": (NAMES * 70)[:200]}}, class_names=NAMES[1:])


def headings(figure):
    return [text.get_text() for ax in figure.axes for text in ax.texts if text.get_fontweight() == "bold"]


def assert_legible(figure):
    """All text is on the page and has 7 points, and no legend hides a line."""
    figure.draw_without_rendering()
    assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_visible() and text.get_text()) >= 7
    used = figure.get_tightbbox()
    assert min(used.min) >= 0 and (used.max <= figure.get_size_inches()).all()
    for ax in figure.axes:
        assert ax.bbox.width / figure.dpi > 1.3
        box = ax.get_legend().get_window_extent()
        assert not box.overlaps(ax.xaxis.get_tightbbox())
        if box.overlaps(ax.bbox):
            assert not any(box.count_contains(line.get_transform().transform(line.get_xydata())) for line in ax.lines)


@pytest.mark.parametrize("name", ["report-v1.json", "report-v1-multiclass.json", "report-v1-multilabel.json"])
def test_a_report_of_the_first_release_gives_every_kind(name):
    report = Report.load(STORED / name)
    assert all(axes_of(report, kind).has_data() for kind in KINDS)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_the_report_of_evaluate_gives_every_kind(task):
    _, probabilities, target = data(task)
    report = evaluate(probabilities, target, groups={"half": np.arange(200) % 2})
    assert all(axes_of(report, kind).has_data() for kind in KINDS)


def test_the_report_of_a_callback_gives_every_kind_but_slices():
    import lightning as L

    from tests.lightning.kit import QUIET, loader

    class Module(L.LightningModule):
        def test_step(self, batch):
            return {"preds": batch[0], "target": batch[1]}

    callback = EvalCallback()
    L.Trainer(callbacks=[callback], **QUIET).test(Module(), loader(), verbose=False)
    assert len(headings(callback.reports["test"].plot())) == len(KINDS) - 1


@pytest.mark.parametrize("kind", ["roc", "reliability", "slices"])
def test_eight_models_with_long_names(report, kind):
    names = [f"_$5_$ vit_base_patch16_224 lr={index}e-4 weight_decay=0.05 cosine schedule" for index in range(8)]
    figure = plot_models({name: [report, report] for name in names}, kind)
    assert figure.get_figwidth() == 3.3
    assert_legible(figure)
    shown = [entry.replace(" ", "") for entry in legend(figure.axes[0])[1:9]]
    assert all(entry.endswith(name.replace(" ", "")) for entry, name in zip(shown, names, strict=True))


@pytest.mark.parametrize("kind", ["pr", "confusion"])
def test_a_hundred_classes(kind):
    logits, _, target = data("multiclass", 500, classes=100)
    names = [f"a long name with the number {index} in its middle" for index in range(100)]
    assert_legible(report_of(logits, target, class_names=names).plot(kind))


def test_shortened_names_stay_distinct():
    names = [f"a long name with the number {index} in its middle" for index in range(100)]
    short = short_names(names, 14)
    assert len(set(short)) == 100 and max(map(len, short)) <= 14


@pytest.mark.parametrize("kind", ["roc", "confusion"])
def test_a_pdf_has_truetype_fonts(report, kind):
    figure = pickle.loads(pickle.dumps(report.plot(kind)))
    assert_legible(figure)
    file = io.BytesIO()
    figure.savefig(file, format="pdf")
    assert b"/FontFile2" in file.getvalue() and b"/Type3" not in file.getvalue()


def test_a_page_of_pdfpages_keeps_the_font_type_of_its_file(report):
    files = io.BytesIO(), io.BytesIO()
    figure = report.plot("roc")
    figure.set_layout_engine("none")
    for file, save in zip(files, (type(figure).savefig, Figure.savefig), strict=True):
        with PdfPages(file, metadata={"CreationDate": None}) as pages:
            save(figure, pages, format="pdf")
    assert files[0].getvalue() == files[1].getvalue()


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_pyplot_and_the_settings_are_left_alone(report, monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "backend", "agg")
    own, (left, right) = pyplot.subplots(1, 2)
    settings = dict(matplotlib.rcParams)
    try:
        figure = report.plot("slices")
        figure.savefig(io.BytesIO(), format="svg")
        assert report.plot("confusion", ax=left) is own
        assert left.images and not right.has_data()
        assert pyplot.get_fignums() == [own.number] and pyplot.gca() is right
        assert dict(matplotlib.rcParams) == settings
        figure.show()
        assert pyplot.gcf() is figure
    finally:
        pyplot.close("all")


def test_a_legend_moves_when_a_later_panel_shrinks_its_axes(report):
    figure = Figure(figsize=(6.8, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot_models({f"model {name}": [report] * 2 for name in "abcde"}, "roc", left)
    assert left.get_legend().get_window_extent().overlaps(left.bbox)
    plot_models({f"a model with a long name, number {index}": [report] for index in range(8)}, "roc", right)
    assert not left.get_legend().get_window_extent().overlaps(left.bbox)
    assert_legible(figure)


def test_axes_on_a_subfigure(report):
    figure = Figure(layout="constrained")
    assert report.plot("threshold", ax=figure.subfigures(1, 2)[0].subplots()) is figure
    assert_legible(figure)


def test_what_a_report_cannot_give_is_an_error_and_is_left_out_of_the_overview():
    logits, _, target = data("binary")
    labels = report_of((logits > 0).astype(int), target, ["accuracy"])
    many_logits, _, many_targets = data("multiclass", 202, classes=101)
    many_classes = report_of(many_logits, many_targets)
    cases = [
        (labels, "roc", "logits or probabilities"),
        (labels, "reliability", "logits or probabilities"),
        (labels, "slices", "groups="),
        (report_of(logits, target, ["accuracy"]), "decision", "Add 'auroc'"),
        (report_of(logits, 0 * target), "roc", "both positive and negative"),
        (many_classes, "threshold", "save_predictions=True"),
        (many_classes, "reliability", "Add 'calibration_error'"),
    ]
    ax = Figure().subplots()
    for report, kind, fix in cases:
        with pytest.raises(ValueError, match=f"Cannot plot '{kind}': .*{fix}"):
            report.plot(kind, ax)
    assert not ax.has_data()
    assert headings(labels.plot()) == ["Confusion matrix"]
    assert len(plot_models({"a": [labels], "b": [labels]}).axes) == 2
    with pytest.raises(ValueError, match="the report of 'b' has only predicted labels"):
        plot_models({"a": [report_of(logits, target)], "b": [labels]}, "roc")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "auc"}, "Choose one of 'roc'"),
        ({"kind": "roc", "ax": np.empty(2, object)}, "one matplotlib Axes"),
        ({"ax": Figure().subplots()}, "name a kind"),
        ({"kind": "roc", "metric": "f1"}, "no use for metric"),
        ({"kind": "roc", "class_name": "dog"}, "no class 'dog'"),
        ({"kind": "roc", "class_name": "_bg"}, "positive class"),
        ({"kind": "slices", "group": "site"}, "no slices of the group"),
        ({"kind": "slices", "metric": "mcc"}, "They have 'accuracy'"),
        ({"kind": "threshold", "metric": "auroc"}, "Choose one of 'f1'"),
    ],
)
def test_wrong_arguments(report, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        report.plot(**arguments)


def test_different_tasks_share_no_figure(report):
    with pytest.raises(ValueError, match="'binary', 'multiclass'"):
        axes_of({"a": [report], "b": [Report.load(STORED / "report-v1-multiclass.json")]}, "roc")


def test_without_matplotlib_the_error_names_the_extra():
    code = (
        "import sys; sys.modules['matplotlib'] = None; import lightning_evalkit as e; e.Report.load(sys.argv[1]).plot()"
    )
    done = subprocess.run([sys.executable, "-c", code, STORED / "report-v1.json"], capture_output=True, timeout=120)
    assert b"lightning-evalkit[plot]" in done.stderr.splitlines()[-1]
