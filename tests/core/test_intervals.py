import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint

from lightning_evalkit import AUROC, Evaluator, Report
from lightning_evalkit.analysis import statistics
from tests.reference import NAMES, TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")


def width(interval):
    return interval[1] - interval[0]


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_proportions_get_wilsons_interval(level):
    data = make_data("binary")
    names = ["accuracy", "precision", "recall", "specificity", "exact_match"]
    report = feed(Evaluator(names, intervals=level), data).compute()
    (tn, fp), (fn, tp) = sk.confusion_matrix(data.target, data.predicted())
    shares = [(tp + tn, len(data)), (tp, tp + fp), (tp, tp + fn), (tn, tn + fp), (tp + tn, len(data))]
    for name, share in zip(names, shares, strict=True):
        assert report.results[name].interval_method == "wilson"
        assert_exact(report.interval(name), proportion_confint(*share, alpha=1 - level, method="wilson"), name)


def test_a_perfect_accuracy_still_has_room_below():
    evaluator = Evaluator(["accuracy"], num_classes=3, intervals=0.95)
    evaluator.update([0, 1, 2] * 5, [0, 1, 2] * 5)
    assert_exact(evaluator.compute().interval("accuracy"), proportion_confint(15, 15, method="wilson"))


@pytest.mark.parametrize("ties", [False, True])
def test_binary_auroc_gets_delongs_interval(ties):
    data = make_data("binary", size=600, ties=ties)
    wins = (np.sign(data.preds[data.target == 1, None] - data.preds[data.target == 0]) + 1) / 2
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    report = feed(Evaluator(intervals=0.95), data).compute()
    assert report.results["auroc"].interval_method == "delong"
    assert_exact(report.interval("auroc"), stats.norm.interval(0.95, wins.mean(), variance**0.5))


def plain_bootstrap(data, names, replicates, **options):
    """Resamples rows and evaluates each resample from scratch. The values are checked elsewhere."""
    rng = np.random.default_rng(0)
    resamples = (data[rng.integers(len(data), size=len(data))] for _ in range(replicates))
    reports = [feed(Evaluator(names, **options), resample, len(data)).compute() for resample in resamples]
    return {name: np.std([report[name] for report in reports]) for name in names}


@pytest.mark.parametrize(
    ("task", "size", "weighted", "average"),
    [
        ("binary", 600, True, "default"),
        ("binary", 4000, False, "default"),
        ("multiclass", 4000, False, "weighted"),
        ("multilabel", 1500, False, "micro"),
    ],
)
def test_the_bootstrap_is_as_wide_as_a_plain_one(task, size, weighted, average):
    data = make_data(task, size=size, classes=3, weighted=weighted)
    # Noise only ever adds to the calibration error, so its spread says little about its interval.
    names = [name for name in NAMES if name != "calibration_error"]
    names += ["auroc_ovo", "top_2_accuracy"] * (task == "multiclass")
    report = feed(Evaluator(names, intervals=0.95, average=average), data, 500).compute()
    for name, spread in plain_bootstrap(data, names, 200, average=average).items():
        low, high = report.interval(name)
        assert low < report[name] < high, name
        assert high - low == pytest.approx(2 * 1.96 * spread, rel=0.2), name


def test_coverage_is_near_the_level():
    population = make_data("multiclass", size=100_000, classes=3)
    truth = {name: expected(name, population) for name in ("accuracy", "f1", "auroc")}
    studies = [population[start : start + 250] for start in range(0, 50_000, 250)]
    reports = [feed(Evaluator(list(truth), intervals=0.95), study, 250).compute() for study in studies]
    for name, value in truth.items():
        covered = np.mean([report.interval(name)[0] <= value <= report.interval(name)[1] for report in reports])
        assert 0.91 <= covered <= 0.985, name


@pytest.mark.parametrize("task", TASKS)
def test_intervals_depend_on_the_seed_but_not_on_order_or_batches(task):
    data, names = make_data(task, size=1200), ["mcc", "average_precision", "log_loss"]
    first = feed(Evaluator(names, intervals=0.95), data, 100).compute()
    again = feed(Evaluator(names, intervals=0.95), data[np.random.default_rng(0).permutation(1200)], 77).compute()
    other = feed(Evaluator(names, intervals=0.95, seed=1), data, 100).compute()
    for name in names:
        assert_exact(first.interval(name), again.interval(name), name)
        assert first.interval(name) != other.interval(name)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_copies_of_a_row_within_a_sample_add_no_certainty(task):
    data = make_data(task, size=400)
    plain = feed(Evaluator(task=task, intervals=0.95), data).compute()
    tokens = Evaluator(task=task, intervals=0.95)
    tokens.update(np.repeat(data.preds[:, None], 25, 1), np.repeat(data.target[:, None], 25, 1))
    report = tokens.compute()
    for name in report:
        assert width(report.interval(name)) == pytest.approx(width(plain.interval(name)), rel=0.15), name


