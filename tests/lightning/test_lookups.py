"""`preds`, `target`, `mask`, `weights`, `ids` and `groups`: the user says where things are."""

import copy
import pickle
import re
from collections import namedtuple
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_evalkit import EvalCallback, EvalWarning
from tests.lightning.kit import dataset, exactly, our_warnings, reference, trainer

DATA = dataset(41)
LOGITS, LABELS, INDICES = DATA.tensors
KNOWN = INDICES % 4 > 0
SAMPLES = [
    {
        "x": LOGITS[i],
        "label": LABELS[i],
        "known": KNOWN[i],
        "w": float(i + 1),
        "path": f"{i}.png",
        "meta": {"site": "ab"[i % 2]},
    }
    for i in range(41)
]


class Net(nn.Module):
    def __init__(self, wrap=lambda logits: logits):
        super().__init__()
        self.gain, self.wrap = nn.Parameter(torch.ones(())), wrap

    def forward(self, x):
        return self.wrap(self.gain * x)


class DiceLoss(nn.Module):
    def forward(self, logits, target):
        return 1 - logits.softmax(1).gather(1, target[:, None]).mean()


class Module(L.LightningModule):
    def __init__(self, step, net=None):
        super().__init__()
        self.step, self.net = step, Net() if net is None else net
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch):
        return self.step(self, batch)


def run(step, net=None, collate=default_collate, **options):
    callback = EvalCallback(**options)
    module = step if isinstance(step, nn.Module) else Module(step, net)
    with our_warnings() as warnings:
        trainer(callback).validate(module, DataLoader(SAMPLES, 10, collate_fn=collate), verbose=False)
    assert warnings == []
    return callback.reports["val"]


def only_forward(self, batch):
    self.net(batch["x"])


SOURCES = {
    "returned": lambda self, b: (self.net(b["x"]), b["label"]),
    "other keys": lambda self, b: {"y_hat": self.net(b["x"]), "label": b["label"]},
    "loss": lambda self, b: F.cross_entropy(self.net(b["x"]), b["label"]),
    "metric": lambda self, b: self.accuracy(self.net(b["x"]), b["label"]),
    "loss module": lambda self, b: DiceLoss()(self.net(b["x"]), b["label"]),
}


@pytest.mark.parametrize("step", SOURCES.values(), ids=SOURCES)
def test_each_option_works_alone_beside_any_source(step):
    predicted = LOGITS.argmax(1)
    assert dict(run(step, preds="net")) == exactly(reference(DATA))
    assert dict(run(step, mask="known")) == exactly(reference(DATA, KNOWN))
    weighted = metrics.accuracy_score(LABELS, predicted, sample_weight=INDICES + 1)
    assert run(step, weights="w")["accuracy"] == exactly(weighted)
    assert run(step, ids="path").mistakes[0].id in {f"{i}.png" for i in INDICES[predicted != LABELS]}
    assert dict(run(step, groups=["meta.site"]).slices["meta.site"]["b"]) == exactly(reference(DATA, slice(1, None, 2)))

    def with_true_labels(samples):
        batch = default_collate(samples)
        return {**batch, "truth": batch["label"], "label": (batch["label"] + 1) % 3}

    with our_warnings():
        callback = EvalCallback(target="truth")
        trainer(callback).validate(Module(step), DataLoader(SAMPLES, 10, collate_fn=with_true_labels), verbose=False)
    assert dict(callback.reports["val"]) == exactly(reference(DATA))


Pair = namedtuple("Pair", ["x", "y"])
BATCHES = {
    "a position": (lambda b: [b["x"], b["label"]], 1),
    "from the end": (lambda b: (b["x"], b["path"], b["label"]), -1),
    "a position as text": (lambda b: [b["x"], {"y": b["label"]}], "1.y"),
    "a field": (lambda b: Pair(b["x"], b["label"]), "y"),
    "an attribute": (lambda b: {"x": b["x"], "graph": SimpleNamespace(y=b["label"])}, "graph.y"),
    "a key with a dot": (lambda b: {"x": b["x"], "label.cls": b["label"]}, "label.cls"),
    "a list of numbers": (lambda b: {"x": b["x"], "y": b["label"].tolist()}, "y"),
}


@pytest.mark.parametrize(("shape", "path"), BATCHES.values(), ids=BATCHES)
def test_paths(shape, path):
    def step(self, batch):
        logits = self.net(batch["x"] if isinstance(batch, dict) else batch[0])
        return logits.sum(), logits.mean()  # As a loss and an accuracy, which a position does not mean.

    report = run(step, collate=lambda samples: shape(default_collate(samples)), preds="net", target=path)
    assert dict(report) == exactly(reference(DATA))


