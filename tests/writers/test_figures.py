"""What the figures show, read from their pixels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy.signal import fftconvolve
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix, roc_auc_score, roc_curve
from written import ODD_NAMES, evaluate, picture, sample

from lightning_evalkit.writers.curve_types import PRECISION_RECALL, ROC
from lightning_evalkit.writers.figures import canvas, curves, fonts
from lightning_evalkit.writers.figures.canvas import SMALL_TEXT_SIZE, TEXT_SIZE, TITLE_SIZE
from lightning_evalkit.writers.figures.report_figures import draw_figures

FIRST_LINE_COLOUR = (0x00, 0x77, 0xBB)


def figure(report, name):
    return picture(dict(draw_figures(report, [ROC]))[name])


def find(pixels, text, size=TEXT_SIZE):
    """The centres `(y, x)` of all places where the image shows `text`, dark on light or light on dark."""
    image = pixels.mean(-1)
    letters = fonts.text_mask(text, size).astype(float)
    letters = (letters - letters.mean())[::-1, ::-1]
    window = np.ones_like(letters)
    spread = fftconvolve(image**2, window, "same") - fftconvolve(image, window, "same") ** 2 / window.size
    correlation = fftconvolve(image, letters, "same") / np.sqrt(np.maximum(spread, 1) * (letters**2).sum())
    return np.argwhere(np.abs(correlation) > 0.99)


def assert_shows_grid(pixels, counts):
    """Each count stands in its own row and column."""
    size = next(size for size in (TEXT_SIZE, 36) if len(find(pixels, str(counts[0, 0]), size)))
    rows = [[] for _ in counts]
    columns = [[] for _ in counts.T]
    for (row, column), count in np.ndenumerate(counts):
        (place,) = find(pixels, str(count), size)
        rows[row].append(place[0])
        columns[column].append(place[1])
    for lines in (rows, columns):
        assert np.ptp(lines, axis=1).max() <= 1
        assert np.diff(np.mean(lines, axis=1)).min() > 20


@pytest.mark.parametrize("text", ["Recall", "0.931"])
def test_letters_look_as_pillow_draws_them(text):
    mask = fonts.text_mask(text, 40)
    expected = Image.new("L", mask.shape[::-1])
    ImageDraw.Draw(expected).text((0, 40), text, fill=255, font=ImageFont.load_default(40), anchor="ls")
    assert np.corrcoef(mask.ravel(), np.asarray(expected).ravel())[0, 1] > 0.9


def test_the_roc_line_lies_on_scikit_learns_curve():
    preds, target = sample(2)
    pixels = figure(evaluate(preds[:, 1], target), "roc_curve")
    rows, columns = np.nonzero((pixels[:, : curves.LEGEND_LEFT] == FIRST_LINE_COLOUR).all(-1))
    fpr, tpr, _ = roc_curve(target, preds[:, 1], drop_intermediate=False)
    x = curves.AXES_LEFT + fpr * curves.AXES_WIDTH
    y = curves.AXES_TOP + (1 - tpr) * curves.AXES_HEIGHT
    distances = np.hypot(x[:, None] - columns, y[:, None] - rows)
    assert max(distances.min(0).max(), distances.min(1).max()) < 6

    auroc = roc_auc_score(target, preds[:, 1])
    assert len(find(pixels, "AUROC", SMALL_TEXT_SIZE)) == len(find(pixels, f"{auroc:.3f}")) == 1
    assert len(find(pixels, f"{auroc + 0.001:.3f}")) == 0


def test_cells_show_their_counts():
    # Every count has three digits and occurs once, so that it can be found.
    pairs = torch.arange(9).repeat_interleave(torch.tensor([101, 112, 124, 137, 153, 170, 109, 119, 131]))
    target, predicted = pairs // 3, pairs % 3
    pixels = figure(evaluate(predicted, target, num_classes=3), "confusion_matrix")
    assert_shows_grid(pixels, confusion_matrix(target, predicted))

    target, predicted = (torch.nn.functional.one_hot(labels) for labels in (target, predicted))
    pixels = figure(evaluate(predicted, target, task="multilabel"), "confusion_matrix")
    tp_fn_fp_tn = multilabel_confusion_matrix(target, predicted).reshape(-1, 4)[:, ::-1]
    assert_shows_grid(pixels, tp_fn_fp_tn)


def test_many_classes_show_the_weakest_and_the_commonest_confusions():
    target = torch.arange(4000) % 1000
    predicted = torch.where(target == 700, 3, target)
    names = [f"n{index:03}" for index in range(1000)]
    report = evaluate(torch.nn.functional.one_hot(predicted, 1000).float() * 5, target, class_names=names)

    pixels = figure(report, "roc_curve")
    assert len(find(pixels, "ROC: 10 weakest of 1,000 classes", TITLE_SIZE)) == 1
    (weakest,), (second,), (third,) = (find(pixels, name) for name in ("n700", "n003", "n000"))
    assert weakest[0] < second[0] < third[0]

    pixels = figure(report, "confusion_matrix")
    (true,), (wrong,), (count,) = (find(pixels, text) for text in ("n700", "n003", "4"))
    assert true[0] == wrong[0] == count[0]
    assert true[1] < wrong[1] < count[1]


@pytest.mark.parametrize("classes", [2, 10, 13, 16, 17])
@pytest.mark.parametrize("weight", [1e-3, 1e9])
def test_odd_names_and_counts_are_drawn(classes, weight):
    names = [*ODD_NAMES, "", " ", "x" * 500, "\ud800", "\u0301", "قطة", "7"][-classes:]
    preds, target = sample(classes)
    weights = torch.full((len(target),), weight)
    report = evaluate(preds, target, weights=weights, class_names=names, metrics=["auroc", "calibration_error"])
    made = dict(draw_figures(report, [ROC, PRECISION_RECALL]))
    assert list(made) == ["roc_curve", "pr_curve", "confusion_matrix", "reliability_curve"]
    assert all((picture(png) < 100).any() for png in made.values())


def clear_caches():
    for function in [*vars(fonts).values(), *vars(canvas).values()]:
        if hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture
def no_system_fonts(monkeypatch):
    load = ImageFont.truetype

    def load_built_in_only(font, *arguments, **options):
        if isinstance(font, str):
            raise OSError("cannot open resource")
        return load(font, *arguments, **options)

    monkeypatch.setattr(ImageFont, "truetype", load_built_in_only)
    clear_caches()
    yield
    clear_caches()


def legend_rows(names):
    """The ROC figure for classes of these names, cut into the rows of its legend, without the colours."""
    report = evaluate(*sample(len(names)), class_names=names)
    pixels = figure(replace(report, results={}), "roc_curve")[:, curves.LEGEND_LEFT + 24 :]
    tops = curves.AXES_TOP + 20 + 31 * np.arange(len(names))
    return [pixels[top : top + 31] for top in tops]


@pytest.mark.parametrize(
    "names",
    [
        ODD_NAMES,
        # No font has the last two letters, so each would be the same box.
        [*(f"{'long ' * 9}{letter}{' long' * 9}" for letter in "ab"), "кошка", "\U0003134a", "\U00031349"],
    ],
)
@pytest.mark.parametrize("system_fonts", [True, False])
def test_names_fit_and_look_different_with_any_fonts(names, system_fonts, request):
    if not system_fonts:
        request.getfixturevalue("no_system_fonts")
    rows = legend_rows(names)
    assert len({row.tobytes() for row in rows}) == len(names)
    for row in rows:
        assert (row < 200).any()
        assert (row[:, -4:] == 255).all()


def test_markup_and_line_breaks_are_drawn_as_text():
    shown = ["a/b", "x|y", "$5_$", "_bg_", "<b>b</b>", "two\\nlines"]
    rows = legend_rows(ODD_NAMES[:6])
    assert [len(find(row, text)) for row, text in zip(rows, shown, strict=True)] == [1] * 6


def test_without_a_font_for_its_letters_a_name_is_spelled_out(no_system_fonts):
    _, row = legend_rows(["a", "鯨"])
    assert len(find(row, "#1 \\u9be8")) == 1
