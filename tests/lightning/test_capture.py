"""`LossCapture` around bare steps. Whole modules in a Trainer are in test_capture_modules.py."""

import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_evalkit import EvalCallback
from lightning_evalkit.internals.lazy_copy import MIN_VALUES_FOR_LAZY_COPY
from lightning_evalkit.internals.losses import ENDPOINTS
from lightning_evalkit.lightning.predictions.losses.torch_losses import LossCapture

bce, bce_logits = F.binary_cross_entropy, F.binary_cross_entropy_with_logits


def torch_state():
    endpoints = [getattr(home, name) for home, name in ENDPOINTS.values()]
    return [id(item) for item in endpoints + [getattr(F, name).__code__ for name in ENDPOINTS]]


@pytest.fixture(autouse=True)
def nothing_stays_patched():
    torch.manual_seed(0)
    before = torch_state()
    yield
    assert torch_state() == before


def batch(rows=8, classes=3):
    return torch.randn(rows, classes), torch.randint(classes, (rows,))


def run(step, capture=None):
    capture = capture or LossCapture()
    capture.start()
    try:
        step()
    finally:
        capture.stop()
    return capture.take()


@pytest.mark.parametrize(
    ("loss", "ignore_index"),
    [
        (F.cross_entropy, -100),
        (cross_entropy, -100),
        (nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.1), 2),
        (nn.CrossEntropyLoss(weight=torch.rand(3), reduction="sum"), -100),
        (nn.NLLLoss(ignore_index=0), 0),
    ],
)
def test_softmax_losses_give_their_arguments_and_keep_value_and_gradient(loss, ignore_index):
    logits, y = batch()
    x = logits.log_softmax(1).requires_grad_()
    plain, watched = loss(x, y), []
    taken = run(lambda: watched.append(loss(x, y)))
    assert torch.equal(taken.preds, x) and torch.equal(taken.target, y)
    assert not taken.preds.requires_grad
    assert taken.inferred_options == {"scores": "logits", "ignore_index": ignore_index}
    assert taken.warning is None
    assert "(scores (8, 3), target (8,))" in taken.description
    assert torch.equal(plain, watched[0])
    assert torch.equal(torch.autograd.grad(plain, x)[0], torch.autograd.grad(watched[0], x)[0])


@pytest.mark.parametrize(
    ("shape", "inferred"),
    [
        ((), {"task": "binary"}),
        ((6,), {"task": "binary"}),
        ((6, 1), {"task": "binary"}),
        ((6, 4), {"task": "multilabel"}),
        ((6, 1, 5, 5), {"task": "binary"}),
        ((6, 5, 1), {"task": "binary"}),
        ((6, 4, 5, 5), {"task": "multilabel", "class_dim": 1}),
        ((6, 5, 5), {}),
    ],
)
def test_bce_tells_the_task_only_where_the_shape_does(shape, inferred):
    x, y = torch.randn(shape), torch.randint(2, shape).float()
    assert run(lambda: bce_logits(x, y)).inferred_options == {"scores": "logits", **inferred}
    taken = run(lambda: bce(x.sigmoid(), y))
    assert taken.inferred_options == {"scores": "probabilities", **inferred}
    assert taken.preds.shape == taken.target.shape == (shape or (1,))


def test_extra_axes_have_the_classes_second_even_when_all_sizes_agree():
    taken = run(lambda: F.cross_entropy(torch.randn(3, 3, 3, 3), torch.randint(3, (3, 3, 3))))
    assert taken.inferred_options["class_dim"] == 1


def test_a_squeezed_last_batch_gets_its_axis_back():
    taken = run(lambda: F.cross_entropy(torch.randn(3), torch.tensor(2)))
    assert taken.preds.shape == (1, 3) and taken.target.tolist() == [2]


@pytest.mark.parametrize("pair", [(torch.ones(4), torch.ones(4)), (torch.ones(4, 1), torch.zeros(4).long())])
def test_cross_entropy_on_one_score_per_sample_is_refused(pair):
    with pytest.raises(ValueError, match="use binary_cross_entropy_with_logits"):
        run(lambda: F.cross_entropy(*pair))


def test_one_hot_targets_become_labels_and_soft_ones_never_do():
    x, y = batch()
    one_hot, capture = F.one_hot(y, 3).float(), LossCapture()
    soft = one_hot.clone()
    soft[:2] = torch.tensor([0.7, 0.3, 0.0])
    with pytest.raises(ValueError, match="2 soft targets"):
        run(lambda: F.cross_entropy(x, soft))
    for _ in range(4):
        assert run(lambda: F.cross_entropy(x, one_hot), capture).target.tolist() == y.tolist()
    assert run(lambda: F.cross_entropy(x, soft), capture).target.tolist() == [0.5, 0.5, *y[2:].tolist()]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [8, MIN_VALUES_FOR_LAZY_COPY])
