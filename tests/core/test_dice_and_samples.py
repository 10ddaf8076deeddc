"""Dice and `average="samples"`: metrics that score each sample, and then take the mean."""

import math
import pickle

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torchmetrics import segmentation

from lightning_evalkit import AUROC, Dice, Evaluator, EvalWarning, F1Score, Precision, Report, compare
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.sample_means import sample_means
from lightning_evalkit.options import Options
from lightning_evalkit.states import sample_scores
from tests.images_and_entities import dice_table, make_masks, mean_of, one_hot_masks
from tests.reference import TASKS, assert_exact, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "f2": lambda *arguments, **options: sk.fbeta_score(*arguments, beta=2, **options),
}


def evaluate(metrics, logits, target, extras=None, **options):
    evaluator = Evaluator(metrics, class_dim=1, **options)
    evaluator.update(logits, target, **(extras or {}))
    return evaluator.compute()


@pytest.mark.parametrize("empty", ["skip", "skip_empty_target", "one"])
@pytest.mark.parametrize("shape", [(5, 6), (3, 2, 5)])
@pytest.mark.parametrize("task", TASKS)
def test_dice(either_path, task, shape, empty):
    logits, target = make_masks(task, shape=shape)
    table = dice_table(*one_hot_masks(task, logits, target), empty)
    report = evaluate([Dice(empty=empty)], logits, target, task=task)
    assert_exact(report["dice"], mean_of([row[1] if task == "binary" else mean_of(row) for row in table]))
    assert_exact(list(report.per_class("dice").values()), [mean_of(column) for column in table.T])


