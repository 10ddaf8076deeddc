"""A step does the same with the callback as without it, also where it looks at classes, compiles or patches torch."""

import contextlib
import copy
import inspect
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, has_torch_function
from torch.utils import swap_tensors
from torch.utils.checkpoint import checkpoint

from lightning_evalkit import EvalCallback
from lightning_evalkit.internals.weak_notes import WeakNotes
from tests.lightning.kit import exactly, our_warnings, trainer

generator = torch.Generator().manual_seed(0)
FEATURES = torch.randn(40, 4, generator=generator)
LABELS = (torch.rand(40, 4, generator=generator) < 0.5).float()
KNOWN = torch.rand(40, 4, generator=generator) < 0.7
# The fifth step is followed only from its unreduced loss on, and the others from their start.
BATCHES = list(zip(FEATURES.split(8), LABELS.split(8), KNOWN.split(8), strict=True))


class Module(L.LightningModule):
    """Keeps what `code` makes of the scores and of the unreduced loss."""

    def __init__(self, code, around_loss=contextlib.nullcontext):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(4, 4)
        self.code, self.around_loss = [code], around_loss  # In a list, a compiled module is no child.
        self.results = []

    def validation_step(self, batch):
        x, y, known = batch[:3]
        scores = self.net(x)
        with self.around_loss():
            losses = F.binary_cross_entropy_with_logits(scores, y, reduction="none")
        total = (losses * known).sum()
        self.results += [self.code[0](values) for values in (scores, losses)]
        return total


def torch_state():
    classes = (nn.MultiheadAttention, nn.TransformerEncoderLayer, torch.jit.ScriptFunction, torch._dynamo.eval_frame)
    functions = [value for owner in classes for value in vars(owner).values() if callable(value)]
    return _get_current_function_mode_stack(), functions, dict(nn.modules.module._global_forward_hooks)


def masked_accuracy(module):
    return metrics.accuracy_score(LABELS[KNOWN], (module.net(FEATURES) >= 0)[KNOWN])


def check_against_plain_run(code, batches=BATCHES, **options):
    """Asserts equal results, and the right accuracy or a warning. Returns the warnings."""
    alone, watched = Module(code, **options), Module(code, **options)
    callback = EvalCallback(["accuracy"])
    trainer().validate(alone, iter(batches), verbose=False)
    before = torch_state()
    with our_warnings() as messages:
        trainer(callback).validate(watched, iter(batches), verbose=False)
    assert torch_state() == before
    assert list(map(repr, map(type, watched.results))) == list(map(repr, map(type, alone.results)))
    torch.testing.assert_close(watched.results, alone.results, rtol=0, atol=0)
    # A step that keeps its unmasked loss gets a warning.
    assert messages or callback.reports["val"]["accuracy"] == exactly(masked_accuracy(alone))
    return messages


def swapped(values):
    first, second = values + 1, values + 2
    swap_tensors(first, second)
    return first


def saved(values):
    file = io.BytesIO()
    torch.save(values, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), len(pickle.dumps(vars(values)))


class Doubling(Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return result.mul(2) if function is torch.add else result


class Exponent:
    def __rpow__(self, base):
        return base + 1

    __rmul__ = __rpow__


class CopyOfAttention(nn.Module):
    def forward(self, x):
        return x + has_torch_function((x,))


def with_gradient(function):
    def code(values):
        with torch.inference_mode(False), torch.enable_grad():
            x = values.clone().requires_grad_()
            function(x).square().sum().backward()
        return x.grad

    return code


def in_a_thread(values):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.neg, values).result()


def double(x):
    return 2 * x


def after_a_device(values):
    with torch.device("meta"):
        SCRIPTED(values)
    return torch.ones(1)


def copied_with_a_cycle(values):
    tree = {"children": []}
    tree["children"].append({"parent": tree})
    return copy.deepcopy([tree, values])[1]


SCRIPTED = torch.jit.script(double)
ENCODER = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
LAST_IS_PADDING = torch.arange(8)[None] == 7
CODE = {
    "is": lambda x: type(x) is Tensor,
    "a dict by class": lambda x: {Tensor: x}[type(x)],
    "a parameter": lambda x: nn.Parameter(x, requires_grad=False),
    "swap_tensors": swapped,
    "torch.save": saved,
    "a subclass": lambda x: torch.add(x.as_subclass(Doubling), x).as_subclass(Tensor),
    "a reflected operator": lambda x: (x ** Exponent(), x * Exponent()),
    # Only the fast path puts zeros at the padding.
    "attention": lambda x: ENCODER.forward(x[None], src_key_padding_mask=LAST_IS_PADDING),
    "attention in vmap": torch.vmap(lambda x: ENCODER.layers[0](x[None, None])),
    "a copy of attention": CopyOfAttention(),
    "attention in a backward pass": with_gradient(lambda x: checkpoint(ENCODER, x[None], use_reentrant=False)),
    "TorchScript": SCRIPTED,
    "TorchScript on another device": after_a_device,
    "unique": lambda x: (torch.unique(x), torch.unique(x, return_counts=True), torch.unique_consecutive(x)),
    "a deep copy": copied_with_a_cycle,
    "a trace": lambda x: len(list(torch.jit.trace(lambda y: y * (y > 0), x).graph.nodes())),
    "another thread": in_a_thread,
}
if "weight" in inspect.signature(F.l1_loss).parameters:
    CODE["an argument that torch does not hand over"] = lambda x: F.l1_loss(x, 0 * x, weight=KNOWN[:8].float())


@pytest.mark.parametrize("code", CODE.values(), ids=CODE)
def test_code_gives_the_same_result(code):
    check_against_plain_run(code)


