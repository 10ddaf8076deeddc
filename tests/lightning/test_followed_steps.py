"""Following the first steps finds the masks of any loss and the meaning of an axis, and changes nothing."""

import copy
import re
import weakref

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader

from lightning_evalkit import EvalCallback
from lightning_evalkit.lightning.predictions.data_flow import routes, step_flow
from tests.lightning.kit import exactly, our_warnings, trainer

bce = F.binary_cross_entropy_with_logits
N = 24
generator = torch.Generator().manual_seed(0)
FEATURES = torch.randn(N, 4, generator=generator)
LABELS = (torch.rand(N, 4, generator=generator) < 0.5).float()
KNOWN = torch.rand(N, 4, generator=generator) < 0.7
KNOWN[:8] = True  # The first batch does not show the mask.
ANNOTATED = torch.tensor([1.0, 0, 1, 1])
TABLE = {"x": FEATURES, "y": LABELS, "m": KNOWN.float(), "index": torch.arange(N)}
ORGAN = torch.rand(N, 5, 6, generator=generator) < 0.6
IMAGES = {
    "x": torch.randn(N, 3, 5, 6, generator=generator),
    "y": torch.randint(3, (N, 5, 6), generator=generator) * ORGAN,
    "organ": ORGAN,
}


class Module(L.LightningModule):
    """`step(scores, batch)` is the rest of the step."""

    def __init__(self, net, step):
        super().__init__()
        self.net, self.step = net, step
        self.auroc = torchmetrics.AUROC("binary")

    def validation_step(self, batch):
        return self.step(self.net(batch["x"]), {**batch, "module": self})


def loader(columns):
    return DataLoader([dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)], 8)


def run(net, step, columns, **options):
    callback = EvalCallback(["accuracy"], **options)
    with our_warnings() as warnings:
        trainer(callback).validate(Module(net, step), loader(columns), verbose=False)
    return callback.reports["val"], warnings


def returning(loss):
    return lambda scores, batch: {"loss": loss(scores, batch), "logits": scores, "y": batch["y"]}


def by_hand(scores, batch):
    return -(batch["y"] * F.logsigmoid(scores) + (1 - batch["y"]) * F.logsigmoid(-scores))


def accuracy(net, known):
    return exactly(metrics.accuracy_score(LABELS[known], (net(FEATURES) >= 0)[known]))


def masked(scores, batch):
    return (by_hand(scores, batch) * batch["m"]).sum() / batch["m"].sum()


def metric_beside(scores, batch):
    batch["module"].auroc.update(scores[batch["m"] > 0], batch["y"][batch["m"] > 0].long())
    return bce(scores, batch["y"])


IN_THE_BATCH = {
    "without a name": returning(masked),
    "where": returning(lambda z, b: torch.where(b["m"] == 1, by_hand(z, b), 0).mean()),
    "only where it matters": returning(lambda z, b: by_hand(z, b)[... if b["m"].all() else b["m"] > 0].mean()),
    "label by label": returning(lambda z, b: sum(by_hand(z, b)[:, c] @ b["m"][:, c] for c in range(4))),
    "beside an unmasked loss": lambda z, b: bce(z, b["y"]) + masked(z, b),
    "in an accuracy": lambda z, b: {"loss": bce(z, b["y"]), "acc": ((z > 0) == b["y"])[b["m"] > 0].float().mean()},
    "in a metric": metric_beside,
}


@pytest.mark.parametrize("step", IN_THE_BATCH.values(), ids=IN_THE_BATCH)
def test_the_line_in_the_warning_gives_the_masked_value(step):
    net = nn.Linear(4, 4)
    _, (warning,) = run(net, step, TABLE)
    report, warnings = run(net, step, TABLE, mask=re.search(r'add mask="(\w+)" to', warning)[1])
    assert (report["accuracy"], warnings) == (accuracy(net, KNOWN), [])


MADE_IN_THE_STEP = {
    "from the input": (lambda b: b["x"] > -0.5, FEATURES > -0.5),
    "a buffer for the samples": (lambda b: KNOWN[b["index"]], KNOWN),
    "a buffer for the labels": (lambda b: ANNOTATED, ANNOTATED.bool().expand(N, 4)),
}


@pytest.mark.parametrize(("mask_of", "known"), MADE_IN_THE_STEP.values(), ids=MADE_IN_THE_STEP)
def test_a_mask_that_is_not_in_the_batch_is_to_be_returned(mask_of, known):
    net = nn.Linear(4, 4)
    columns = {name: TABLE[name] for name in ("x", "y", "index")}
    step = returning(lambda z, b: (by_hand(z, b) * mask_of(b)).mean())
    for each in (step, lambda z, b: bce(z, b["y"], mask_of(b).float())):
        _, (warning,) = run(net, each, columns)
        assert 'return it from the step as {"known": mask}' in warning
    report, warnings = run(net, lambda z, b: {**step(z, b), "known": mask_of(b).expand_as(z)}, columns, mask="known")
    assert (report["accuracy"], warnings) == (accuracy(net, known), [])