def test_count_metrics_of_a_large_vocabulary():
    rng = np.random.default_rng(0)
    target = rng.integers(5000, size=3000)
    evaluator = Evaluator(["f1", "kappa"], num_classes=5000, intervals=0.95)
    evaluator.update(np.where(rng.random(3000) < 0.7, target, 0), target)
    assert width(evaluator.compute().interval("kappa")) == pytest.approx(2 * 1.96 * (0.21 / 3000) ** 0.5, rel=0.15)


@pytest.mark.parametrize(
    ("options", "target", "name", "reason"),
    [
        ({}, [0, 1, 1], "f1", "intervals=0.95"),
        ({"intervals": 0.95, "average": None}, [0, 1, 1], "f1", "one value per class"),
        ({"intervals": 0.95}, [1, 1, 1], "auroc", "undefined"),
        ({"intervals": 0.95}, [0, 1, 1], "auroc", "two positives and two negatives"),
        ({"intervals": 0.95}, [0, 0, 0], "recall", "0/0"),
        ({"intervals": 0.95, "tune_threshold": "f1"}, [0, 1, 1], "f1_tuned", "optimistic"),
    ],
)
def test_a_missing_interval_says_why(options, target, name, reason):
    evaluator = Evaluator(**options)
    evaluator.update([0.2, 0.7, 0.4], target)
    with pytest.raises(ValueError, match=reason):
        evaluator.compute().interval(name)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_a_flawless_result_on_few_samples_is_not_certain(task):
    target = np.arange(12) % (2 if task == "binary" else 3)
    evaluator = Evaluator(intervals=0.95)
    evaluator.update(target * 0.8 + 0.1 if task == "binary" else np.eye(3)[target], target)
    report = evaluator.compute()
    wilson_low, _ = proportion_confint(*[6 if task == "binary" else 12] * 2, method="wilson")
    # F1 is 2J / (1 + J) of Jaccard's proportion J.
    assert report.interval("f1") == pytest.approx(
        (2 * wilson_low / (1 + wilson_low) if task == "binary" else wilson_low, 1)
    )
    low, high = report.interval("auroc")
    assert 0.5 < low < 0.8 and high == 1


def test_delong_by_name_is_delongs_also_where_it_does_not_hold():
    scores, target = np.array([0.1, 0.2, 0.3, 0.5, 0.4, 0.8, 0.9]), np.array([0, 0, 0, 0, 1, 1, 1])
    evaluator = Evaluator({"auto": AUROC(), "delong": AUROC(interval_method="delong")}, intervals=0.95)
    evaluator.update(scores, target)
    report = evaluator.compute()
    wins = scores[4:, None] > scores[:4]
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    assert_exact(report.interval("delong"), (11 / 12 - stats.norm.ppf(0.975) * variance**0.5, 1))
    assert [result.interval_method for result in report.results.values()] == ["newcombe", "delong"]
    assert report.interval("auto")[0] < report.interval("delong")[0] - 0.1
    assert "newcombe" in str(report)

    evaluator.reset()
    evaluator.update(target * 0.5, target)
    assert evaluator.compute().interval("delong") == (1, 1)


def test_delong_by_name_needs_a_whole_binary_area():
    with pytest.raises(ValueError, match="whole area"):
        AUROC(interval_method="delong", max_fpr=0.1)
    with pytest.raises(ValueError, match="not supported"):
        AUROC(interval_method="DeLong")
    with pytest.raises(ValueError, match="for a binary task"):
        Evaluator([AUROC(interval_method="delong")]).update(np.eye(3), [0, 1, 2])


