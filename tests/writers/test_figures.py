import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix, roc_auc_score, roc_curve
from written import ODD_NAMES, evaluate, picture, sample

from lightning_evalkit.writers.figures import canvas, curves, lettering
from lightning_evalkit.writers.figures.gallery import figures
from lightning_evalkit.writers.selection import PR, ROC


@pytest.fixture
def drawn(monkeypatch):
    """Report, figure name -> the texts drawn in it; the frames, which are cached, may be missing."""
    texts, draw = [], canvas.Canvas.text

    def record(self, x, y, text, *args, **options):
        texts.append(text)
        draw(self, x, y, text, *args, **options)

    def texts_of(report, wanted):
        texts.clear()
        for name, _ in figures(report, [ROC]):
            if name == wanted:
                return list(texts)
            texts.clear()
        raise KeyError(wanted)

    monkeypatch.setattr(canvas.Canvas, "text", record)
    return texts_of


def test_the_roc_line_lies_on_scikit_learns_curve(drawn):
    preds, target = sample(2)
    report = evaluate(preds[:, 1], target)
    pixels = picture(dict(figures(report, [ROC]))["roc_curve"])
    rows, columns = np.nonzero((pixels[:, : curves.LEGEND] == (0x00, 0x77, 0xBB)).all(-1))
    fpr, tpr, _ = roc_curve(target, preds[:, 1], drop_intermediate=False)
    x, y = curves.LEFT + fpr * curves.SIDE, curves.TOP + (1 - tpr) * curves.TALL
    distances = np.hypot(x[:, None] - columns, y[:, None] - rows)
    assert max(distances.min(0).max(), distances.min(1).max()) < 6
    assert drawn(report, "roc_curve")[-1] == f"{roc_auc_score(target, preds[:, 1]):.3f}"


def test_cells_show_their_counts(drawn):
    preds, target = sample()
    counts = confusion_matrix(target, preds.argmax(1)).ravel()
    expected = [str(count) for count in counts if count]
    assert drawn(evaluate(preds, target), "confusion_matrix")[-len(expected) :] == expected

    labels = torch.nn.functional.one_hot(target)
    cells = multilabel_confusion_matrix(labels, preds >= 0.5).reshape(-1, 4)
    expected = [str(count) for tn, fp, fn, tp in cells for count in (tp, fn, fp, tn) if count]
    assert drawn(evaluate(preds, labels, task="multilabel"), "confusion_matrix")[-len(expected) :] == expected


def test_many_classes_show_the_weakest_and_the_commonest_confusions(drawn):
    target = torch.arange(4000) % 1000
    predicted = torch.where(target == 700, 3, target)
    report = evaluate(torch.nn.functional.one_hot(predicted, 1000).float() * 5, target)
    legend = drawn(report, "roc_curve")
    title = legend.index("ROC: 10 weakest of 1,000 classes")
    assert legend[title + 2 : title + 6 : 2] == ["700", "3"]
    assert drawn(report, "confusion_matrix")[-3:] == ["700", "3", "4"]


@pytest.mark.parametrize("classes", [2, 10, 13, 16, 17])
@pytest.mark.parametrize("weight", [1e-3, 1e9])
def test_odd_names_and_counts_are_drawn(classes, weight):
    names = [*ODD_NAMES, "", " ", "x" * 500, "\ud800", "\u0301", "قطة", "7"][-classes:]
    preds, target = sample(classes)
    weights = torch.full((len(target),), weight)
    report = evaluate(preds, target, weights=weights, class_names=names, metrics=["auroc", "calibration_error"])
    made = dict(figures(report, [ROC, PR]))
    assert list(made) == ["roc_curve", "pr_curve", "confusion_matrix", "reliability_curve"]
    assert all((picture(png) < 100).any() for png in made.values())


@pytest.fixture(params=["system fonts", "no system fonts"])
def fonts(request, monkeypatch):
    if request.param == "no system fonts":
        monkeypatch.setattr(lettering, "_installed", lambda file, size: None)
    yield
    lettering._fitted.cache_clear()
    lettering.mask.cache_clear()


def test_names_fit_and_look_different_with_any_fonts(fonts):
    # No font has the last two letters, so each would be the same box.
    names = [*ODD_NAMES, *(f"{'long ' * 9}{n}{' long' * 9}" for n in "ab"), "кошка", "\U0003134a", "\U00031349"]
    labels = lettering.labels(names, range(len(names)), 20, 150)
    masks = [lettering.mask(label, 20) for label in labels]
    assert len({mask.tobytes() for mask in masks}) == len(names)
    assert all(mask.any() and mask.shape[1] <= 150 for mask in masks)
    assert labels[:6] == ["a/b", "x|y", "$5_$", "_bg_", "<b>b</b>", "two\\nlines"]


def test_a_letter_that_no_font_has_is_spelled_out(monkeypatch):
    monkeypatch.setattr(lettering, "SYSTEM_FONTS", ("DejaVuSans.ttf",))
    assert lettering.labels(["a", "鯨"], [0, 1], 20, 300) == ["a", "#1 \\u9be8"]