def test_the_result_comes_before_the_batch_and_the_submodule():
    step = lambda self, b: {"net": -self.net(-b["x"]), "w": b["label"]}  # noqa: E731
    assert dict(run(step, preds="net", target="w")) == exactly(reference(DATA))


def test_a_label_that_the_step_removes_from_the_batch():
    step = lambda self, b: (b.pop("label"), self.net(b["x"]))[1].sum()  # noqa: E731
    assert dict(run(step, preds="net", target="label")) == exactly(reference(DATA))


def test_a_bare_tensor_is_the_predictions_of_a_named_target():
    assert dict(run(lambda self, b: self.net(b["x"]), target="label")) == exactly(reference(DATA))


OUTPUTS = {
    "an object with logits": (lambda: Net(lambda z: SimpleNamespace(loss=None, logits=z)), "net"),
    "a tuple": (lambda: Net(lambda z: (-z, z)), "net.1"),
    "an inner module": (lambda: nn.Sequential(Net(), Net(torch.neg)), "net.0"),
    "changed in place": (lambda: nn.Sequential(Net(), nn.ReLU(inplace=True)), "net.0"),
    "compiled": (lambda: torch.compile(Net(), backend="eager"), "net"),
    "inside a compiled one": (lambda: torch.compile(nn.Sequential(Net()), backend="eager", fullgraph=True), "net.0"),
}


@pytest.mark.parametrize(("make", "path"), OUTPUTS.values(), ids=OUTPUTS)
def test_outputs_of_submodules(make, path):
    torch.compiler.reset()
    assert dict(run(only_forward, make(), preds=path, target="label")) == exactly(reference(DATA))


def test_a_compiled_step_gets_the_line_and_it_works():
    torch.compiler.reset()
    module = torch.compile(Module(SOURCES["loss module"]), backend="eager")
    with pytest.raises(ValueError, match=r'EvalCallback\(preds="net", target="label"\)'):
        run(module)
    with pytest.raises(ValueError, match=r"torch.compiler.reset\(\)"):
        run(module, preds="net", target="label")
    torch.compiler.reset()
    assert dict(run(module, preds="net", target="label")) == exactly(reference(DATA))


WRONG = {
    "no such key": (only_forward, None, {"target": "labels"}, r"target=\"labels\" is neither.*'label'.*'meta.site'"),
    "no such module": (only_forward, None, {"preds": "model"}, r"preds=\"model\" is neither.*submodules are 'net'"),
    "not called": (lambda self, b: self.net.forward(b["x"]), None, {}, "calls `forward` directly"),
    "called twice": (lambda self, b: self.net(self.net(b["x"]) + 1), None, {}, "2 times, with different results"),
    "several outputs": (only_forward, Net(lambda z: (z, z)), {}, "output has '0', '1'"),
    "text": (only_forward, None, {"target": "path"}, "has to name numbers"),
    "no target": (only_forward, None, {"target": None}, r"returned no target.*\n(.*\n)*.*target=\"label\""),
}


@pytest.mark.parametrize(("step", "net", "options", "text"), WRONG.values(), ids=WRONG)
def test_a_wrong_path_says_what_there_is(step, net, options, text):
    with pytest.raises(ValueError, match=text):
        run(step, net, **{"preds": "net", "target": "label", **options})


@pytest.mark.parametrize("options", [{"target": LABELS}, {"preds": ""}, {"mask": True}, {"groups": [len]}])
def test_what_is_no_path_is_refused_at_once(options):
    with pytest.raises(ValueError, match="says where something is"):
        EvalCallback(**options)


def test_the_options_survive_a_pickle_and_name_their_groups():
    callback = pickle.loads(pickle.dumps(EvalCallback(preds="net", target="label", groups={"site": "meta.site"})))
    (logged,) = trainer(callback).validate(Module(only_forward), DataLoader(SAMPLES, 10), verbose=False)
    assert logged["val/worst_site/f1"] == exactly(min(reference(DATA, slice(i, None, 2))["f1"] for i in (0, 1)))


