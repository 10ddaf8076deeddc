"""`inputs` in `Evaluator` and `evaluate`: each mistake has its own input, and a picture looks as it should."""

import base64
import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_sample_images

from lightning_evalkit import Evaluator, EvalWarning, Report, evaluate
from lightning_evalkit.report.markdown_tables import aligned_markdown
from lightning_evalkit.report.tables import mistake_table
from tests.lightning.kit import dataset
from tests.shown_inputs import number_of, numbered_images, pixels, shown, spaced, worst

pytestmark = pytest.mark.filterwarnings("error::lightning_evalkit.EvalWarning")
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def in_batches(evaluator, preds, target, size=128, **extras):
    """The inputs go through one buffer, as those of a loader with pinned memory can."""
    images = numbered_images(len(target))
    reused = images[:size].clone()
    for rows in torch.arange(len(target)).split(size):
        reused[: len(rows)] = images[rows]
        parts = {name: values[rows] for name, values in extras.items()}
        evaluator.update(preds[rows], target[rows], inputs=reused[: len(rows)], **parts)
        reused.zero_()
    return evaluator.compute()


def all_wrong(inputs, **options):
    """The mistakes, in the order of the inputs."""
    scores = np.linspace(0.9, 0.6, len(inputs))
    evaluator = Evaluator(["accuracy"], **options)
    evaluator.update(scores, np.zeros(len(inputs), int), inputs=inputs)
    return evaluator.compute().mistakes


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    "kind", ["plain", "probabilities", "late logits", "tokens", "temperature", "threshold", "mask"]
)
def test_each_mistake_has_its_own_input(kind):
    classes = 1 if kind in ("late logits", "threshold") else 3
    logits, target, _ = dataset(900, classes, tokens=(4,) if kind == "tokens" else ()).tensors
    options = {"temperature": {"temperature": 3.0}, "threshold": {"threshold": 0.2, "temperature": 2.0}}.get(kind, {})
    if kind == "late logits":
        logits[:700] = logits[:700].sigmoid()
    extras = {"mask": torch.arange(900) % 3 > 0} if kind == "mask" else {}
    wanted = worst(logits, target.where(extras.get("mask", torch.tensor(True)), -1), **options)
    preds = logits.softmax(1) if kind == "probabilities" else logits
    report = in_batches(Evaluator(["log_loss"], **options), preds, target, **extras)
    assert shown(report) == [mistake.id for mistake in report.mistakes] == wanted

    without = Evaluator(["log_loss"], **options)
    for rows in torch.arange(900).split(128):
        without.update(preds[rows], target[rows], **{name: values[rows] for name, values in extras.items()})
    assert dict(without.compute()) == dict(report) and not without.compute().mistakes


@pytest.mark.parametrize("max_score_bytes", [2**30, 0])
def test_of_a_repeated_id_the_first_input_is_shown(max_score_bytes):
    logits, target, ids = dataset(600).tensors
    evaluator = Evaluator(["accuracy"], max_score_bytes=max_score_bytes)
    report = in_batches(evaluator, logits.repeat(4, 1), target.repeat(4), size=700, ids=ids.repeat(4) + 5000)
    assert shown(report) == [mistake.id - 5000 for mistake in report.mistakes] == worst(logits, target)


def test_a_repeat_that_does_not_count_is_not_shown():
    evaluator = Evaluator(["accuracy"])
    evaluator.update([0.1, 0.6], [0, 0], ids=["a", "b"], inputs=["1", "2"])
    evaluator.update([0.9, 0.9], [0, 0], ids=["a", "b"], inputs=["3", "4"])
    with pytest.warns(EvalWarning, match="different predictions"):
        assert shown(evaluator.compute()) == [2]


def test_equal_margins_keep_the_inputs_of_the_lowest_ids():
    report = in_batches(Evaluator(["accuracy"]), torch.ones(900), torch.zeros(900), ids=899 - torch.arange(900))
    assert shown(report) == list(range(899, 799, -1))


@pytest.mark.parametrize("aggregate", ["mean", "max"])
def test_a_unit_shows_its_worst_sample(aggregate):
    units = torch.arange(900) % 300
    target = units % 2
    logits = torch.randn(900, generator=torch.Generator().manual_seed(0))
    report = in_batches(Evaluator(["accuracy"], aggregate=aggregate), logits, target, unit=units)
    by_unit = torch.where(target == 1, logits, -logits).view(3, 300).argmin(0) * 300 + torch.arange(300)
    assert len(report.mistakes) == 100 and shown(report) == [by_unit[mistake.id] for mistake in report.mistakes]


