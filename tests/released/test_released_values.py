"""Today's code gives the values, and takes the arguments, of the first release."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax

from tests.ranks import run_ranks
from tests.released import cases

LINES = Path(__file__).with_name("values.jsonl").read_text().splitlines()
RECORDED = {key: value for line in LINES for key, value in json.loads(line).items()}

# The order in which NumPy sorts ties, and the last bit of a softmax, depend on the processor. In these cases, whose
# scores are heavily tied, that decides which points a curve keeps, or which samples the bootstrap draws.
DEPENDS_ON_THE_PROCESSOR = {
    **dict.fromkeys([62, 137, 172, 258, 260, 261, 281, 293, 294, 298], "curves:"),
    **dict.fromkeys([36, 89, 233, 1033], "interval:"),
}

# The results that can move where `softmax_decides_ties`.
DEPENDS_ON_TIES = re.compile(r"(auroc|average_precision|recall_at_|curves|mistakes)[^,]*:")

# The others' intervals missed the truth too often, and were corrected. tests/core/test_intervals.py checks them.
UNCHANGED_INTERVAL = re.compile(r", (log_loss|brier) interval$")


def interval_was_corrected(now, then, where):
    if not (where.endswith(" interval") and isinstance(now, list | tuple) and isinstance(then, list)):
        return False
    stays_wilson = list(now[2:]) == then[2:] == ["wilson"] and not re.search("(f1|jaccard) interval$", where)
    return not (UNCHANGED_INTERVAL.search(where) or stays_wilson)


def differences(now, then, where):
    if interval_was_corrected(now, then, where):
        if now[0] > then[1] or now[1] < then[0]:
            yield f"{where}: {now} does not overlap {then}"
    elif isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() | now.keys():
            yield from differences(now.get(key, "missing"), then.get(key, "missing"), f"{where}, {key}")
    elif isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        for pair in zip(now, then, strict=True):
            yield from differences(*pair, where)
    elif now != (pytest.approx(then, rel=1e-11, abs=1e-11, nan_ok=True) if isinstance(then, float) else then):
        yield f"{where}: {now} was {then}"


def was_corrected(seed, change):
    """Where more than two classes tied for the highest score, top-2 accuracy could miss the predicted class."""
    preds = cases.Case(seed).preds
    return "top_2_accuracy" in change and ((preds == preds.max(-1, keepdims=True)).sum(-1) > 2).any()


def softmax_decides_ties(seed):
    """Rows with the same logits in another order tie or not by their last bit. The values were recorded with AVX2."""
    case = cases.Case(seed)
    if torch.backends.cpu.get_cpu_capability() == "AVX2" or case.task != "multiclass" or case.preds.min() >= 0:
        return False
    rows = np.unique(case.preds.reshape(-1, case.classes), axis=0)
    probabilities = np.sort(softmax(rows, -1), 0)
    return (np.diff(probabilities, axis=0) < 1e-14 * probabilities[1:]).any()


def margins(seed, read_as, mistakes):
    """From the case's own data: the probability of each mistake's true class minus that of its prediction."""
    case = cases.Case(seed)
    probabilities = softmax(case.preds, -1) if read_as.endswith("logits") else case.preds
    found = []
    for sample_id, true, predicted, confidence in mistakes:
        sample = case.extras["ids"].tolist().index(sample_id)
        true, predicted = (int(name.removeprefix("name ")) for name in (true, predicted))
        rows = probabilities[sample].reshape(-1, case.classes)[case.target[sample].ravel() == true]
        rows = rows[np.abs(rows[:, predicted] - confidence) < 1e-11]
        found.append(rows[:, true].min() - confidence)
    return np.array(found)


def has_lower_margins(seed, now, then):
    """Mistakes were ordered by confidence, and now are by margin. With several classes, that can put others first."""
    if not (isinstance(now, dict) and now.get("read as", "").startswith("multiclass") and "mistakes" in now):
        return False
    of_now, of_then = (margins(seed, now["read as"], result["mistakes"]) for result in (now, then))
    is_in_order = (np.diff(of_now) >= -1e-11).all()
    return is_in_order and (of_now <= np.sort(of_then) + 1e-11).all() and (of_now != of_then).any()


@pytest.mark.parametrize("world_size", cases.SEEDS)
def test_values(world_size):
    for results in run_ranks(cases.run_cases, world_size, timeout=400):
        assert len(results) == sum(map(len, cases.SEEDS[world_size]))
        for seed, result in results.items():
            changes = differences(result, RECORDED[seed], f"seed {seed}")
            if int(seed) in DEPENDS_ON_THE_PROCESSOR:
                changes = [text for text in changes if DEPENDS_ON_THE_PROCESSOR[int(seed)] not in text]
            if softmax_decides_ties(int(seed)):
                changes = [text for text in changes if not DEPENDS_ON_TIES.search(text)]
            if has_lower_margins(int(seed), result, RECORDED[seed]):
                changes = [text for text in changes if not text.startswith(f"seed {seed}, mistakes:")]
            assert not [text for text in changes if not was_corrected(int(seed), text)]


def test_arguments():
    now = cases.signatures()
    for function, parameters in RECORDED["signatures"].items():
        positional = [parameter for parameter in parameters if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[function][: len(positional)] == positional, function
        assert all(parameter in now[function] for parameter in parameters), function
