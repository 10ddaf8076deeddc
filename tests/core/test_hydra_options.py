"""Options as Hydra passes them: omegaconf's lists and dicts, which are no `list` or `dict`."""

import pytest
import torch
from omegaconf import OmegaConf

from lightning_evalkit import EvalCallback, Evaluator, F1Score, Recall, compare
from tests.lightning import kit
from tests.reference import assert_exact, expected, feed, make_data


def test_lists_and_dicts():
    config = OmegaConf.create(
        "{strict: 0.7, options: {metrics: [f1, auc], threshold: [0.3, '${strict}'], class_names: [a, b]}}"
    )
    data = make_data("multilabel", classes=2)
    report = feed(Evaluator(**config.options, save_predictions=True), data).compute()
    assert (list(report), report.class_names) == (["f1", "auc"], ["a", "b"])
    assert_exact(report["f1"], expected("f1", data, threshold=[0.3, 0.7]))
    assert_exact(feed(F1Score(threshold=config.options.threshold), data).compute(), report["f1"])
    assert list(compare(report, report, config.options.metrics)) == ["f1", "auc"]


def test_modules_in_a_config_or_a_module_dict():
    modules = {"f1": Recall(threshold=0.3)}
    for metrics in (OmegaConf.create(modules, flags={"allow_objects": True}), torch.nn.ModuleDict(modules)):
        evaluator = Evaluator(metrics)
        evaluator.update([0.4, 0.4], [1, 0])
        assert dict(evaluator.compute()) == {"f1": 1}


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
@pytest.mark.parametrize(
    ("names", "in_order"),
    [
        ({"tumour": 1, "benign": 0}, ["benign", "tumour"]),
        ({1: "tumour", 0: "benign"}, ["benign", "tumour"]),
        ({"1": "tumour", "0": "benign"}, ["benign", "tumour"]),
        ({"tumour": "1", "benign": "0"}, ["benign", "tumour"]),
        ({"0": 1, "1": 2, "2": 0}, ["2", "0", "1"]),
        ({0: 3, 1: 5}, ["3", "5"]),
        ({5: 1, 3: 0}, ["3", "5"]),
        ({str(index): f"c{index}" for index in sorted(range(12), key=str)}, [f"c{index}" for index in range(12)]),
    ],
)
def test_class_names_as_a_dict(wrap, names, in_order):
    evaluator = Evaluator(["accuracy"], class_names=wrap(names))
    evaluator.update(torch.eye(len(names)), torch.arange(len(names)))
    assert evaluator.compute().class_names == in_order


@pytest.mark.parametrize("names", [{"a": 1, "b": 2}, {"a": 0, "b": 0}, {0: "a", 2: "b"}, {"a": "red", "b": "blue"}])
def test_a_dict_must_name_each_class_once(names):
    with pytest.raises(ValueError, match="each index from 0 to 1 one name"):
        Evaluator(class_names=OmegaConf.create(names))


def test_the_callback():
    config = OmegaConf.create("{metrics: [acc, f1], prog_bar: [acc], class_names: {c: 2, a: 0, b: 1}}")
    callback = EvalCallback(**config)
    trainer = kit.trainer(callback)
    (logged,) = trainer.validate(kit.Echo(), kit.loader(), verbose=False)
    wanted = kit.reference(kit.dataset())
    assert logged == kit.logged({"acc": wanted["accuracy"], "f1": wanted["f1"]})
    assert (list(trainer.progress_bar_metrics), callback.reports["val"].class_names) == (["val/acc"], ["a", "b", "c"])