@pytest.mark.parametrize(("empty", "value"), [("skip", 0.422222), ("skip_empty_target", 0.633333), ("one", 0.566667)])
def test_the_values_of_torchmetrics_and_of_monais_two_rules(empty, value):
    sizes = [(70, 0, 10), (1, 1, 3), (0, 2, 0), (0, 0, 0)]
    cells = np.array([np.repeat([3, 2, 1, 0], [*counts, 100 - sum(counts)]) for counts in sizes]).reshape(4, 10, 10)
    assert Dice("binary", empty=empty)(cells // 2, cells % 2) == pytest.approx(value, abs=1e-6)


@pytest.mark.skipif(not hasattr(segmentation, "DiceScore"), reason="this torchmetrics has no DiceScore")
@pytest.mark.parametrize("labels", [None, [1, 2, 3]])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_dice_against_torchmetrics(task, average, labels):
    logits, target = make_masks(task, size=30)
    theirs = segmentation.DiceScore(4, include_background=labels is None, average=average)
    if not hasattr(theirs, "aggregation_level"):
        pytest.skip("this torchmetrics scores empty masks otherwise")
    wanted = theirs(*map(torch.tensor, one_hot_masks(task, logits, target)))
    ours = Dice(task, average=average, labels=labels, class_dim=1)
    np.testing.assert_allclose(ours(logits, target), wanted, atol=1e-6)


@pytest.mark.parametrize("empty", ["skip", "one"])
@pytest.mark.parametrize("task", TASKS)
def test_dice_with_masks_ignored_pixels_and_weights(either_path, monkeypatch, task, empty):
    monkeypatch.setattr(sample_scores, "_CELLS_AT_ONCE", 20)
    logits, target = make_masks(task)
    predicted, true = one_hot_masks(task, logits, target)
    generator = torch.Generator().manual_seed(0)
    mask, known = torch.rand(2, *target.shape, generator=generator) < 0.8
    mask[0] = False
    mask[1, 0] = False  # For a multilabel task, a whole label.
    weights = (
        torch.rand(12, 5, 6, generator=generator, dtype=torch.float64) * torch.arange(12)[:, None, None].cos() ** 2
    )
    extras = {"mask": mask, "weights": weights}
    report = evaluate([Dice(empty=empty)], logits, target.where(known, 255), extras, task=task, ignore_index=255)

    valid = (mask & known).reshape(12, -1, 30).numpy()
    pixel_weights = weights.reshape(12, 30).numpy()
    table = dice_table(predicted, true, empty, valid * pixel_weights[:, None])
    image_weights = [w[rows].mean() if rows.any() else 0 for w, rows in zip(pixel_weights, valid.any(1), strict=True)]
    by_image = [row[1] if task == "binary" else mean_of(row) for row in table]
    assert_exact(report["dice"], mean_of(by_image, image_weights))
    assert_exact(report.results["dice"].per_class, [mean_of(column, image_weights) for column in table.T])


def test_labels_count_false_positives_on_the_background_and_ignore_index_does_not():
    predicted, target = [[1, 1, 1, 1]], [[0, 0, 1, 1]]
    assert_exact(Dice(num_classes=3, labels=[1, 2])(predicted, target), 2 / 3)
    assert Dice(num_classes=3, ignore_index=0)(predicted, target) == 1


def test_dice_without_any_score_is_nan_with_a_warning():
    metric = pickle.loads(pickle.dumps(Dice("binary")))
    metric.update([[0, 0]], [[0, 0]])
    with pytest.warns(EvalWarning, match="dice of class '1' is NaN"):
        assert metric.compute().isnan()


@pytest.mark.parametrize("zero_division", [0, 1, math.nan])
@pytest.mark.parametrize(("labels", "weighted"), [(None, False), ([0, 2], True)])
def test_multilabel_samples_against_sklearn(either_path, labels, weighted, zero_division):
    data = make_data("multilabel", weighted=weighted)
    options = {"labels": labels, "average": "samples", "zero_division": zero_division}
    scores = SCORES if math.isnan(zero_division) else SCORES | {"jaccard": sk.jaccard_score}
    report = feed(Evaluator(list(scores), **options), data).compute()
    for name, score in scores.items():
        assert_exact(report[name], score(data.target, data.predicted(), sample_weight=data.weights, **options), name)


@pytest.mark.parametrize("zero_division", [0, 1, math.nan])
@pytest.mark.parametrize(("task", "within"), [("binary", "binary"), ("multiclass", "macro"), ("multilabel", "micro")])
def test_samples_is_sklearns_value_of_each_image(task, within, zero_division):
    logits, target = make_masks(task, size=8)
    report = evaluate(list(SCORES), logits, target, task=task, average="samples", zero_division=zero_division)
    images = [
        part.transpose(0, 2, 1) if task == "multilabel" else part.argmax(1)
        for part in one_hot_masks(task, logits, target)
    ]
    for name, score in SCORES.items():
        values = [score(t, p, average=within, zero_division=zero_division) for p, t in zip(*images, strict=True)]
        assert_exact(report[name], mean_of(values), name)


def test_a_sample_of_0_over_0_warns():
    metric = Precision(average="samples")
    metric.update([[0, 0], [1, 1]], [[1, 0], [1, 1]])
    with pytest.warns(EvalWarning, match=r"precision \(in some samples\) is 0/0"):
        assert metric.compute() == 0.5


def test_other_metrics_never_take_samples_for_another_average():
    class Squared(F1Score):
        def formula(self, counts):
            return super().formula(counts) ** 2

    data = make_data("multilabel")
    with pytest.warns(EvalWarning, match="Cannot compute auroc or specificity: average='samples' is for"):
        report = feed(Evaluator(["f1", "auroc", "specificity", "log_loss"], average="samples"), data).compute()
    assert list(report) == ["f1", "log_loss"]
    for kind in (AUROC, Squared):
        with pytest.raises(ValueError, match="average='samples' is for"):
            kind(average="samples").update(*data.tensors())


@pytest.mark.parametrize("task", TASKS)
def test_flattened_pixels_give_no_number(task):
    data = make_data(task)
    for metric in [Dice()] if task == "multilabel" else [Dice(), F1Score(average="samples")]:
        with pytest.warns(EvalWarning, match="each image or sequence whole"):
            assert metric(*data.tensors()).isnan()
        with pytest.raises(ValueError, match="each sample has a single row"):
            metric.compute()


@pytest.mark.parametrize("weighted", [False, True])
def test_the_variance_of_the_mean(weighted):
    logits, target = make_masks("multiclass", size=30)
    weights = np.linspace(0.1, 3, 30) if weighted else np.ones(30)
    collection = MetricCollection(["dice", "f1"], Options.create(class_dim=1))
    collection.pipeline.update(logits, target, weights if weighted else None)
    assert [metric.is_mean_over_samples for metric in collection.metrics.values()] == [True, False]
    overall, per_class = sample_means(collection.metrics["dice"], collection.pipeline.sync(Ranks.alone()).whole)

    table = dice_table(*one_hot_masks("multiclass", logits, target))
    for found, values in ((overall, np.nanmean(table, 1)), ([field[2] for field in per_class], table[:, 2])):
        w, x = weights[~np.isnan(values)], values[~np.isnan(values)]
        mean, size = np.average(x, weights=w), w.sum() ** 2 / (w @ w)
        variance = (
            ((w * (x - mean)) ** 2).sum() / w.sum() ** 2 * size / (size - 1) if weighted else x.var(ddof=1) / size
        )
        assert_exact(list(found), [mean, variance, size])


def test_slices_intervals_and_compare_with_images_of_two_sizes(tmp_path):
    parts = [make_masks("multiclass", 40, shape) for shape in ((5, 6), (7, 3))]
    reports = []
    for gain in (0, 1):
        metrics = ["dice", F1Score(average="samples")]
        options = {"class_names": list("abcd"), "labels": list("bcd"), "intervals": 0.95, "save_predictions": True}
        evaluator = Evaluator(metrics, **options)
        by_image = []
        for size, (logits, target) in enumerate(parts):
            logits = logits + gain * torch.nn.functional.one_hot(target, 4).movedim(-1, 1)
            evaluator.update(logits, target, groups={"size": [size] * 40})
            by_image += [mean_of(row[1:]) for row in dice_table(*one_hot_masks("multiclass", logits, target))]
        evaluator.compute().save(tmp_path / "report.json")
        reports.append(report := Report.load(tmp_path / "report.json"))
        assert_exact(report["dice"], mean_of(by_image))
        assert_exact(report.slice("size", "1")["dice"], mean_of(by_image[40:]))
        standard_error = np.nanstd(by_image) / math.sqrt(np.isfinite(by_image).sum())
        assert np.ptp(report.interval("dice")) == pytest.approx(2 * 1.96 * standard_error, rel=0.25)
    for name, change in compare(*reports).items():
        assert_exact([change.a, change.b], [report[name] for report in reports])
        assert change.interval[0] > 0


@pytest.mark.parametrize(
    ("metric", "worst"), [(Dice(), "ill"), (F1Score(average="samples"), "ill"), (Dice(empty="one"), "well")]
)
def test_a_slice_without_lesions_is_the_worst_only_if_empty_masks_can_score(metric, worst):
    evaluator = Evaluator([metric], task="binary")
    evaluator.update([[1, 0], [1, 0]], [[0, 0], [1, 1]], groups={"state": ["well", "ill"]})
    assert evaluator.compute().worst_slice("state", metric.name)[0] == worst


def test_bad_options():
    with pytest.raises(ValueError, match="'skip_empty_target'"):
        Dice(empty=1)
    with pytest.raises(ValueError, match="tune_threshold='dice'"):
        Evaluator(["dice"], tune_threshold="dice")
