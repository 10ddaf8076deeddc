"""What every metric module promises."""

import copy
import inspect
import io
import pickle
from functools import partial

import pytest
import torch

import lightning_evalkit as evalkit
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.registry import by_name
from tests.reference import CLINICAL_NAMES, NAMES, TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")


class NegativePredictiveValue(evalkit.CountMetric):
    name = "npv"

    def formula(self, counts):
        return counts.tn / (counts.tn + counts.fn)


class HighestProbability(evalkit.MeanMetric):
    name = "confidence"

    def per_row(self, probabilities, target):
        return probabilities.amax(1)


def spread_of_probabilities(target, probabilities):
    return probabilities.std() + target.mean()


MAKERS = {name: partial(by_name, name) for name in [*NAMES, *CLINICAL_NAMES, "confusion_matrix"]}
MAKERS |= {"own_npv": NegativePredictiveValue, "confidence": HighestProbability}
MAKERS["function"] = partial(evalkit.FunctionMetric, spread_of_probabilities)


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


@pytest.fixture(params=TASKS)
def data(request):
    return make_data(request.param, size=60)


def test_every_public_metric_is_under_contract():
    public = {getattr(evalkit, name) for name in evalkit.metrics.__all__}
    covered = {base for make in MAKERS.values() for base in type(make()).__mro__}
    # These refuse multiclass tasks, or samples of one row, and have test files of their own.
    special = {evalkit.NetBenefit, evalkit.Dice, evalkit.EntityF1, evalkit.EntityPrecision, evalkit.EntityRecall}
    assert public - special <= covered
    assert {kind for kind in public if inspect.isclass(kind) and issubclass(kind, Metric)} == public
    assert set(evalkit.metrics.__all__) <= set(evalkit.__all__)


def test_life_cycle(make, data):
    whole, first = make()(*data.tensors()), make()(*data[:30].tensors())
    metric = make()
    assert isinstance(metric, torch.nn.Module) and isinstance(metric.higher_is_better, bool)
    assert_exact(metric(*data[:30].tensors()), first)
    twins = [copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))]
    assert_exact(metric(*data[30:].tensors()), make()(*data[30:].tensors()))
    assert_exact(metric.to("cpu").half().compute(), whole)
    assert_exact(metric.compute(), whole)
    assert not metric.state_dict() and not list(metric.buffers())
    for twin in twins:
        assert_exact(twin.compute(), first)
        assert_exact(feed(twin, data[30:], 7).compute(), whole)
    metric.reset()
    with pytest.raises(ValueError, match="no sample"):
        metric.compute()
    assert_exact(feed(metric, data[:30]).compute(), first)


def test_the_callers_tensors_are_neither_kept_nor_changed(either_path, make, data, monkeypatch):
    wanted = make()(*data.tensors())
    for block in (2, 2**17):
        monkeypatch.setattr("lightning_evalkit.inputs.buffer.BUFFER_SIZE", block)
        metric, (preds, target, _) = make(), data.tensors()
        metric.update(preds, target)
        assert_exact(preds, data.preds)
        preds.zero_(), target.zero_()
        value = metric.compute()
        assert_exact(value, wanted)
        value.zero_()
        assert_exact(metric.compute(), wanted)


def test_inference_mode_and_autograd(either_path, make, data):
    metric = make()
    with torch.inference_mode():
        metric(*data[:30].tensors())
        metric = copy.deepcopy(metric)
    preds, target, _ = data[30:].tensors()
    assert not metric(preds.requires_grad_() * 1, target).requires_grad
    assert_exact(metric.compute(), make()(*data.tensors()))


def test_inside_a_saved_model():
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2), "auroc": evalkit.AUROC()})
    data = make_data("binary")
    feed(model["auroc"], data)
    torch.save(model.double(), file := io.BytesIO())
    file.seek(0)
    assert_exact(torch.load(file, weights_only=False)["auroc"].compute(), expected("auroc", data))


def test_inside_compiled_code():
    data, metric, evaluator = make_data("multiclass"), evalkit.F1Score(), evalkit.Evaluator()

    @torch.compile(backend="eager")
    def step(preds, target):
        evaluator.update(preds * 2, target)
        return metric(preds * 2, target)

    for start in range(0, 200, 50):
        part = data[start : start + 50]
        assert_exact(step(*part.tensors()[:2]), expected("f1", part))
    assert_exact(metric.compute(), expected("f1", data))
    assert_exact(evaluator.compute()["f1"], expected("f1", data))


def test_own_metrics_give_the_right_values_and_intervals():
    data = make_data("binary")
    metrics = [NegativePredictiveValue(), HighestProbability()]
    report = feed(evalkit.Evaluator(metrics, intervals=0.95), data).compute()
    assert_exact(report["npv"], (data.target[data.predicted() == 0] == 0).mean())
    assert_exact(report["confidence"], data.probabilities.mean())
    for name in report:
        assert report.interval(name)[0] < report[name] < report.interval(name)[1]


def test_an_own_metric_that_fails_never_leaves_a_number():
    class Broken(evalkit.MeanMetric):
        def per_row(self, probabilities, target):
            return probabilities.sum()

    evaluator = feed(evalkit.Evaluator(["accuracy", Broken()]), make_data("binary"))
    for _ in range(2):
        with pytest.raises(ValueError, match="one value a row"):
            evaluator.compute()


def test_held_batches_are_copies(either_path, data, monkeypatch):
    monkeypatch.setattr("lightning_evalkit.inputs.buffer.BUFFER_SIZE", 2)
    evaluator, (preds, target, _), ids = evalkit.Evaluator(), data.tensors(), torch.arange(len(data))
    evaluator.update(preds, target, ids=ids)
    preds.zero_(), target.zero_(), ids.zero_()
    assert_exact(evaluator.compute()["auroc"], expected("auroc", data))
