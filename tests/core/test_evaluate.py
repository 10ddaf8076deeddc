"""`evaluate` takes predictions and labels as people have them, and never guesses silently."""

import inspect
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.distributed as dist
from sklearn import metrics as sk

from lightning_evalkit import Evaluator, EvalWarning, F1Score, Recall, compare, evaluate, summarize
from tests.ranks import run_ranks
from tests.reference import TASKS, assert_exact, make_data

pytestmark = pytest.mark.filterwarnings("error::lightning_evalkit.EvalWarning")

DATA = make_data("multiclass", 90, classes=3, logits=False)
BINARY = make_data("binary", 90, logits=False)
LABELS = make_data("multilabel", 90, classes=3, logits=False)
NAMES = np.array(["owl", "cat", "dog"])
TRUE, PREDICTED = NAMES[DATA.target], NAMES[DATA.predicted()]
SCORES = pd.DataFrame(DATA.preds, columns=NAMES)


def quick(*arguments, **options):
    return evaluate(*arguments, **{"intervals": None, **options})


def assert_of_data(report, names=NAMES):
    """The values of `DATA`, with its classes under these names."""
    recalls = sk.recall_score(DATA.target, DATA.predicted(), average=None)
    assert report.per_class("recall") == pytest.approx(dict(zip(map(str, names), recalls, strict=True)))
    assert_exact(report["f1"], sk.f1_score(DATA.target, DATA.predicted(), average="macro"))
    if report.scores != "labels":
        assert_exact(report["auroc"], sk.roc_auc_score(DATA.target, DATA.preds, multi_class="ovr"))


def assert_of_binary(report, names):
    assert (report.task, report.class_names) == ("binary", names)
    assert_exact(report["f1"], sk.f1_score(BINARY.target, BINARY.predicted()))
    if report.scores != "labels":
        assert_exact(report["auroc"], sk.roc_auc_score(BINARY.target, BINARY.preds))


def test_two_lists_of_words():
    report = evaluate(["cat", "dog"], ["cat", "cat"], zero_division=0)
    assert dict(report) == {"accuracy": 0.5, "precision": 0.5, "recall": 0.25, "f1": pytest.approx(1 / 3)}
    assert report.confidence == 0.95 and report.predictions.to_pandas()["id"].tolist() == [1, 0]