class Annotated(torch.Tensor):
    """As MONAI's `MetaTensor` does, it passes its class on."""


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4))

    def forward(self, x):
        return x @ self.weight


class WithASubclass(nn.Linear):
    def forward(self, x):
        return super().forward(x).as_subclass(Annotated)


def test_a_long_loop_ends_the_following_and_leaves_the_guess_from_the_batch(monkeypatch):
    monkeypatch.setattr(step_flow, "_MAX_WORK", 1000)
    layer = nn.Linear(4, 4)
    is_followed = []

    def net(x):
        for _ in range(30):
            x = x + layer(x).tanh()
            is_followed.append(any(flow._routes_of(x) for flow in step_flow._flows))
        return x

    columns = {"x": FEATURES, "y": LABELS, "known": KNOWN}
    _, (warning,) = run(net, returning(lambda z, b: by_hand(z, b)[b["known"]].mean()), columns)
    assert 'add mask="known"' in warning
    assert 0 < sum(is_followed) < 30


@pytest.mark.parametrize("net", [nn.Identity(), Functional(), WithASubclass(4, 4)], ids=lambda net: type(net).__name__)
def test_other_kinds_of_model(net):
    kept = []
    _, (warning,) = run(net, returning(lambda z, b: kept.append(z) or masked(z, b)), TABLE)
    assert 'add mask="m"' in warning
    assert all(type(scores) is type(net(FEATURES)) for scores in kept)