@pytest.fixture(scope="module")
def photos():
    """Six crops `(3, 192, 192)` from 0 to 1, among them a blue sky and an orange flower."""
    whole = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    return torch.cat([whole[:, :, y : y + 192, x : x + 192] for y, x in [(0, 440), (120, 220), (230, 60)]])


def normalised(images, mean, std):
    return (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


FORMS = {
    "bytes": lambda x: (x * 255).round().byte(),
    "0 to 1": lambda x: x,
    "0 to 255": lambda x: x * 255,
    "-1 to 1": lambda x: 2 * x - 1,
    "imagenet": lambda x: normalised(x, *IMAGENET),
    "imagenet in bfloat16": lambda x: normalised(x, *IMAGENET).bfloat16(),
    "standardised": lambda x: normalised(x, x.mean((0, 2, 3)).tolist(), x.std((0, 2, 3)).tolist()),
    "channels last": lambda x: x.permute(0, 2, 3, 1).double().numpy(),
    "pil": lambda x: [Image.fromarray(image) for image in (x * 255).round().byte().permute(0, 2, 3, 1).numpy()],
    "four channels": lambda x: torch.cat([x, x[:, :1]], 1),
    "list": lambda x: [F.interpolate(image[None], scale_factor=1 + i % 2)[0] for i, image in enumerate(x)],
    "video": lambda x: torch.stack([0 * x, 0 * x, x, 0 * x, 0 * x], 2),
    "video, time first": lambda x: torch.stack([0 * x, 0 * x, x, 0 * x, 0 * x], 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_photos_keep_their_colours(form, photos):
    for mistake, photo in zip(all_wrong(FORMS[form](photos)), photos, strict=True):
        wanted = F.avg_pool2d(photo, 2).permute(1, 2, 0).numpy() * 255
        assert len(mistake.image) <= 4096 and mistake.text is None
        assert np.abs(pixels(mistake).mean((0, 1)) - wanted.mean((0, 1))).max() < 2
        assert np.abs(pixels(mistake) - wanted).mean() < 8


def test_one_picture_without_black_or_white_keeps_its_colours(photos):
    sky = photos[:1, :, :30, :30]
    (mistake,) = all_wrong(normalised(sky, *IMAGENET))
    assert np.array_equal(pixels(mistake), (sky[0] * 255).round().permute(1, 2, 0))


def test_small_images_stay_as_they_are_and_noise_fits():
    noise = torch.randint(256, (2, 3, 300, 150), generator=torch.Generator().manual_seed(0)).byte()
    for images in (noise[:, 0, :8, :8], noise[:, 0, :28, :28], noise[:, :, :32, :32].permute(0, 2, 3, 1)):
        assert all(np.array_equal(pixels(m), image) for m, image in zip(all_wrong(images), images, strict=True))
    assert pixels(all_wrong(noise)[0]).shape == (96, 48, 3)
    assert len(all_wrong(255 * (noise[:, :, :96, :96] > 127).byte())[0].image) <= 4096


def test_scans_with_an_outlier_nan_and_many_slices():
    ramp = torch.linspace(-1000, 3000, 48).view(6, 8)
    scans = torch.zeros(6, 9, 6, 8)
    scans[:, 4] = ramp
    scans[1, 4, 0, 0] = 1e9
    scans[2, 4, 0, 1] = torch.nan
    wanted = ((ramp + 1000) / 4000 * 255).round()
    for mistake in all_wrong(scans) + all_wrong(scans[:, None]):
        assert np.array_equal(pixels(mistake)[1:], wanted[1:])


class Tokenizer:
    pad_token_id = 0

    def decode(self, ids):
        return spaced(ids)


def test_texts_tokens_and_features():
    def texts(inputs, **options):
        return [mistake.text for mistake in all_wrong(inputs, **options)]

    assert texts(["a b", "x" * 999]) == ["a b", "x" * 299 + "…"]
    assert texts([["a", "b"], ["c"]]) == texts(pd.Series(["a b", "c"], index=[1, 0])) == ["a b", "c"]
    assert texts(torch.tensor([[0.5, -2.0], [1.0, 1 / 3]])) == ["0.5, -2", "1, 0.3333"]
    assert texts(pd.DataFrame({"age": [70, 8], "sex": ["f", "m"]})) == ["70, f", "8, m"]
    padded = torch.tensor([[5, 0, 6, 0, 0], [0, 7, 7, 7, 7]])
    assert (
        texts(padded, decode=Tokenizer().decode) == texts([[5, 0, 6], [7] * 4], decode=spaced) == ["5 0 6", "7 7 7 7"]
    )
    assert texts(padded, decode=spaced) == ["5 0 6 0 0", "0 7 7 7 7"]


def test_evaluate_decodes_only_what_it_lists():
    logits, target, ids = dataset(2000).tensors
    decoded = []
    report = evaluate(
        logits, target, intervals=None, inputs=ids[:, None], decode=lambda x: decoded.append(x) or str(*x)
    )
    assert shown(report) == worst(logits, target) and len(decoded) == 100


def test_a_failing_decode_or_input_costs_only_that_input():
    with pytest.warns(EvalWarning, match="missing for 1 of 2 listed mistakes. decode failed with KeyError"):
        assert [m.text for m in all_wrong([[1], [2]], decode=lambda ids: {1: "one"}[ids[0]])] == ["one", None]
    with pytest.warns(EvalWarning, match="holds a NoneType"):
        assert [m.text for m in all_wrong(["one", None])] == ["one", None]
    with pytest.warns(EvalWarning, match="The predictions are labels"):
        assert evaluate([0, 1, 1], [0, 1, 0], ["accuracy"], inputs=list("abc")).mistakes == []


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.ones(2, 5, dtype=torch.long), "decode=tokenizer.decode"),
        (["a"], "1 item for 2 samples"),
        (torch.tensor([3, 4]), "as labels and ids do"),
        ({"a": 1, "b": 2}, "is a dict"),
        ([{}, {}], "holds a dict"),
    ],
)
def test_bad_inputs_raise_and_lose_nothing(inputs, message):
    evaluator = Evaluator(["accuracy"])
    evaluator.update([0.9], [0], inputs=["7"])
    with pytest.raises(ValueError, match=message):
        evaluator.update([0.9, 0.9], [0, 0], inputs=inputs)
    report = pickle.loads(pickle.dumps(evaluator)).compute()
    assert report.num_samples == 1 and shown(report) == [7]