@pytest.mark.parametrize(("owner", "name"), [(F, "softmax"), (Tensor, "cumsum"), (Tensor, "mul"), (torch, "cumsum")])
def test_a_wrapper_around_a_torch_function_runs_as_often(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: original(*args) + 1)
    check_against_plain_run(lambda x: (getattr(owner, name)(x, 1), x * 2))


@pytest.mark.parametrize(
    "function", [double, nn.Sequential(nn.Tanh()), ENCODER.layers[0]], ids=["def", "tanh", "layer"]
)
def test_compiled_code_does_not_compile_again_or_warn(function):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    with torch._dynamo.config.patch(error_on_recompile=True), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        check_against_plain_run(compiled)
    assert len(graphs) <= 1


def test_a_mask_is_still_seen_after_a_compiled_call():
    compiled = torch.compile(double, backend="eager")

    @contextlib.contextmanager
    def then_compiled():
        yield
        compiled(FEATURES)

    assert not check_against_plain_run(torch.numel, around_loss=then_compiled)


class WithUncompiledLoss(Module):
    def __init__(self):
        super().__init__(None)
        self.validation_step = torch.compile(self.step, backend="eager")

    def step(self, batch):
        return self.loss(self.net(batch[0]), *batch[1:])

    @torch.compiler.disable
    def loss(self, scores, y, known):
        return (F.binary_cross_entropy_with_logits(scores, y, reduction="none") * known).sum()


def test_a_mask_is_seen_in_an_uncompiled_part_of_a_compiled_step():
    module, callback = WithUncompiledLoss(), EvalCallback(["accuracy"])
    with our_warnings() as messages:
        trainer(callback).validate(module, iter(BATCHES), verbose=False)
    assert not messages
    assert callback.reports["val"]["accuracy"] == exactly(masked_accuracy(module))


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
def test_a_mask_is_seen_under_a_stance_that_never_switches_the_compiler_off():
    with torch.compiler.set_stance("eager_on_recompile"):
        assert not check_against_plain_run(torch.numel)


def test_an_export_runs_without_our_hooks(monkeypatch):
    """A real one takes seconds, and a strict one fails beside a global hook."""
    monkeypatch.setattr(torch.export, "export", lambda: len(nn.modules.module._global_forward_hooks))
    check_against_plain_run(lambda values: torch.export.export())


class Trained(Module):
    """Keeps the number of modes at each update of its weights."""

    def __init__(self, is_automatic):
        super().__init__(None)
        self.automatic_optimization = is_automatic

    def training_step(self, batch):
        x, y, known = batch
        losses = F.binary_cross_entropy_with_logits(self.net(x), y, reduction="none")
        if not self.automatic_optimization:
            self.optimizers().step()
        return (losses * known).sum()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0)
        optimizer.register_step_post_hook(lambda *_: self.results.append(len(_get_current_function_mode_stack())))
        return optimizer


@pytest.mark.parametrize("is_automatic", [True, False])
def test_an_optimizer_is_not_slowed_down_and_the_step_is_followed_after_it(is_automatic):
    module, callback = Trained(is_automatic), EvalCallback(["accuracy"], train=True)
    trainer(callback, limit_val_batches=0).fit(module, iter(BATCHES))
    assert module.results == [0] * len(BATCHES)
    assert callback.reports["train"]["accuracy"] == exactly(masked_accuracy(module))


def test_an_uninitialised_buffer_may_be_in_the_batch():
    batches = [(*batch, nn.UninitializedBuffer()) for batch in BATCHES]
    assert not check_against_plain_run(torch.numel, batches)


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def test_the_user_may_have_a_mode_around_the_loss():
    def is_gone(values):
        return not any(isinstance(mode, Passing) for mode in _get_current_function_mode_stack())

    assert not check_against_plain_run(is_gone, around_loss=Passing)


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    try:
        yield
    finally:
        torch.set_default_device(None)
        del torch._GLOBAL_DEVICE_CONTEXT.device_context  # On torch 2.4, `get_default_device` would raise.


@pytest.mark.parametrize("device", [default_device, lambda: torch.device("cpu")], ids=["default", "with"])
def test_the_user_may_choose_a_device(device):
    def in_a_new_thread(**options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(check_against_plain_run, torch.numel, **options).result()

    assert not in_a_new_thread(around_loss=device)
    with device():
        assert not in_a_new_thread()
        assert not check_against_plain_run(torch.numel)


def test_torch_is_as_before_after_an_error_in_compiled_code():
    def fails(values):
        torch._dynamo.graph_break()
        raise KeyError("in the step")

    module = Module(torch.compile(fails, backend="eager"))
    before = torch_state()
    with pytest.raises(KeyError, match="in the step"):
        trainer(EvalCallback()).validate(module, iter(BATCHES), verbose=False)
    assert torch_state() == before


def test_no_tensor_is_taken_from_a_weak_reference(monkeypatch):
    """On torch 2.4 that frees a tensor twice, if gloo's thread is letting go of it. Torch's dicts then call this."""
    taken = []
    monkeypatch.setattr(Tensor, "_fix_weakref", lambda tensor: taken.append(True))
    check_against_plain_run(torch.detach)
    assert not taken


def test_a_note_goes_with_its_tensor_and_is_not_left_to_the_next_at_that_address():
    notes, kept = WeakNotes(), torch.zeros(1)
    notes[kept] = "kept"
    for _ in range(20):
        tensor = torch.zeros(1)
        assert tensor not in notes
        notes[tensor] = "freed"
        del tensor
    assert (notes.pop_all(bool), len(notes)) == (["kept"], 0)