def test_a_compiled_model_is_followed_from_its_output_and_compiles_once():
    graphs = []
    net = torch.compile(Functional(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    _, (warning,) = run(net, returning(masked), TABLE)
    assert ('add mask="m"' in warning, len(graphs)) == (True, 1)


def test_a_compiled_loss_beside_an_unmasked_one_leaves_the_guess_from_the_batch():
    loss = torch.compile(lambda z, y, known: ((z - y) * known).sum(), backend="eager")
    _, (warning,) = run(nn.Linear(4, 4), lambda z, b: bce(z, b["y"]) + loss(z, b["y"], b["m"]), TABLE)
    assert 'add mask="m"' in warning


OTHER_HEAD = nn.Linear(4, 4)
UNMASKED = {
    "focal": lambda z, b: (by_hand(40 * z, b) * ((40 * z).sigmoid() - b["y"]) ** 2 * (0.25 + b["y"] / 2)).mean(),
    "class weights": lambda z, b: (by_hand(z, b) * torch.arange(4)).mean(),
    "pos_weight": lambda z, b: bce(z, b["y"], pos_weight=ANNOTATED),
    "more weight on some": lambda z, b: (by_hand(z, b) + 3 * b["m"] * by_hand(z, b)).mean(),
    "each site's loss": lambda z, b: sum(by_hand(z, b)[b["index"] % 3 == site].mean() for site in range(3)),
    "examples for a logger": lambda z, b: (z[torch.tensor([1, 5])].tolist(), by_hand(z, b).mean())[1],
    "the mask of another head": lambda z, b: by_hand(z, b).mean() + masked(OTHER_HEAD(b["x"]), b),
}


@pytest.mark.parametrize("loss", UNMASKED.values(), ids=UNMASKED)
def test_a_loss_without_a_mask_stays_quiet(loss):
    assert run(nn.Linear(4, 4), returning(loss), {**TABLE, "known": KNOWN})[1] == []


def one_hot(batch):
    return F.one_hot(batch["y"], 3).movedim(-1, 1).float()


def dice(probabilities, target):
    return -((probabilities * target).sum((0, 2, 3)) / (probabilities.sum((0, 2, 3)) + target.sum((0, 2, 3)))).mean()


OF_IMAGES = {
    "Dice": lambda z, b: dice(z.softmax(1), one_hot(b)),
    "Dice without the background": lambda z, b: dice(z.softmax(1)[:, 1:], one_hot(b)[:, 1:]),
    "Dice class by class": lambda z, b: sum(dice(z.softmax(1)[:, c, None], b["y"][:, None] == c) for c in (1, 2)),
    "label smoothing": lambda z, b: -(z.log_softmax(1) * (0.9 * one_hot(b) + 0.03)).sum(1).mean(),
    "class weights": lambda z, b: -((z.log_softmax(1) * one_hot(b)).sum(1) * torch.tensor([0, 0.5, 2])[b["y"]]).mean(),
}


@pytest.mark.parametrize("loss", OF_IMAGES.values(), ids=OF_IMAGES)
def test_an_organ_around_the_target_is_no_mask(loss):
    assert run(nn.Conv2d(3, 3, 1), returning(loss), IMAGES)[1] == []


def test_an_organ_is_a_mask_if_the_loss_uses_it():
    step = returning(lambda z, b: dice(z.softmax(1) * b["organ"][:, None], one_hot(b)))
    _, (warning,) = run(nn.Conv2d(3, 3, 1), step, IMAGES)
    assert 'add mask="organ"' in warning


def test_one_callback_does_not_follow_what_another_computes():
    module = Module(nn.Identity(), lambda z, b: (F.cross_entropy(z, b["y"], reduction="none") * b["organ"]).mean())
    callbacks = [EvalCallback(["accuracy"], prefix=prefix) for prefix in "ab"]
    with our_warnings() as warnings:
        trainer(*callbacks).validate(module, loader(IMAGES), verbose=False)
    wanted = metrics.accuracy_score(IMAGES["y"][ORGAN], IMAGES["x"].argmax(1)[ORGAN])
    assert [callback.reports["val"]["accuracy"] for callback in callbacks] == exactly([wanted] * 2)
    assert warnings == []


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.embed, self.encoder, self.head = nn.Linear(1, 8), nn.TransformerEncoder(layer, 1), nn.Linear(8, 1)

    def forward(self, x):
        # Only the fast path puts zeros at the padding.
        is_padding = (torch.arange(4) == 3).expand(x.shape)
        return self.head(self.encoder.forward(self.embed(x[..., None]), src_key_padding_mask=is_padding))[..., 0]


def test_outputs_and_random_numbers_stay_the_same_and_attention_keeps_its_fast_path():
    net = Encoder().eval()
    seen = []

    def step(scores, batch):
        seen.append((scores, copy.deepcopy(scores), F.dropout(scores), masked(scores, batch)))
        return scores, batch["y"]

    for options in ({}, {"mask": False, "task": "multilabel"}):
        torch.manual_seed(0)
        run(net, step, TABLE, **options)
    with torch.no_grad():
        assert torch.equal(seen[0][0], net(FEATURES[:8]))
    for followed, alone in zip(seen[:3], seen[3:], strict=True):
        assert all(type(tensor) is torch.Tensor for tensor in followed)
        assert all(map(torch.equal, followed, alone))


def test_residual_blocks_do_not_pile_up_their_tensors(monkeypatch):
    monkeypatch.setattr(routes, "_MAX_BYTES_HELD", 300)
    layer, head = nn.Linear(4, 4), nn.Linear(4, 4)
    most_alive = []

    def net(x):
        gates = []
        for _ in range(20):
            gate = torch.ones(8, 4)
            gates.append(weakref.ref(gate.untyped_storage()))
            x = x + layer(x).tanh() * gate
        most_alive.append(sum(gate() is not None for gate in gates))
        return head(x)

    _, (warning,) = run(net, returning(masked), TABLE)
    assert 'add mask="m"' in warning
    assert max(most_alive) <= 4


class Reshapes(nn.Module):
    def __init__(self, compute, *layers):
        super().__init__()
        self.compute, self.layers = compute, nn.ModuleList(layers)

    def forward(self, x):
        return self.compute(x, *self.layers)


# The input and the labels are the same for all.
MODELS = {
    "an output for each label": ("multilabel", Reshapes(lambda x, a: a(x), nn.Linear(4, 4))),
    "a head for each label": (
        "multilabel",
        Reshapes(lambda x, *heads: torch.cat([head(x) for head in heads], 1), *(nn.Linear(4, 1) for _ in range(4))),
    ),
    "one output at each position": ("binary", Reshapes(lambda x, a: a(x[..., None])[..., 0], nn.Linear(1, 1))),
    "flattened positions": ("binary", Reshapes(lambda x, a: a(x.view(-1, 1)).view(x.shape), nn.Linear(1, 1))),
    "a loop over time": ("binary", Reshapes(lambda x, a: torch.cat([*map(a, x.split(1, 1))], 1), nn.Linear(1, 1))),
    "a convolution": ("binary", Reshapes(lambda x, a: a(x[:, None])[:, 0], nn.Conv1d(1, 1, 3, padding=1))),
    "compiled": ("binary", torch.compile(nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Linear(1, 1)), backend="eager")),
}


def selects(scores, batch):
    known = batch["y"] >= 0
    return bce(scores.view(known.shape)[known], batch["y"][known])


@pytest.mark.parametrize(("task", "net"), MODELS.values(), ids=MODELS)
def test_the_last_layer_tells_labels_from_tokens(task, net):
    report, warnings = run(net, selects, {"x": FEATURES, "y": LABELS.masked_fill(~KNOWN, -1)})
    assert (report.task, report.num_samples, warnings) == (task, N, [])
    assert report["accuracy"] == accuracy(lambda x: net(x).view(N, 4), KNOWN)


def test_a_selection_of_all_labels_is_multilabel_and_a_plain_flatten_is_not():
    columns = {"x": FEATURES, "y": LABELS}
    for step, task in [(selects, "multilabel"), (lambda z, b: bce(z.view(-1), b["y"].view(-1)), "binary")]:
        report, warnings = run(nn.Linear(4, 4), step, columns)
        assert (report.task, warnings) == (task, [])


def test_positions_that_no_input_has_may_be_queries_for_labels():
    net = Reshapes(lambda x, a, b: b(a(x).view(-1, 4, 2))[..., 0], nn.Linear(3, 8), nn.Linear(2, 1))
    report, (warning,) = run(net, selects, {"x": FEATURES[:, :3], "y": LABELS.masked_fill(~KNOWN, -1)})
    assert (report.task, 'task="binary"' in warning, 'task="multilabel"' in warning) == ("binary", True, True)