def test_inputs_that_begin_late_or_stop():
    evaluator = Evaluator(["accuracy"])
    evaluator.update([0.9], [0])
    with pytest.raises(ValueError, match="the first one had none"):
        evaluator.update([0.9], [0], inputs=["1"])
    evaluator.reset()
    evaluator.update([0.9], [0], inputs=["0"])
    evaluator.update([0.8], [0])
    evaluator.update([0.7], [0], inputs=["2"])
    with pytest.warns(EvalWarning, match="came without inputs"):
        assert shown(evaluator.compute()) == [0, None, 2]
    with pytest.raises(ValueError, match="decode must be a function"):
        Evaluator(decode="utf-8")


def test_files_and_tables(tmp_path):
    text = "<b>|\n\x1b[2J \ud800" + "long " * 40
    inputs = [numbered_images(8)[7], text]
    report = evaluate([0.9, 0.8, 0.1, 0.9], [0, 0, 0, 1], ["accuracy"], inputs=2 * inputs)
    path = tmp_path / "report.json"
    report.save(path)
    first, second = Report.load(path).mistakes
    assert (number_of(first), first.text, second.image, second.text) == (7, None, None, text)
    markdown = aligned_markdown(mistake_table(report, 10))
    assert len(markdown.splitlines()) == 6 and "<b>" not in markdown and markdown.endswith("... |")
    assert "\x1b" not in str(report) and str(report).encode()

    wide = io.BytesIO()
    Image.new("1", (5000, 5000)).save(wide, "PNG")
    files = [b"<svg onload=alert(1)>", wide.getvalue(), first.image[:20], first.image + bytes(2**15)]
    document = json.loads(path.read_text())
    bad_images = [*(base64.b64encode(content).decode() for content in files), "?", 3]
    for field, value in [*(("image", image) for image in bad_images), ("text", "x" * 2001), ("text", 3)]:
        path.write_text(json.dumps({**document, "mistakes": [{**document["mistakes"][0], field: value}]}))
        with pytest.raises(ValueError, match=f"is damaged: .*{field} holds"):
            Report.load(path)