@pytest.mark.parametrize("through", ["torch", "numpy", "an earlier numpy view"])
def test_later_changes_in_place_do_not_reach_what_was_taken(mode, rows, through):
    x, y = batch(rows)

    def step():
        scores, target = x.clone(), y.clone()
        view = scores.numpy() if through == "an earlier numpy view" else None
        F.cross_entropy(scores, target)
        target.zero_()
        if through == "torch":
            scores.zero_()
        else:
            (scores.numpy() if view is None else view).fill(0)
        assert not scores.any()

    with mode():
        taken = run(step)
    assert torch.equal(taken.preds, x) and torch.equal(taken.target, y)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_same_loss_twice_is_one_loss_unless_its_scores_changed(mode):
    def step(change):
        x, y = batch()
        F.cross_entropy(x, y), F.cross_entropy(x.view(-1, 3), y, reduction="none")
        F.cross_entropy(change(x), y)

    capture = LossCapture()
    with mode():
        for _ in range(6):
            assert run(lambda: step(torch.clone), capture).preds.shape == (8, 3)
        with pytest.raises(ValueError, match="3 losses on different"):
            run(lambda: step(torch.neg_))


def test_several_losses_are_listed_and_one_can_be_picked():
    (a, y), (b, z), flag = batch(), batch(classes=4), torch.randn(8)

    def step():
        F.cross_entropy(a, y), bce_logits(flag, torch.ones(8)), F.cross_entropy(b, z)

    for pick, expected in [(0, a), (2, b), (-1, b), ("binary_cross_entropy_with_logits", flag)]:
        assert torch.equal(run(step, LossCapture(pick)).preds, expected)
    for pick in [None, "cross_entropy", "nll_loss", 3, -4]:
        with pytest.raises(ValueError) as error:
            run(step, LossCapture(pick))
        for part in ["loss=2: cross_entropy(scores (8, 4), target (8,))", "prefix"]:
            assert part in str(error.value)


@pytest.mark.parametrize("pick", ["mse_loss", True, 1.0, [0]])
def test_a_pick_that_can_never_fit_is_refused_at_once(pick):
    with pytest.raises(ValueError, match="must be the position of a loss"):
        EvalCallback(loss=pick)


def test_a_position_gets_a_warning_when_steps_skip_a_loss():
    capture = LossCapture(0)
    assert run(lambda: [F.cross_entropy(*batch()) for _ in range(2)], capture).warning is None
    with torch.no_grad():  # An auxiliary loss in training alone is no cause.
        assert run(lambda: F.cross_entropy(*batch()), capture).warning is None
    assert "picks by position" in run(lambda: F.cross_entropy(*batch()), capture).warning


def test_a_step_without_a_loss_never_gets_that_of_an_earlier_step():
    capture = LossCapture()
    capture.start()
    F.cross_entropy(*batch())
    with pytest.raises(ValueError, match="called no cross-entropy"):
        run(lambda: F.mse_loss(torch.ones(2), torch.ones(2)), capture)
    capture.forget()
    with pytest.raises(ValueError, match="not watched"):
        capture.take()


def test_a_torch_without_the_private_function_fails_only_if_it_is_needed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(torch._C._nn, "nll_loss_nd")
        capture = LossCapture()
        capture.start()
        capture.stop()
    with pytest.raises(ValueError, match="nll_loss is watched"):
        capture.take()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_captures_stop_in_any_order(order):
    captures = [LossCapture(-1), LossCapture(-1)]
    for capture in captures:
        capture.start()
    expected = {}
    for index in order:
        expected[index], y = batch()
        F.cross_entropy(expected[index], y)
        captures[index].stop()
        captures[index].stop()
    assert all(torch.equal(captures[index].take().preds, x) for index, x in expected.items())


def test_each_thread_sees_its_own_losses():
    theirs = []
    thread = threading.Thread(target=lambda: theirs.append(run(lambda: F.cross_entropy(*batch(5)))))
    mine = run(lambda: (thread.start(), thread.join(), F.cross_entropy(*batch(7))))
    assert (len(mine.preds), len(theirs[0].preds)) == (7, 5)


def test_a_copy_made_during_a_step_works_alone():
    capture, copies = LossCapture("cross_entropy"), []
    run(lambda: (F.cross_entropy(*batch()), copies.append(pickle.loads(pickle.dumps(capture)))), capture)
    assert len(run(lambda: F.cross_entropy(*batch(5)), copies[0]).preds) == 5


