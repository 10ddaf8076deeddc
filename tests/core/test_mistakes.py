"""`report.mistakes` and the table of the predictions, against margins that are worked out one sample at a time."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from lightning_evalkit import EvalCallback, Evaluator, Report, evaluate
from lightning_evalkit.inputs import buffer
from lightning_evalkit.report.tables import detailed_tables
from tests.lightning.kit import Echo, dataset, loader, on_ranks, our_warnings, trainer
from tests.ranks import run_ranks
from tests.reference import TASKS, assert_exact, make_data

STORED = Path(__file__).with_name("stored")


def worst_prediction(probabilities, target, threshold=0.5):
    """Of one sample: whether it is right, its margin, confidence, true and predicted class, and its position."""
    found = []
    for position, (row, true) in enumerate(zip(probabilities, target, strict=True)):
        if np.ndim(row) and not np.ndim(true) and true >= 0:
            margin = row[true] - np.delete(row, true).max()
            found.append((row.argmax() == true, margin, row.max(), str(true), str(row.argmax()), position))
        elif np.ndim(row) == np.ndim(true):
            for label, (score, is_true) in enumerate(zip(np.atleast_1d(row), np.atleast_1d(true), strict=True)):
                names = [f"not {label}", str(label)] if np.ndim(row) else ["0", "1"]
                predicted = int(score >= threshold)
                pair = [1 - score, score]
                margin = pair[is_true] - pair[1 - is_true]
                classes = names[is_true], names[predicted]
                found.append((predicted == is_true, margin, pair[predicted], *classes, position))
    return min(found)


def assert_mistakes(mistakes, samples, ids=None):
    wrong = sorted((sample[1], index) for index, sample in enumerate(samples) if not sample[0])[:100]
    wanted = [samples[index] for _, index in wrong]
    assert [mistake.id for mistake in mistakes] == [index if ids is None else ids[index] for _, index in wrong]
    assert [(mistake.true, mistake.predicted) for mistake in mistakes] == [sample[3:5] for sample in wanted]
    found = [(mistake.margin, mistake.confidence) for mistake in mistakes]
    np.testing.assert_allclose(found, [sample[1:3] for sample in wanted], atol=1e-6)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("logits", "tokens"), [(True, 1), (False, 1), (True, 2)])
def test_the_list_and_the_table(task, logits, tokens, tmp_path):
    data = make_data(task, 500 * tokens, logits=logits)
    preds, target, probabilities = (
        array.reshape(500, tokens, *array.shape[1:]) for array in (data.preds, data.target, data.probabilities)
    )
    options = {"task": task, "class_dim": -1} | ({} if task == "multiclass" else {"threshold": 0.3})
    samples = [worst_prediction(*pair, 0.3) for pair in zip(probabilities, target, strict=True)]
    groups = {"site": np.arange(500) % 2, "loss": np.arange(500) % 3}
    report = evaluate(preds, target, ["log_loss"], groups=groups, intervals=None, **options)
    assert len(report.mistakes) == 100
    assert_mistakes(report.mistakes, samples)

    table = report.predictions.to_pandas()
    assert table["margin"].is_monotonic_increasing
    assert (table["site"] == table["id"] % 2).all() and (table["group loss"] == table["id"] % 3).all()
    by_id = table.sort_values("id")
    correct, margin, confidence, true, predicted, position = map(list, zip(*samples, strict=True))
    assert [by_id[name].tolist() for name in ("correct", "true", "predicted")] == [correct, true, predicted]
    assert_exact(by_id[["margin", "confidence"]].to_numpy().T, [margin, confidence])
    assert_exact(table["loss"].mean(), report["log_loss"])
    if tokens > 1:
        assert by_id["position"].tolist() == position
        assert table["errors"].sum() == (data.predicted(0.3) != data.target).sum()

    report.save(tmp_path / "report.json")
    for copy in (Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(report))):
        assert copy.predictions.to_pandas().equals(table)
        assert [mistake.margin for mistake in copy.mistakes] == [mistake.margin for mistake in report.mistakes]


def test_what_is_printed_and_logged_stays_short():
    data = make_data("multiclass", 500)
    report = evaluate(data.preds, data.target, ["accuracy"], intervals=None)
    assert len(repr(report).partition("worth reviewing")[2].strip().split("\n\n")[0].splitlines()) <= 7
    (table,) = [table for table in detailed_tables(report, 100) if table.name == "mistake_table"]
    assert len(table.columns[0].values) == 10


def test_a_table_of_labels_with_a_sample_that_does_not_count():
    report = evaluate(list("aabb"), ["a", None, "a", "b"], ["accuracy"], ignore_index=np.nan, unit=[5, 5, 6, 7])
    table = report.predictions.to_pandas()
    assert table[["id", "unit"]].to_numpy().tolist() == [[2, 6], [0, 5], [3, 7], [1, 5]]
    assert table["predicted"][:3].tolist() == ["b", "a", "b"] and table["correct"].sum() == 2
    assert table.iloc[3, 2:].isna().all() and table["margin"].isna().all()


def test_the_loss_of_a_sample_follows_weights_and_padding():
    scores = [[[0.5, 0.5], [0.1, 0.9]], [[0.8, 0.2]]]
    report = evaluate(scores, [[0, 0], [1]], ["accuracy"], weights=[[1, 3], [2]], intervals=None)
    table = report.predictions.to_pandas()
    assert_exact(table["loss"], [sk.log_loss([0, 0], scores[0], sample_weight=[1, 3], labels=[0, 1]), -np.log(0.2)])
    assert table[["position", "errors"]].to_numpy().tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("report-v1*.json")))
def test_the_table_of_a_report_of_the_first_release(name):
    report = Report.load(STORED / name)
    assert all(mistake.margin is None for mistake in report.mistakes)
    if report.predictions is not None:
        table = report.predictions.to_pandas().set_index("id")
        assert len(table) == report.num_samples
        for mistake in report.mistakes:
            assert table.loc[mistake.id, ["true", "predicted"]].tolist() == [mistake.true, mistake.predicted]


def samples_of(data, temperature=1.0):
    logits, target = data.tensors[0].double() / temperature, data.tensors[1]
    probabilities = logits.softmax(-1) if logits.ndim > target.ndim else logits.sigmoid()
    if target.ndim == 1:
        probabilities, target = probabilities[:, None], target[:, None]
    return [worst_prediction(*pair) for pair in zip(probabilities.numpy(), target.numpy(), strict=True)]


def multilabel_data():
    return torch.utils.data.TensorDataset(*make_data("multilabel", 700).tensors()[:2])


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("kind", ["multiclass", "binary", "tokens", "multilabel", "probabilities", "temperature"])
def test_the_callbacks_test_lists_them_without_holding_batches(kind, monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    data = dataset(700, classes=1 if kind == "binary" else 3, tokens=(4,) if kind == "tokens" else ())
    options = {"calibrate": "temperature"} if kind == "temperature" else {}
    if kind == "tokens":
        data.tensors[1][::2, 1] = -100
        options = {"ignore_index": -100}
    samples = samples_of(data)
    if kind == "probabilities":
        data.tensors = (data.tensors[0].softmax(1), data.tensors[1])
    if kind == "multilabel":
        data = multilabel_data()
        probabilities, target = data.tensors[0].sigmoid().numpy(), data.tensors[1].numpy()
        samples = [worst_prediction(*pair) for pair in zip(probabilities[:, None], target[:, None], strict=True)]
    callback = EvalCallback(["accuracy"], intervals=None, max_score_bytes=0, **options)
    module, runner = Echo(), trainer(callback)
    if kind == "temperature":
        runner.validate(module, loader(data, 256), verbose=False)
        samples = samples_of(data, callback.reports["val"].temperature)
    runner.test(module, loader(data, 256, shuffle=True), verbose=False)
    assert_mistakes(callback.reports["test"].mistakes, samples)
    assert callback.reports["test"].predictions is None


def test_validation_lists_them_only_with_ids_or_predictions():
    for options, has_mistakes in [({}, False), ({"save_predictions": True}, True), ({"ids": 2}, True)]:
        callback = EvalCallback(["accuracy"], **options)
        trainer(callback).validate(Echo(), loader(), verbose=False)
        assert_mistakes(callback.reports["val"].mistakes, samples_of(dataset()) if has_mistakes else [])


def test_rows_that_the_step_reorders_get_no_wrong_ids():
    callback = EvalCallback(["accuracy"])
    trainer(callback).test(Echo(lambda batch: (batch[0].flip(0), batch[1].flip(0))), loader(), verbose=False)
    assert callback.reports["test"].mistakes == []


def on_each_rank():
    data = dataset(401)
    loaders = [loader(data, 64), loader(data, 64, sampler=[*range(401), *range(50)])]
    callback = EvalCallback(["accuracy"])
    with our_warnings():
        on_ranks(callback).test(Echo(), loaders, verbose=False)
    return [report.mistakes for report in callback.reports["test"].values()]


def test_ranks_with_padding_and_repeats_list_the_same():
    for of_loaders in run_ranks(on_each_rank, 2):
        for mistakes in of_loaders:
            assert_mistakes(mistakes, samples_of(dataset(401)))


def test_equal_margins_are_ordered_by_id():
    evaluator = Evaluator(["accuracy"])
    evaluator.update(np.full(300, 0.75), np.zeros(300, int), ids=np.arange(300)[::-1])
    assert [mistake.id for mistake in evaluator.compute().mistakes] == list(range(100))
