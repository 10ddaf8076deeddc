import math
import re

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name
from sklearn.metrics import f1_score
from written import ODD_NAMES, evaluate, sample

from lightning_evalkit.writers.names import ascii_key, key_part
from lightning_evalkit.writers.scalars import scalars


@pytest.mark.parametrize("name", ["cat", "_bg_", "0", "f0.5", "t-shirt", "sea lion", "猫", "кошка", "बिल्ली"])
def test_ordinary_names_stay(name):
    assert key_part(name) == name


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.text(st.characters(exclude_categories=()), max_size=100) | st.text("./ a猫", max_size=4))
@example("")
@example("..")
@example("猫" * 500)
def test_any_name_gives_one_valid_segment(name):
    part = key_part(name)
    assert part == part.strip(". ") != ""
    assert len(part.encode()) < 100
    assert not re.search(r'[/\\<>:"|?*\x00-\x1f]', part)
    key = ascii_key(f"val/{part}/f1")
    _validate_metric_name(key)
    assert re.fullmatch(r"val/[a-zA-Z0-9_. -]+/f1", key)


def test_distinct_names_stay_distinct():
    names = [*ODD_NAMES, "", " ", ".", "_", "a_b", "a|b", "a ", "a", "x" * 300, "x" * 301]
    names += [key_part(name) for name in names if key_part(name) != name]
    assert len({ascii_key(key_part(name)) for name in names}) == len(names)


def test_per_class_keys_come_on_request_or_without_an_average():
    preds, target = sample()
    options = {"metrics": ["f1"], "class_names": ["cat", "dog", "a/b"]}
    keys = ["f1_per_class/cat", "f1_per_class/dog", f"f1_per_class/{key_part('a/b')}"]
    by_class = dict(zip(keys, f1_score(target, preds.argmax(1), average=None), strict=True))
    macro = {"f1": f1_score(target, preds.argmax(1), average="macro")}
    report = evaluate(preds, target, **options)
    assert scalars(report) == pytest.approx(macro)
    assert scalars(report, per_class=True) == pytest.approx(macro | by_class)
    assert scalars(evaluate(preds, target, average=None, **options)) == pytest.approx(by_class)


def test_worst_slice_follows_the_direction_and_is_nan_where_undefined():
    preds, target = torch.tensor([0.9, 0.8, 0.6, 0.3]), torch.tensor([1, 1, 0, 0])
    report = evaluate(preds, target, groups={"site": list("AABB")}, metrics=["accuracy", "brier", "auroc"])
    values = scalars(report)
    assert values["worst_site/accuracy"] == 0.5
    assert values["worst_site/brier"] == pytest.approx((0.6**2 + 0.3**2) / 2)
    assert math.isnan(values["worst_site/auroc"])


def test_a_tuned_threshold_is_a_scalar_unless_each_label_has_its_own():
    preds, target = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([0, 0, 1, 1])
    values = scalars(evaluate(preds, target, metrics=["f1"], tune_threshold="f1"))
    assert 0.2 < values["threshold"] < 0.3001
    assert values["f1_tuned"] == 1
    labels = (column[:, None].repeat(1, 3) for column in (preds, target))
    assert "threshold" not in scalars(evaluate(*labels, task="multilabel", tune_threshold="f1"))
