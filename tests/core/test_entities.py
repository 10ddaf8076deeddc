"""Precision, recall and F1 of whole entities."""

import numpy as np
import pytest
import torch

from lightning_evalkit import EntityF1, Evaluator, EvalWarning, compare
from tests.images_and_entities import IOB, IOBES, entity_counts, entity_f1, make_tags
from tests.reference import assert_exact

pytestmark = pytest.mark.filterwarnings("ignore")
THREE = ["entity_precision", "entity_recall", "entity_f1"]


def indices(text, names=IOBES):
    """Sequences are parted by `|`, and `_` is an ignored token."""
    return [[-100 if tag == "_" else names.index(tag) for tag in part.split()] for part in text.split("|")]


@pytest.mark.parametrize(("names", "strict"), [(IOB, False), (IOB, "IOB2"), (IOBES, False), (IOBES, "IOBES")])
def test_against_a_loop_over_the_tokens(either_path, names, strict):
    predicted, target = make_tags(names, size=150)
    metric = EntityF1(class_names=names, ignore_index=-100, strict=bool(strict), class_dim=-1)
    for rows in torch.arange(150).split(64):
        metric.update(torch.eye(len(names))[predicted[rows]], target[rows])
    assert_exact(metric.compute(), entity_f1(names, predicted, target, strict=strict))


def test_weights_and_a_mask(either_path):
    predicted, target = make_tags(IOB)
    weights = torch.linspace(0, 2, 40)
    value = EntityF1(class_names=IOB)(predicted, target.clamp(0), weights, mask=target >= 0)
    assert_exact(value, entity_f1(IOB, predicted, target, weights=weights))


@pytest.mark.parametrize("average", ["default", "macro", "weighted"])
def test_averages_and_types(average):
    predicted, target = make_tags(IOB)
    evaluator = Evaluator(THREE, class_names=[*IOB, "B-ORG"], ignore_index=-100, average=average)
    evaluator.update(predicted, target)
    report = evaluator.compute()
    right, guessed, true = (np.array([c["PER"], c["LOC"]]) for c in entity_counts(IOB, predicted, target))
    for name, total in zip(THREE, (guessed, true, (guessed + true) / 2), strict=True):
        weights = {"default": total, "macro": None, "weighted": true}[average]
        assert_exact(report[name], np.average(right / total, weights=weights), name)
    by_type = EntityF1(class_names=IOB, ignore_index=-100, average=None)(predicted, target)
    assert_exact(by_type, 2 * right / (guessed + true))
    assert_exact([report.per_class("entity_f1")[kind] for kind in ("PER", "LOC")], by_type)
    for labels in (["LOC"], ["O", "B-LOC", "I-LOC"], [3]):
        assert_exact(EntityF1(class_names=IOB, ignore_index=-100, labels=labels)(predicted, target), by_type[1])


@pytest.mark.parametrize(
    ("predicted", "target", "options", "value"),
    [
        ("B-PER O I-PER", "B-PER _ I-PER", {}, 1),
        ("O B-PER | I-PER O", "O B-PER | B-PER O", {}, 1),
        ("B-PER O | O I-PER", "B-PER _ | _ B-PER", {}, 1),
        ("I-PER I-PER O B-LOC", "B-PER I-PER O B-LOC", {}, 1),
        ("I-PER I-PER O B-LOC", "B-PER I-PER O B-LOC", {"strict": True}, 2 / 3),
        # These values are seqeval's.
        ("I-PER B-PER O I-LOC", "I-PER I-PER O I-LOC", {"strict": True, "scheme": "IOB1"}, 2 / 5),
        ("O B-PER O I-LOC", "O I-PER O I-LOC", {"strict": True, "scheme": "IOB1"}, 2 / 3),
        ("O B-PER I-PER O", "O O I-PER O", {"strict": True, "scheme": "IOB1"}, 1),
        ("I-PER B-PER B-LOC O", "I-PER B-PER O O", {"strict": True, "scheme": "IOB1"}, 2 / 3),
    ],
)
def test_rules(either_path, predicted, target, options, value):
    metric = EntityF1(class_names=IOB, ignore_index=-100, **options)
    assert_exact(metric(torch.tensor(indices(predicted)), torch.tensor(indices(target))), value)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["O", "B", "I", "[PAD]"], {}),
        (["O", "B_PER", "I_PER", "PAD"], {"ignore_index": 3}),
        (["O", "B-creative-work", "L-creative-work", "<pad>"], {}),
    ],
)
def test_other_ways_to_write_tags(names, options):
    assert_exact(EntityF1(class_names=names, **options)([[1, 2, 3, 1, 0]], [[1, 2, 0, 1, 2]]), 0.5)