def test_errors_of_the_loss_stay_the_same():
    with pytest.raises(IndexError, match="out of bounds"):
        run(lambda: F.cross_entropy(torch.randn(1, 3), torch.tensor([7])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_a_softmax_before_the_loss_is_noticed(loss, dtype):
    x, y = batch(classes=100)
    taken = run(lambda: loss(x.to(dtype).softmax(1), y))
    assert "passes probabilities" in taken.warning
    assert "scores" not in taken.inferred_options
    assert run(lambda: loss(x.to(dtype).log_softmax(1), y)).warning is None


@pytest.mark.parametrize(
    ("scale", "shift", "dtype"),
    [(0.05, 0, torch.float32), (0.6, 0, torch.float32), (3, 0, torch.bfloat16), (2, -12, torch.bfloat16)],
)
def test_a_sigmoid_before_the_loss_is_noticed(scale, shift, dtype):
    x = (scale * torch.randn(100 if dtype == torch.float32 else 256) + shift).to(dtype)
    assert "pass probabilities" in run(lambda: bce_logits(x.sigmoid(), torch.ones_like(x))).warning


def test_nll_on_scores_that_are_not_log_probabilities_is_noticed():
    x, y = batch()
    focal = (1 - x.softmax(1)) ** 2 * x.log_softmax(1)
    assert "not log-probabilities" in run(lambda: F.nll_loss(focal, y)).warning


def test_the_logits_of_untrained_models_raise_no_alarm():
    """Many of them lie between 0 and 1 for a whole batch."""
    inside = 0
    for _ in range(500):
        logits = nn.Sequential(nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 1))(torch.randn(64, 10))
        inside += bool(logits.min() >= 0 and logits.max() <= 1)
        capture = LossCapture()
        assert run(lambda x=logits: bce_logits(x, torch.ones(64, 1)), capture).warning is None
    assert inside > 20


@pytest.mark.parametrize("one_hot", [False, True])
def test_values_are_read_on_few_steps(one_hot):
    """Reading a value on the host is what makes a GPU wait."""
    reads = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "__bool__", "__int__", "__float__", "tolist", "equal", "cpu"):
                reads.append(step)
            return function(*args, **(kwargs or {}))

    capture, (x, y) = LossCapture(), batch()
    y = F.one_hot(y, 3).float() if one_hot else y
    for step in range(1, 101):  # noqa: B007
        with Spy():
            run(lambda: (F.cross_entropy(x, y), F.cross_entropy(x, y)), capture)
    assert sorted(set(reads)) == [1, 2, 3, 4, 8, 16, 32, 64]


def test_the_fast_path_of_a_transformer_stays_bit_equal():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, y = torch.randn(4, 6, 16), torch.randint(16, (4,))
    with torch.no_grad():
        assert torch.equal(run(lambda: F.cross_entropy(encoder(x)[:, 0], y)).preds, encoder(x)[:, 0])


def test_autocast_gives_the_scores_as_the_model_made_them():
    layer, (x, y), losses = nn.Linear(3, 3), batch(), []
    with torch.autocast("cpu", torch.bfloat16):
        taken = run(lambda: losses.append(F.cross_entropy(layer(x), y)))
        assert torch.equal(taken.preds, layer(x)) and torch.equal(losses[0], F.cross_entropy(layer(x), y))
    assert taken.preds.dtype == torch.bfloat16


LOSSES = {
    "imported": cross_entropy,
    "module": nn.CrossEntropyLoss(),
    "made in the step": lambda x, y: nn.CrossEntropyLoss()(x, y),
    "bce": lambda x, y: F.binary_cross_entropy_with_logits(x, F.one_hot(y, 3).float()),
}


def compiled(loss, backend):
    """A step as one graph, its layer, and the graphs compiled so far."""
    torch.compiler.reset()
    layer, graphs = nn.Linear(3, 3), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def step(x, y):
        logits = layer(x)
        return loss(logits, y), logits

    return torch.compile(step, backend=counting, fullgraph=True), layer, graphs


@pytest.mark.parametrize(("loss", "backend"), [("imported", "eager"), *((name, "aot_eager") for name in LOSSES)])
def test_a_compiled_step_is_seen_on_every_batch_without_recompiling(loss, backend):
    step, layer, graphs = compiled(LOSSES[loss], backend)
    capture = LossCapture()
    for rows in (8, 8, 8, 5, 6, 7, 8):
        x, y = batch(rows)
        capture.start()
        step(x, y)[0].backward()
        assert torch.equal(capture.take().preds, layer(x))
        gradient, layer.weight.grad = layer.weight.grad, None
        torch.testing.assert_close(gradient, torch.autograd.grad(LOSSES[loss](layer(x), y), layer.weight)[0])
    assert len(graphs) == 2  # One for the first size and one for all sizes, as without us.


@pytest.mark.skipif(torch.__version__ < (2, 5), reason="torch 2.4 reuses the unwatched graph, which gets an error")
def test_inductor_keeps_watched_and_unwatched_graphs_apart_and_bit_equal():
    """The unwatched graph comes first, so it is in the caches in memory and on disk."""
    step, _, graphs = compiled(F.cross_entropy, "inductor")
    capture = LossCapture()
    with torch.no_grad():
        for _ in range(3):
            x, y = batch()
            plain = step(x, y)
            capture.start()
            watched = step(x, y)
            assert torch.equal(capture.take().preds, plain[1])
            assert all(map(torch.equal, plain, watched))
    assert len(graphs) == 2