def test_the_suggested_line_takes_the_head_and_not_the_features():
    class TwoParts(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.head, self.backbone = Net(lambda features: features[:, :3]), Net(lambda x: x.repeat(1, 4))

        def validation_step(self, batch):
            return self.head(self.backbone(batch[0])).mean()

    as_tuple = lambda samples: (*default_collate([(s["x"], s["label"]) for s in samples]), torch.arange(len(samples)))  # noqa: E731
    with pytest.raises(ValueError, match=r"'head' \(10, 3\), 'backbone' \(10, 12\)") as error:
        run(TwoParts(), collate=as_tuple)
    options = eval("dict" + re.search(r"    EvalCallback(\(.*\))", str(error.value))[1])
    assert dict(run(TwoParts(), collate=as_tuple, **options)) == exactly(reference(DATA))


def with_node_masks(samples):
    batch = default_collate(samples)
    return {**batch, "val_mask": batch["known"], "test_mask": ~batch["known"], "padding": ~batch["known"]}


def test_the_suggested_line_has_the_mask_of_the_stages_nodes():
    class Nodes(Module):
        test_step = Module.validation_step

    def collate(samples):
        return {name: value for name, value in with_node_masks(samples).items() if name not in ("known", "padding")}

    with pytest.raises(ValueError, match=r'EvalCallback\(preds="net", target="label", mask="\{stage\}_mask"\)'):
        run(only_forward, collate=collate)
    callback = EvalCallback(preds="net", target="label", mask="{stage}_mask")
    trainer(callback).validate(Nodes(only_forward), DataLoader(SAMPLES, 10, collate_fn=collate), verbose=False)
    trainer(callback).test(Nodes(only_forward), DataLoader(SAMPLES, 10, collate_fn=collate), verbose=False)
    assert dict(callback.reports["val"]) == exactly(reference(DATA, KNOWN))
    assert dict(callback.reports["test"]) == exactly(reference(DATA, ~KNOWN))


SELECTING = {
    "loss": lambda self, b: F.cross_entropy(self.net(b["x"])[b["known"]], b["label"][b["known"]]),
    "metric": lambda self, b: self.accuracy(self.net(b["x"])[b["known"]], b["label"][b["known"]]),
}


@pytest.mark.parametrize("step", SELECTING.values(), ids=SELECTING)
@pytest.mark.parametrize(
    "options",
    [{"mask": "known", "ids": "path"}, {"mask": "~padding"}, {"target": "label"}, {"preds": "net", "target": "label"}],
)
def test_options_beside_a_step_that_selects_its_rows(step, options):
    callback = EvalCallback(**options)
    with our_warnings():
        trainer(callback).validate(Module(step), DataLoader(SAMPLES, 21, collate_fn=with_node_masks), verbose=False)
    assert dict(callback.reports["val"]) == exactly(reference(DATA, KNOWN))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("options", [{"mask": 2}, {"target": 1}, {"preds": "net"}])
def test_options_beside_a_time_first_loss(options, flatten):
    z, y, _ = dataset(12, tokens=(4,)).tensors
    known = torch.arange(48).view(12, 4) % 5 > 0

    def step(self, batch):
        z, y = self.net(batch[0]).transpose(0, 1), batch[1].T
        return F.cross_entropy(*((z.flatten(0, 1), y.flatten()) if flatten else (z.transpose(1, 2), y)))

    callback = EvalCallback(**options)
    with our_warnings():
        trainer(callback).validate(Module(step), DataLoader(list(zip(z, y, known, strict=True)), 8), verbose=False)
    rows = known if "mask" in options else torch.ones_like(known)
    assert callback.reports["val"]["accuracy"] == exactly(metrics.accuracy_score(y[rows], z.argmax(2)[rows]))


def test_a_step_that_sorts_its_rows():
    def step(self, batch):
        order = batch["x"][:, 0].argsort()
        return F.cross_entropy(batch["x"][order], batch["label"][order])

    assert dict(run(step, target="label")) == exactly(reference(DATA))
    with pytest.warns(EvalWarning, match="in another order"):
        trainer(EvalCallback(mask="known")).validate(Module(step), DataLoader(SAMPLES, 10), verbose=False)


def test_watching_leaves_the_module_its_classes_and_its_outputs_as_they_were():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    outputs, copies = [], []

    def step(self, batch):
        outputs.append(self.net(F.pad(batch["x"], (0, 1)).view(1, -1, 4))[0, :, :3])
        copies.append(copy.deepcopy(self.net))
        self.accuracy.update(outputs[-1], batch["label"])
        return DiceLoss()(outputs[-1], batch["label"])

    module = Module(step, encoder)
    before = (DiceLoss.forward, module.accuracy.update)
    callbacks = EvalCallback(prefix="a"), EvalCallback(prefix="b")
    (logged,) = trainer(*callbacks).validate(module, DataLoader(SAMPLES, 41), verbose=False)
    with torch.inference_mode():
        step(module, default_collate(SAMPLES))
    assert torch.equal(*outputs)
    assert logged["a/val/accuracy"] == logged["b/val/accuracy"] == metrics.accuracy_score(LABELS, outputs[0].argmax(1))
    assert (DiceLoss.forward, module.accuracy.update) == before
    assert not any(part._forward_hooks for part in module.modules())
    pickle.dumps(copies[0])
