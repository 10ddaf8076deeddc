import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score
from tensorboard.summary.writer import record_writer
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter
from written import ODD_NAMES, STRICT, evaluate, events, picture, sample, shown_rows

from lightning_evalkit import EvalWarning, write_tensorboard
from lightning_evalkit.report import Conditions
from lightning_evalkit.writers import tensorboard
from lightning_evalkit.writers.names import key_part

pytestmark = STRICT


@pytest.fixture
def write(tmp_path):
    def write_and_read(report, writer_class=SummaryWriter):
        with writer_class(str(tmp_path)) as writer:
            write_tensorboard(report, writer, step=7)
        found = events(tmp_path)
        assert {step for steps in found.values() for step in steps} == {7}
        return {tag.removeprefix("val/"): steps[7] for tag, steps in found.items()}

    return write_and_read


def test_one_call_writes_scalars_curves_figures_tables_and_the_record(write):
    preds, target = sample()
    found = write(evaluate(preds, target, class_names=["cat", "dog", "eel"]))
    assert found["auroc"].simple_value == pytest.approx(roc_auc_score(target, preds, multi_class="ovr"))
    for name in ("roc_curve", "confusion_matrix"):
        image = found[name].image
        assert picture(image.encoded_image_string).shape == (image.height, image.width, 3)
    f1 = f1_score(target, preds.argmax(1), average=None)
    rows = [(row["class"], row["f1"], row["support"]) for row in shown_rows(found["class_table"])]
    assert rows == [(name, f"{value:.4f}", "100") for name, value in zip(["cat", "dog", "eel"], f1, strict=True)]
    assert sum(value.metadata.plugin_data.plugin_name == "evalkit" for value in found.values()) == 1

    # The PR tab takes the columns for ascending, evenly spaced thresholds.
    assert found["pr_curve/dog"].metadata.plugin_data.plugin_name == "pr_curves"
    for threshold, column in zip(np.linspace(0, 1, 101), make_ndarray(found["pr_curve/dog"].tensor).T, strict=True):
        (tn, fp), (fn, tp) = confusion_matrix(target == 1, preds[:, 1] >= threshold)
        assert column == pytest.approx([tp, fp, tn, fn, tp / max(tp + fp, 1), tp / 100])


def test_tensorboardx_gets_the_same(write):
    found = write(evaluate(*sample()), pytest.importorskip("tensorboardX").SummaryWriter)
    assert {"f1", "roc_curve", "class_table", "pr_curve/2"} < set(found)
    assert [value.metadata.data_class for tag, value in found.items() if tag.startswith("evalkit/")] == [3]


def test_names_stay_text(write):
    preds, target = sample(len(ODD_NAMES))
    sites = [ODD_NAMES[index // 30] for index in range(300)]
    found = write(evaluate(preds, target, class_names=ODD_NAMES, groups={"a/<i>": sites}))
    spelled = [name.replace("\n", "\\n") for name in ODD_NAMES]
    assert [row["class"] for row in shown_rows(found["class_table"])] == spelled
    assert {row["slice"] for row in shown_rows(found[f"slice_table/{key_part('a/<i>')}"])} == set(spelled)
    assert [tag.count("/") for tag in found if tag.startswith("pr_curve/")] == [1] * len(ODD_NAMES)


def test_the_analyses_get_tables_and_a_figure(write):
    preds, target = sample(2)
    preds = preds[:, 1] * 0.4
    options = {"metrics": ["accuracy", "calibration_error"], "intervals": 0.9}
    report = evaluate(preds, target, ids=torch.arange(300), groups={"site": list("ABC") * 100}, **options)
    found = write(report)
    accuracy = shown_rows(found["metric_table"])[0]
    assert (float(accuracy["low"]), float(accuracy["high"])) == pytest.approx(report.interval("accuracy"), abs=1e-4)
    site = shown_rows(found["slice_table/site"])[1]
    low, _ = report.slice("site", "B").interval("accuracy")
    assert (site["slice"], site["samples"], site["accuracy low"]) == ("B", "100", f"{low:.4f}")
    assert shown_rows(found["finding_table"])[0]["text"] == report.findings[0]
    assert shown_rows(found["mistake_table"])[0]["id"] == str(int(torch.where(target == 1, preds, 1).argmin()))
    assert found["reliability_curve"].image.encoded_image_string.startswith(b"\x89PNG")


def test_loaders_get_their_own_tags_and_one_table(write):
    target = torch.tensor([0, 1, 2, 2])
    options = {"metrics": ["accuracy"], "num_classes": 3}
    reports = {"clean": evaluate(target, target, **options), "a/b": evaluate(target.clamp(0, 1), target, **options)}
    found = write(Conditions(reports))
    assert found[f"{key_part('a/b')}/accuracy"].simple_value == 0.5
    assert [list(row.values()) for row in shown_rows(found["condition_table"])] == [
        ["clean", "4", "1.0000", ""],
        ["a/b", "4", "0.5000", "0.5000"],
    ]


def test_output_is_bounded_at_many_classes(write):
    report = evaluate(*sample(1000, 3000))
    found = write(report)
    weakest = sorted(report.per_class("f1").values())[:30]
    assert [row["f1"] for row in shown_rows(found["class_table"])] == [f"{value:.4f}" for value in weakest]
    assert sum(tag.startswith("pr_curve/") for tag in found) == 10
    assert sum(value.ByteSize() for tag, value in found.items() if not tag.startswith("evalkit/")) < 100_000


def test_labels_of_32000_classes_have_neither_curves_nor_a_matrix(write):
    found = write(evaluate(torch.tensor([5, 31999, 7]), torch.tensor([5, 31999, 9]), num_classes=32000))
    assert shown_rows(found["class_table"])[0]["class"] == "9"
    assert not [tag for tag in found if "curve" in tag or "confusion" in tag]


def test_an_undefined_curve_is_left_out(write):
    found = write(evaluate(torch.tensor([0.2, 0.9]), torch.tensor([1, 1])))
    assert shown_rows(found["metric_table"])[-1]["value"] == "-"
    assert not [tag for tag in found if "curve" in tag]


def test_small_weights_do_not_erase_the_pr_curve(write):
    preds, target = sample(2)
    found = write(evaluate(preds[:, 1], target, weights=torch.full((300,), 1e-4)))
    tp, _, _, _, precision, _ = make_ndarray(found["pr_curve/1"].tensor)[:, 50]
    assert int(tp) > 0
    assert precision == pytest.approx(target[preds[:, 1] >= 0.5].float().mean())


def test_checksums_bypass_tensorboards_python_loop(write, monkeypatch):
    sizes, slow = [], record_writer.masked_crc32c
    monkeypatch.setattr(record_writer, "masked_crc32c", lambda data: sizes.append(len(data)) or slow(data))
    assert write(evaluate(*sample()))["roc_curve"].ByteSize() > 1000 > max(sizes)


def test_a_failing_figure_costs_one_warning_and_nothing_else(write, monkeypatch):
    monkeypatch.setattr(tensorboard, "draw_figures", lambda *_: 1 / 0)
    with pytest.warns(EvalWarning, match="ZeroDivisionError") as caught:
        found = write(evaluate(*sample()))
    assert len(caught) == 1
    assert {"f1", "class_table", "pr_curve/0"} < set(found)


def test_wrong_arguments_name_the_fix():
    with pytest.raises(ValueError, match=r"dict.*Evaluator.compute"):
        write_tensorboard({"f1": 1.0}, None)
    with pytest.raises(ValueError, match=r"str.*SummaryWriter"):
        write_tensorboard(evaluate(*sample()), "logs")