def test_ten_positives_are_covered():
    rng = np.random.default_rng(0)
    names = ["auroc", "average_precision", "f1", "calibration_error"]

    def evaluate(copies, **options):
        target = np.arange(110 * copies) < 10 * copies
        evaluator = Evaluator(names, **options)
        # These logits are calibrated.
        evaluator.update(2.2 * (rng.normal(size=len(target)) + 2.2 * (target - 0.5)) + np.log(0.1), target)
        return evaluator.compute()

    truth = dict(evaluate(2000)) | {"calibration_error": 0}
    reports = [evaluate(1, intervals=0.95) for _ in range(120)]
    for name, value in truth.items():
        assert np.mean([r.interval(name)[0] <= value <= r.interval(name)[1] for r in reports]) >= 0.93, name


def test_the_interval_of_a_macro_f1_allows_for_its_bias():
    rng = np.random.default_rng(0)
    held = []
    for _ in range(40):
        target = rng.integers(300, size=3000)
        evaluator = Evaluator(["f1"], num_classes=300, intervals=0.95)
        evaluator.update(np.where(rng.random(3000) < 0.8, target, (target + rng.integers(1, 300, 3000)) % 300), target)
        low, high = evaluator.compute().interval("f1")
        held.append(low <= 0.8 <= high)
    assert np.mean(held) >= 0.92


@pytest.mark.parametrize("task", TASKS)
def test_each_class_has_the_interval_of_its_own_binary_task(task, tmp_path):
    data = make_data(task, size=400, classes=3, logits=False)
    names = ["precision", "recall", "specificity", "f1", "jaccard", "auroc"]
    class_names = ["cat", "dog", "0"][: 2 if task == "binary" else 3]
    feed(Evaluator(names, intervals=0.9, class_names=class_names, average=None), data).compute().save(tmp_path / "r")
    report = Report.load(tmp_path / "r")

    def of_dog(values):
        return {"binary": values, "multiclass": values == 1}.get(task, values[..., 1])

    by_labels = Evaluator(names[:-1], intervals=0.9)
    by_labels.update(of_dog(data.predicted()).astype(int), of_dog(data.target))
    by_scores = Evaluator(["auroc"], intervals=0.9)
    by_scores.update(data.preds if task == "binary" else data.preds[:, 1], of_dog(data.target))
    for name in names:
        alone = (by_scores if name == "auroc" else by_labels).compute()
        assert report.interval(name, "dog") == report.interval(name, 1) == pytest.approx(alone.interval(name)), name
    table = report.to_pandas().set_index(["metric", "class"])
    assert tuple(table.loc[("recall", "dog"), ["low", "high"]]) == report.interval("recall", "dog")


def test_a_class_is_resampled_where_it_has_no_formula():
    data = make_data("multiclass", size=900, classes=3)
    plain = feed(Evaluator(["recall", "auroc"], intervals=0.95), data).compute()
    weighted = Evaluator(["recall", "auroc", "average_precision"], intervals=0.95)
    weighted.update(data.preds, data.target, weights=np.full(900, 5.0))
    report = weighted.compute()
    for name in plain:
        assert report.interval(name, 2) == pytest.approx(plain.interval(name, 2), abs=0.015)
    low, high = report.interval("average_precision", 2)
    assert low < report.per_class("average_precision")["2"] < high < low + 0.2


def test_a_missing_interval_of_a_class_says_why():
    evaluator = Evaluator(["recall", "log_loss"], intervals=0.95, class_names=["a", "b", "c"])
    evaluator.update(np.eye(3)[[0, 1, 1]], [0, 1, 0])
    report = evaluator.compute()
    with pytest.raises(ValueError, match="'c': too few samples"):
        report.interval("recall", "c")
    with pytest.raises(KeyError, match="no class 'd'"):
        report.interval("recall", "d")
    with pytest.raises(ValueError, match="one number for all classes"):
        report.interval("log_loss", "a")


@pytest.mark.parametrize("degrees", [1, 2, 3, 9, 50.5, 10_000])
def test_students_distribution(degrees):
    assert statistics.student_t(0.95, degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=2e-3)
    for t in (0, 0.3, 2, 7):
        assert statistics.student_p_value(t, 1, degrees) == pytest.approx(2 * stats.t.sf(t, degrees), rel=1e-6)


def test_a_slice_in_which_one_sample_counts_has_no_interval():
    evaluator = Evaluator(["calibration_error"], intervals=0.95)
    evaluator.update([0.2, 0.7, 0.6, 0.1], [0, 1, 1, 0], weights=[1, 1, 1, 0], groups={"site": list("aabb")})
    with pytest.raises(ValueError, match="only one sample counts"):
        evaluator.compute().slice("site", "b").interval("calibration_error")