def test_one_score_for_each_token():
    metric = EntityF1("binary", class_names=["O", "I-GENE"], threshold=0.3)
    assert_exact(metric([[0.4, 0.9, 0.1, 0.9, 0.1]], [[1, 1, 0, 1, 1]]), 0.5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_classes": 3}, "Set class_names"),
        ({"class_names": ["LABEL_0", "LABEL_1", "LABEL_2"]}, "tags, such as .* 'LABEL_0'"),
        ({"class_names": ["O", "PER", "LOC"]}, "it has 'PER', 'LOC'"),
        ({"class_names": IOB, "ignore_index": 0}, "is the tag 'O'"),
        ({"class_names": IOB[:3], "task": "multilabel"}, "one tag for each token"),
        ({"class_names": IOB, "labels": ["ORG"]}, "types of entity_f1 are 'PER', 'LOC'"),
        ({"class_names": IOB, "strict": True, "scheme": "IOBES"}, "does not fit the tags"),
        ({"class_names": IOB, "scheme": "IOB1"}, "set strict=True"),
        ({"class_names": IOB, "strict": True, "scheme": "BIO"}, "not supported"),
        ({"class_names": IOB, "strict": "yes"}, "True or False"),
        ({"class_names": IOB, "average": "samples"}, "average='samples' is for"),
    ],
)
def test_a_wrong_setup_fails_by_the_first_batch(options, words):
    with pytest.raises(ValueError, match=words):
        EntityF1(**options).update([[0, 1, 1]], [[0, 1, 1]])


def test_flattened_tokens_give_no_number_but_one_word_sentences_do():
    metric = EntityF1(class_names=IOB)
    metric.update([[1], [1]], [[1], [0]])
    with pytest.raises(ValueError, match=r"single row\. .* \(B, T, C\)"):
        metric.compute()
    metric.update([[1, 2]], [[1, 2]])
    assert_exact(metric.compute(), 0.8)


def test_a_type_that_is_never_predicted_is_named():
    evaluator = Evaluator(["entity_precision"], class_names=IOB, average="macro")
    evaluator.update(indices("B-PER O"), indices("B-PER B-LOC"))
    with pytest.warns(EvalWarning, match="of entity type 'LOC' is 0/0"):
        assert evaluator.compute()["entity_precision"] == 0.5


def test_slices_intervals_and_compare_with_sentences_of_two_lengths():
    reports = []
    for noise in (0.4, 0.1):
        evaluator = Evaluator(["entity_f1"], class_names=IOB, ignore_index=-100, intervals=0.95, save_predictions=True)
        parts = [make_tags(IOB, length=length, noise=noise) for length in (4, 9)]
        for predicted, target in parts:
            evaluator.update(predicted, target, groups={"length": [target.shape[1]] * 40})
        evaluator.update(indices("B-PER O"), indices("O O"), groups={"length": [2]})
        reports.append(report := evaluator.compute())
        assert_exact(report.slice("length", "9")["entity_f1"], entity_f1(IOB, *parts[1]))
        low, high = report.interval("entity_f1")
        assert low < report["entity_f1"] < high < low + 0.2
        assert report.worst_slice("length", "entity_f1")[0] != "2"
    change = compare(*reports)["entity_f1"]
    assert_exact([change.a, change.b], [report["entity_f1"] for report in reports])
    assert change.interval[0] > 0


def test_the_threshold_cannot_be_tuned_for_it():
    with pytest.raises(ValueError, match="tune_threshold='entity_f1'"):
        Evaluator(["entity_f1"], class_names=IOB, tune_threshold="entity_f1")