# For each option of Evaluator and each argument of update: the task, and the arguments that try it.
SAMPLES = np.arange(90)
TRIALS = {
    "task": ("binary", {"task": "multilabel"}),
    "num_classes": ("multiclass", {"num_classes": 3}),
    "num_labels": ("multilabel", {"num_labels": 3}),
    "threshold": ("multilabel", {"threshold": [0.3, 0.5, 0.6]}),
    "average": ("multiclass", {"average": "weighted"}),
    "labels": ("multiclass", {"labels": [2, 0]}),
    "ignore_index": ("multiclass", {"ignore_index": 1}),
    "zero_division": ("binary", {"zero_division": 1, "threshold": 1.0}),
    "scores": ("binary", {"scores": "logits"}),
    "class_names": ("multiclass", {"class_names": {0: "a", 1: "b", 2: "c"}}),
    "class_dim": ("multiclass", {"class_dim": 1}),
    "intervals": ("binary", {"intervals": 0.8}),
    "tune_threshold": ("binary", {"tune_threshold": "f1"}),
    "calibrate": ("multiclass", {"calibrate": "temperature"}),
    "temperature": ("binary", {"temperature": 2.0, "threshold": 0.6}),
    "aggregate": ("binary", {"aggregate": "mean", "unit": SAMPLES // 9 * 2 + BINARY.target}),
    "save_predictions": ("binary", {"save_predictions": False}),
    "max_score_bytes": ("binary", {"max_score_bytes": 100, "save_predictions": False}),
    "seed": ("multiclass", {"seed": 5, "intervals": 0.9}),
    "loader": ("binary", {"loader": None}),
    "process_group": ("binary", {"process_group": None}),
    "weights": ("multiclass", {"weights": SAMPLES % 4}),
    "ids": ("binary", {"ids": SAMPLES[::-1] + 7}),
    "groups": ("multiclass", {"groups": {"site": SAMPLES % 2}}),
    "mask": ("multilabel", {"mask": np.arange(270).reshape(90, 3) % 4 > 0}),
    "unit": ("binary", {"unit": SAMPLES // 2, "intervals": 0.95}),
    "inputs": ("binary", {"inputs": [f"text {sample}" for sample in SAMPLES]}),
    "decode": ("multiclass", {"inputs": SAMPLES[:, None], "decode": str}),
}
OF_UPDATE = inspect.signature(Evaluator.update).parameters.keys() - {"self", "preds", "target"}


@pytest.mark.parametrize("name", sorted(inspect.signature(Evaluator).parameters.keys() - {"metrics"} | OF_UPDATE))
def test_it_takes_every_option_and_argument_of_the_evaluator(name):
    warnings.simplefilter("ignore")
    task, given = TRIALS[name]
    data = {"binary": BINARY, "multiclass": DATA, "multilabel": LABELS}[task]
    arguments = {"ids": SAMPLES} | {key: value for key, value in given.items() if key in OF_UPDATE}
    options = {"save_predictions": True} | {key: value for key, value in given.items() if key not in OF_UPDATE}
    evaluator = Evaluator(**options)
    evaluator.update(data.preds, data.target, **arguments)
    wanted = evaluator.compute()
    report = quick(data.preds, data.target, **given)
    assert repr(report) == repr(wanted) and dict(report) == dict(wanted)
    assert (report.predictions is None, report.mistakes) == (wanted.predictions is None, wanted.mistakes)


def on_own_data():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_gather", "all_reduce"):
            patch.delattr(dist, name)
        size = 30 * (dist.get_rank() + 1)
        return evaluate(DATA.preds[:size], DATA.target[:size], ["accuracy", "auroc"])["accuracy"]


def test_it_makes_no_collective():
    wanted = [sk.accuracy_score(DATA.target[:size], DATA.predicted()[:size]) for size in (30, 60)]
    assert run_ranks(on_own_data, 2) == pytest.approx(wanted)


COLUMNS = {
    "list": list,
    "objects": lambda values: values.astype(object),
    "bytes": lambda values: values.astype(bytes),
    "pandas": pd.Series,
    "pandas string": lambda values: pd.Series(values, dtype="string"),
    "pandas category": lambda values: pd.Series(values, dtype="category"),
    "pandas Categorical": pd.Categorical,
    "pandas Index": pd.Index,
    "pandas DataFrame": lambda values: pd.DataFrame({"label": values}),
    "polars": pl.Series,
    "polars Categorical": lambda values: pl.Series(values, dtype=pl.Categorical),
    "polars Enum": lambda values: pl.Series(values, dtype=pl.Enum(["dog", "owl", "cat"])),
}


@pytest.mark.parametrize("convert", COLUMNS.values(), ids=COLUMNS)
def test_text_in_any_container(convert):
    assert_of_data(quick(convert(PREDICTED), convert(TRUE)))
    assert_of_data(quick(SCORES, convert(TRUE)))


NUMBERS = {
    "tensor": torch.tensor,
    "list of tensors": lambda values: list(torch.tensor(values)),
    "floats": lambda values: values.astype(float),
    "Int64": lambda values: pd.Series(values, dtype="Int64"),
    "Float32": lambda values: pd.Series(values, dtype="Float32"),
    "category": lambda values: pd.Series(values, dtype="category"),
    "polars": pl.Series,
    "column": lambda values: values[:, None],
}


@pytest.mark.parametrize("convert", NUMBERS.values(), ids=NUMBERS)
def test_numbers_from_one_in_any_container(convert):
    assert_of_data(quick(convert(DATA.predicted() + 1), convert(DATA.target + 1)), [1, 2, 3])
    assert_of_data(quick(torch.tensor(DATA.preds, requires_grad=True), convert(DATA.target + 1)), [1, 2, 3])


def test_columns_are_matched_by_name():
    shuffled = SCORES[["dog", "owl", "cat"]]
    assert_of_data(quick(shuffled, TRUE))
    assert_of_data(quick(pl.DataFrame({name: shuffled[name].to_numpy() for name in shuffled}), TRUE))
    assert_of_data(quick(shuffled.add_prefix("p_"), TRUE))
    assert_of_data(quick(shuffled.astype("Float64").add_suffix(" score"), TRUE))
    assert_of_data(quick(shuffled, DATA.target, class_names=NAMES))
    for names in ([2, 0, 1], ["2", "0", "1"], ["p2", "p0", "p1"], [2.0, 0.0, 1.0]):
        assert_of_data(quick(shuffled.set_axis(names, axis=1), DATA.target), [0, 1, 2])
    assert_of_data(quick(shuffled.set_axis([30, 10, 20], axis=1), DATA.target * 10 + 10), [10, 20, 30])


def test_columns_name_the_classes_of_indices_and_numbered_ones_have_no_names():
    assert_of_data(quick(SCORES, DATA.target))
    assert_of_data(quick(pd.DataFrame(DATA.preds), DATA.target + 1), [1, 2, 3])
    assert_of_data(quick(pl.DataFrame(DATA.preds), DATA.target + 1), [1, 2, 3])


def test_columns_without_names_are_sorted_labels_and_a_warning_says_so():
    in_sorted_order = DATA.preds[:, np.argsort(NAMES)]
    with pytest.warns(EvalWarning, match=r"sorted order.*class_names=\['cat', 'dog', 'owl'\]"):
        report = quick(in_sorted_order, TRUE)
    assert_of_data(report)
    assert list(report.notes) == ["assumed classes"]
    assert_of_data(quick(DATA.preds, TRUE, class_names=NAMES))


def test_indices_beside_names():
    assert_of_data(quick(DATA.predicted(), TRUE, class_names=NAMES))
    assert_of_data(quick(PREDICTED, DATA.target, class_names=NAMES))
    assert_of_data(quick(DATA.preds, DATA.target + 1, class_names=NAMES))
    assert_of_data(quick(DATA.preds, np.array([7, 3, 5])[DATA.target], class_names=[7, 3, 5]), [7, 3, 5])


@pytest.mark.parametrize("pair", [[0, 1], [False, True], [-1, 1], [0.0, 1.0], [-1.0, 1.0]])
def test_one_is_positive(pair):
    pair = np.array(pair)
    names = [str(label) for label in (pair if pair.dtype == bool else pair.astype(int))]
    assert_of_binary(quick(BINARY.preds, pair[BINARY.target]), names)
    report = quick(pair[BINARY.predicted()], pair[BINARY.target], ["f1"])
    assert (report.class_names, report["f1"]) == (names, pytest.approx(sk.f1_score(BINARY.target, BINARY.predicted())))


@pytest.mark.parametrize("pair", [[1, 2], [2, 1], [1, 0], ["spam", "ham"]])
def test_pos_label(pair):
    target = np.array(pair)[BINARY.target]
    names = list(map(str, pair))
    both = pd.DataFrame({pair[1]: BINARY.preds, pair[0]: 1 - BINARY.preds})
    for preds in (BINARY.preds, np.array(pair)[BINARY.predicted()], both):
        assert_of_binary(quick(preds, target, pos_label=pair[1]), names)


def test_a_positive_class_without_pos_label():
    target = np.array(["spam", "ham"])[BINARY.target]
    assert_of_binary(quick(pd.DataFrame({"ham": BINARY.preds}), target), ["spam", "ham"])
    assert_of_binary(quick(pl.Series("ham", BINARY.preds), target), ["spam", "ham"])
    assert_of_binary(quick(BINARY.preds, target, class_names=["spam", "ham"]), ["spam", "ham"])
    assert_of_binary(quick(BINARY.preds >= 0.5, target, pos_label="ham"), ["spam", "ham"])


def test_two_other_labels_are_averaged():
    report = quick(BINARY.predicted() + 1.0, BINARY.target + 1)
    assert report.results["f1"].average == "macro"
    assert_exact(report["f1"], sk.f1_score(BINARY.target, BINARY.predicted(), average="macro"))


def test_categories_give_the_order_and_unused_ones_change_no_average():
    grades = ["low", "medium", "high", "unused"]
    target = pd.Categorical(np.array(grades)[DATA.target], grades, ordered=True)
    report = quick(np.array(grades)[DATA.predicted()], target, ["kappa_quadratic", "f1"])
    assert report.class_names == grades
    assert_exact(report["kappa_quadratic"], sk.cohen_kappa_score(DATA.target, DATA.predicted(), weights="quadratic"))
    assert_exact(report["f1"], sk.f1_score(DATA.target, DATA.predicted(), average="macro"))
    two_used = pd.Categorical(np.array(grades)[BINARY.target], grades)
    assert_of_binary(quick(BINARY.preds, two_used, pos_label="medium"), ["low", "medium"])


@pytest.mark.parametrize(("names", "listed"), [(NAMES, ["dog", "owl"]), ([1, 2, 3], [1, 2]), ([-1, 0, 1], [-1, 9])])
def test_labels_are_the_users_own(names, listed):
    true, predicted = np.array(names)[DATA.target], np.array(names)[DATA.predicted()]
    wanted = sk.f1_score(true, predicted, labels=listed, average="macro", zero_division=0)
    assert_exact(quick(predicted, true, ["f1"], labels=listed, zero_division=0)["f1"], wanted)
    if -1 not in listed:
        assert_exact(quick(predicted, true, [F1Score(labels=listed)])["f1"], wanted)


@pytest.mark.parametrize("unknown", [-100, 0, np.nan, "?", None])
def test_ignore_index_is_the_users_own_label(unknown):
    names = NAMES if unknown in ("?", None) else [1, 2, 3]
    target = [*np.array(names)[DATA.target].tolist(), unknown]
    ignore_index = np.nan if unknown is None else unknown
    scores = pd.DataFrame([*DATA.preds, [np.nan] * 3], columns=names)
    assert_of_data(quick(scores, target, ignore_index=ignore_index), names)
    assert_of_data(quick(scores, target, mask=np.arange(91) < 90), names)


def test_multilabel_frames_with_mixed_columns():
    target = pd.DataFrame(LABELS.target, columns=NAMES).astype({"owl": bool, "cat": "Int8", "dog": "boolean"})
    scores = pd.DataFrame(LABELS.preds, columns=NAMES)[["dog", "owl", "cat"]]
    wanted = dict(zip(NAMES, sk.f1_score(LABELS.target, LABELS.predicted(), average=None), strict=True))
    for pair in [(scores, target), (scores >= 0.5, target), (scores.add_prefix("p_"), target.add_prefix("y_"))]:
        assert quick(*pair).per_class("f1") == pytest.approx(wanted)
    signs = quick(2 * LABELS.predicted() - 1, 2 * LABELS.target - 1, class_names=NAMES)
    assert signs.per_class("f1") == pytest.approx(wanted)

    at_thresholds = quick(scores, target, threshold=[0.5, 0.0, 0.5], class_names=["cat", "dog", "owl"])
    all_positive = sk.f1_score(LABELS.target[:, 2], np.ones(90))
    assert at_thresholds.per_class("f1") == pytest.approx(wanted | {"dog": all_positive})
    numbered = target.set_axis([7, 0, 1], axis=1)
    assert_exact(quick(LABELS.preds, numbered, [F1Score(labels=[0])])["f1"], wanted["cat"])

    known = pd.DataFrame({"dog": SAMPLES < 50, "cat": True, "owl": True})
    wanted["dog"] = sk.f1_score(LABELS.target[:50, 2], LABELS.predicted()[:50, 2])
    assert quick(scores, target, mask=known).per_class("f1") == pytest.approx(wanted)
    assert quick(scores, target.where(known), ignore_index=np.nan).per_class("f1") == pytest.approx(wanted)


def test_sequences_of_different_lengths():
    cuts = [5, 5, 30, 41]
    for preds in (np.split(DATA.preds, cuts), list(torch.tensor(DATA.preds).tensor_split(cuts))):
        report = quick(preds, [part.tolist() for part in np.split(DATA.target, cuts)])
        assert_of_data(report, [0, 1, 2])
        assert (report.num_samples, report.num_rows) == (5, 90)
    assert_of_data(quick(pd.Series(np.split(PREDICTED, cuts)), pl.Series([list(p) for p in np.split(TRUE, cuts)])))
    assert_of_binary(quick(np.split(BINARY.preds, cuts), np.split(BINARY.target, cuts)), ["0", "1"])
    assert_of_data(quick(DATA.predicted().reshape(9, 10), DATA.target.reshape(9, 10)), [0, 1, 2])


def test_a_column_that_holds_a_sequence_for_each_sample():
    frame = pd.DataFrame({"scores": list(DATA.preds), "label": DATA.target})
    assert_of_data(quick(frame["scores"], frame["label"]), [0, 1, 2])
    tokens = pl.DataFrame({"predicted": DATA.predicted().reshape(9, 10), "true": DATA.target.reshape(9, 10)})
    assert_of_data(quick(tokens[["predicted"]], tokens["true"]), [0, 1, 2])


def test_images_with_one_channel():
    assert_of_binary(quick(BINARY.preds.reshape(3, 1, 5, 6), BINARY.target.reshape(3, 5, 6)), ["0", "1"])


def test_tags_for_entities():
    true = [["O", "B-PER", "I-PER", "O"], ["B-LOC"], ["B-PER", "O"]]
    predicted = [["O", "B-PER", "O", "O"], ["B-LOC"], ["B-PER", "B-ORG"]]
    report = evaluate(predicted, true, ["entity_f1"])
    assert report["entity_f1"] == pytest.approx(2 * 2 / (4 + 3))
    assert report.per_class("entity_f1") == {"LOC": 1, "ORG": 0, "PER": 0.5}
    assert quick(predicted, true, ["entity_f1"], labels=["PER"])["entity_f1"] == 0.5


@pytest.mark.parametrize("library", [pd, pl])
def test_the_other_arguments_from_a_frame(library):
    frame = library.DataFrame(
        {"id": SAMPLES + 100.0, "site": NAMES[SAMPLES % 2], "patient": SAMPLES // 3, "weight": SAMPLES % 4 / 2}
    )
    extras = {"ids": frame["id"], "unit": frame["patient"], "weights": frame["weight"], "mask": frame["patient"] > 0}
    rows = (SAMPLES > 2) & (SAMPLES % 2 == 1)
    wanted = sk.accuracy_score(TRUE[rows], PREDICTED[rows], sample_weight=SAMPLES[rows] % 4)
    for groups in (frame[["site"]], frame["site"], {"site": frame["site"]}):
        report = quick(SCORES, TRUE, ["accuracy"], groups=groups, **extras)
        assert_exact(report.slice("site", "cat")["accuracy"], wanted)
        assert report.predictions.ids.tolist() == list(range(100, 190)) and not report.ids_are_indices


def test_its_reports_can_be_compared():
    first, second = quick(SCORES, TRUE, ["accuracy"]), quick(SCORES[::-1].reset_index(drop=True), TRUE, ["accuracy"])
    assert abs(compare(first, second)["accuracy"].difference) == pytest.approx(first["accuracy"] - second["accuracy"])


SERIES = pd.Series(TRUE)
WORDS = ["a", "b", "a"]
ERRORS = [
    ((SERIES, SERIES[::-1]), {}, r"another order.*target\.loc\[preds\.index\]"),
    ((SERIES, SERIES.set_axis(SAMPLES + 5)), {}, r"preds is numbered from 0.*pass target\.reset_index"),
    ((SERIES, SERIES[3:]), {}, "preds has 90 rows and target has 87"),
    ((SERIES[1:4], SERIES[5:8]), {}, "at position 0, preds has 1 and target has 5"),
    *(((SCORES, TRUE), {name: SERIES[::-1]}, f"preds and {name} are") for name in ("ids", "unit", "weights", "mask")),
    ((SCORES, TRUE), {"groups": SERIES.to_frame("site")[::-1]}, r"preds and groups\['site'\] are"),
    ((WORDS, ["a", None, np.nan]), {}, "target has 2 missing values.*position 1"),
    (([0, 1], pd.Series([1, pd.NA], dtype="Int64")), {}, "target has 1 missing value"),
    ((pl.Series([0.5, None]), [0, 1]), {}, "preds has 1 missing value"),
    (([[0.5, 0.5], [np.nan, 1]], [0, 1]), {}, "preds has 1 missing value"),
    ((WORDS, WORDS), {"groups": {"site": ["x", None, None]}}, r"groups\['site'\] has 2 missing"),
    ((WORDS, ["a", 1, "b"]), {}, "mixes numbers and text"),
    (([0.2, 0.9], [1, 2]), {}, "pos_label=2 or pos_label=1"),
    (([0.2, 0.9], ["no", "yes"]), {}, "pos_label='yes' or pos_label='no'"),
    ((pd.DataFrame([[0.5, 0.2], [0.5, 0.9]])[1], [1, 2]), {}, "pos_label=2 or"),
    ((WORDS, WORDS), {"average": "binary"}, "pos_label='b' or"),
    ((WORDS, WORDS), {"pos_label": "c"}, "the classes are 'a', 'b'"),
    ((pd.Series([0.2, 0.9, 0.3], name="a"), WORDS), {"pos_label": "b"}, "names the other class"),
    ((SCORES, TRUE), {"pos_label": "cat"}, r"labels=\['cat'\]"),
    ((BINARY.preds, TRUE), {}, "one score for each sample"),
    (([0.0, 1.0, 2.0], [0, 1, 1]), {}, "could be scores or labels"),
    (([0, 1, 0], WORDS), {}, "class_names"),
    (([0, 1], [0.2, 0.7]), {}, "swapped"),
    (([[1, 2]], [[1, -100]]), {}, "Set ignore_index=-100"),
    (([[0.1, 0.7]], [[1, -100]]), {"ignore_index": -100}, "padded tokens or labels"),
    ((SCORES.rename(columns={"cat": "Cat"}), TRUE), {}, "target has 'cat', but the columns"),
    ((SCORES.set_axis([1, 2, 3], axis=1), DATA.target), {}, "target has 0, but the columns"),
    ((SCORES.set_axis(["p2", "p1", "p3"], axis=1), DATA.target), {}, "but the columns of preds are 'p2'"),
    ((SCORES, SCORES[NAMES[::-1]] > 0.2), {"threshold": [0.1, 0.2, 0.3]}, "which threshold"),
    ((SCORES.assign(label=TRUE), TRUE), {}, "Column 'label' of preds holds text"),
    ((DATA.preds[:3], WORDS), {}, "target has 2 labels"),
    ((DATA.preds, pd.Categorical(TRUE, NAMES)), {}, r"class_names=\['owl', 'cat', 'dog'\] or"),
    ((SCORES, pd.DataFrame(LABELS.target, columns=list("abc"))), {}, "matched by name"),
    ((WORDS, WORDS), {"labels": [0]}, "labels has 0"),
    (([["a"], ["a", "b"]], [["a", "b"], ["a"]]), {}, "differ in the length of 2 samples"),
    (([{"a"}], [{"a"}]), {}, "column of 0 and 1"),
    (([0, 1], [0, 1, 1]), {}, "2 and 3 samples"),
    (([], []), {}, "is empty"),
    (("cat", "cat"), {}, "but is a str"),
    ((WORDS, WORDS), {"groups": [1, 2, 3]}, "pass unit"),
    ((WORDS, WORDS), {"mask": [1, 2, 1]}, "mask has 1 bad value"),
    ((WORDS, WORDS), {"loader": []}, "use Evaluator"),
]


@pytest.mark.parametrize(("arguments", "options", "message"), ERRORS, ids=[error[2][:30] for error in ERRORS])
def test_errors(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        quick(*arguments, **options)


def test_an_unknown_option():
    with pytest.raises(TypeError, match="called weights"):
        evaluate([0], [0], sample_weight=[1])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((["cat", "dog"], ["Cat ", "dog"]), "similar labels", "'Cat ' and 'cat'"),
        ((DATA.predicted(), DATA.target + 1), "only predicted", "preds has 0"),
        ((["x", "y"], ["a", "b"]), "only predicted", "same names"),
        ((DATA.preds[:2], [1, 2]), "assumed classes", "0 never occurs"),
        ((pd.DataFrame({"yes": [0.9, 0.2], "no": [0.1, 0.8]}), [1, 0]), "assumed classes", "'yes' was taken for"),
        ((PREDICTED, TRUE, ["kappa_linear"]), "alphabetical order", "lowest to highest"),
        ((np.split(DATA.preds, [32, 64]), np.split(DATA.target, [32, 64])), "batches", "torch.cat"),
    ],
)
def test_warnings(arguments, code, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = quick(*arguments)
    assert message in report.notes[code] and report.notes[code] in [str(warning.message) for warning in caught]
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize("task", TASKS)
def test_the_users_data_stays_as_it_is(task):
    data = make_data(task, 60)
    preds, target = data.preds.copy(), data.target.copy()
    report = quick(preds, target)
    assert (preds == data.preds).all() and (target == data.target).all()
    preds[:] = 0
    assert (report.predictions.scores.ravel() == data.preds.ravel()).all()


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, pd.Categorical, pl.Series])
def test_the_evaluator_and_the_modules_take_names(convert):
    for preds in (convert(PREDICTED), torch.tensor(DATA.preds), DATA.predicted()):
        evaluator = Evaluator(["f1", "recall", *["auroc"] * (np.ndim(preds) == 2)], class_names=NAMES)
        evaluator.update(preds, convert(TRUE))
        assert_of_data(evaluator.compute())
    value = Recall(class_names=["spam", "ham"])(BINARY.preds, convert(np.array(["spam", "ham"])[BINARY.target]))
    assert_exact(value, sk.recall_score(BINARY.target, BINARY.predicted()))


def test_names_of_tokens_and_bad_names():
    evaluator = Evaluator(["recall"], class_names=["a", "b"])
    evaluator.update([["b", "a"], ["b", "b"]], [["b", "b"], ["b", "[PAD]"]], mask=[[1, 1], [1, 0]])
    for target, message in [(["a", "c"], "target has 'c', but class_names"), (["a", None], "1 value that")]:
        with pytest.raises(ValueError, match=message):
            evaluator.update(["a", "b"], target)
    assert evaluator.compute()["recall"] == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match="class_names="):
        Evaluator().update([0.5], ["a"])


PERFECT = np.eye(3)[[1, 2, 0]] * 0.7 + 0.1  # For cat, dog and owl, with the columns owl, cat and dog.
ANIMALS = ["cat", "dog", "owl"]


@pytest.mark.parametrize("columns", [["Owl", "Cat", "Dog"], [2, 0, 1], ["prob-owl", "prob-cat", "prob-dog"]])
def test_columns_that_name_their_classes_loosely_are_never_taken_by_position(columns):
    assert quick(pd.DataFrame(PERFECT, columns=columns), ANIMALS, class_names=ANIMALS)["accuracy"] == 1
    assert quick(pd.DataFrame(PERFECT, columns=["p/2", "p/0", "p/1"]), [0, 1, 2])["accuracy"] == 1
    with pytest.raises(ValueError, match="Make them the same names"):
        quick(pd.DataFrame(PERFECT, columns=["is owl", "cat?", "a dog"]), ANIMALS, class_names=ANIMALS)


@pytest.mark.parametrize("library", [pd, pl])
def test_an_evaluator_puts_named_columns_in_the_order_of_its_classes(library):
    evaluator = Evaluator(["accuracy"], class_names=ANIMALS)
    evaluator.update(library.DataFrame(dict(zip(["owl", "cat", "dog"], PERFECT.T, strict=True))), ANIMALS)
    assert evaluator.compute()["accuracy"] == 1


def test_readings_that_would_invert_the_result_are_not_silent():
    with pytest.raises(ValueError, match="could be scores or labels"):
        quick([1.0, 0, 0, 1], [1, 0, 0, 1], pos_label=0)
    with pytest.warns(EvalWarning, match="pos_label='no'"):
        quick(pd.DataFrame({"p_no": [0.9, 0.2]}), ["no", "yes"], pos_label="yes", zero_division=0)
    with pytest.warns(EvalWarning, match="pos_label=0"):
        quick(pd.DataFrame({"p_0": [0.9, 0.2]}), [0, 1], zero_division=0)
    assert quick(pd.DataFrame({"p_0": [0.9, 0.2]}), [0, 1], pos_label=0)["auroc"] == 1
    assert quick(pd.Series([0.1, 0.9, 1.0]).astype("category"), [0, 1, 1])["auroc"] == 1


def test_labels_with_names_on_one_side_only():
    truth = np.array([[1, 0], [0, 1], [1, 1], [0, 0]])
    scores = truth * 0.8 + 0.1
    assert quick(pd.DataFrame(scores)[[1, 0]], pd.DataFrame(truth))["accuracy"] == 1
    with pytest.raises(ValueError, match="could be in either"):
        quick(pd.DataFrame(scores, columns=["a", "b"])[["b", "a"]], truth, class_names=["a", "b"])


def test_reports_are_compared_by_the_names_of_their_classes():
    same = compare(quick(SCORES, TRUE), quick(SCORES[["dog", "owl", "cat"]], TRUE), ["accuracy", "f1"])
    assert [(change.difference, change.p_value) for change in same.values()] == [pytest.approx((0, 1))] * 2
    with_extra = np.where(np.arange(90) < 20, "bat", TRUE)
    reports = {"a": quick(TRUE, TRUE, ["accuracy"]), "b": quick(with_extra, TRUE, ["accuracy"])}
    for order in (["a", "b"], ["b", "a"]):
        change = summarize({name: reports[name] for name in order}, baseline="a").differences["b"]["accuracy"]
        assert change.difference == pytest.approx(-20 / 90) and change.p_value < 0.01
    with pytest.raises(ValueError, match="targets differ"):
        compare(reports["a"], quick(with_extra, TRUE[::-1], ["accuracy"]))
