"""Takes the predictions and the target from what a step passes to a loss module, such as a Dice or focal loss."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_evalkit.batches.contents import is_readable
from lightning_evalkit.internals.class_by_name import all_subclasses
from lightning_evalkit.internals.lazy_copy import copy_on_write
from lightning_evalkit.internals.loss_uses import LossUses
from lightning_evalkit.internals.tensors import plain
from lightning_evalkit.internals.watched_methods import watch_method
from lightning_evalkit.lightning.predictions.losses.torch_losses import LossCapture
from lightning_evalkit.lightning.predictions.submodules import has_weights

_LOSS_NAME = re.compile(
    "loss|criter|crit$|objective|entropy|focal|dice|jaccard|tversky|lovasz|smoothing|bce", re.IGNORECASE
)
# torch's other losses are for regression and embeddings, or end in a function that is watched anyway.
_TORCH_LOSSES = (nn.MultiMarginLoss, nn.MultiLabelSoftMarginLoss, nn.SoftMarginLoss)
# Their modules take predictions too, but are no losses.
_METRIC_PACKAGES = ("torchmetrics.", "lightning_evalkit.")
# These compare embeddings, which are no class scores.
_NAME_OF_EMBEDDING_LOSS = re.compile("triplet|contrast|supcon|xent|npair|circle|siamese|center", re.IGNORECASE)
_NAME_OF_TARGET = re.compile("true|target|label|gt|truth")
_NAME_OF_EMBEDDINGS = re.compile("embed|feat")
_ACTIVATIONS = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "cross_entropy"), "softmax"),
    **dict.fromkeys(("sigmoid", "log_sigmoid", "softplus", "binary_cross_entropy_with_logits"), "sigmoid"),
}


@dataclass(eq=False)
class LossModuleCall:
    """The arguments of one call, copied before the module could change them."""

    module: nn.Module
    scores: Tensor
    target: Tensor
    original_target: Tensor
    # "softmax" or "sigmoid", if the module was seen to apply one. That is only looked for if the shapes are equal.
    activation: str | None = None
    # The positions, among the step's calls of torch's own losses, of those that this module made.
    inner_losses: range = field(default=range(0))
    # For an unreduced result: its values, and what the step did with them.
    row_losses: Tensor | None = None
    uses: LossUses | None = None

    def __str__(self) -> str:
        return f"{type(self.module).__name__}(scores {tuple(self.scores.shape)}, target {tuple(self.target.shape)})"


def find_loss_classes(module: nn.Module) -> list[type]:
    """The classes whose `forward` may be a loss: by their name, or as a part of `module` that has no weights.

    Classes are watched and not objects, because a step may also use a global loss, or construct one.
    """
    classes = {cls for cls in all_subclasses(nn.Module) if _LOSS_NAME.search(cls.__name__)}
    classes |= {type(child) for child in module.children() if not has_weights(child) and _takes_two(child.forward)}
    owners = {next(base for base in cls.__mro__ if "forward" in vars(base)) for cls in classes if _may_be_loss(cls)}
    return [cls for cls in owners if _may_be_loss(cls) and inspect.isfunction(vars(cls)["forward"])]


class LossModuleCalls:
    """The calls that one step makes of these classes. The watching ends with `stack`.

    `module` is the LightningModule, and `torch_losses` watches the same step.
    """

    def __init__(
        self,
        module: nn.Module,
        classes: list[type],
        torch_losses: LossCapture,
        finds_activation: bool,
        stack: ExitStack,
    ) -> None:
        self.calls: list[LossModuleCall] = []
        self._module = module
        self._torch_losses = torch_losses
        self._finds_activation = finds_activation
        self._is_inside_a_call = False
        for cls in classes:
            stack.enter_context(watch_method(cls, "forward", partial(self._record, cls)))

    def _record(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_inside_a_call:  # One part of a combined loss.
            return None
        parameters = list(inspect.signature(vars(cls)["forward"]).parameters)
        names = [*parameters, *map(str, range(len(parameters), len(args)))]
        arguments = dict(zip(names, args, strict=False))
        arguments |= {name: kwargs[name] for name in parameters if name in kwargs} | kwargs
        call = _read_arguments(args[0], arguments)
        if call is None:
            return None
        return self._inside(call)

    @contextmanager
    def _inside(self, call: LossModuleCall) -> Iterator[Callable[[Any], None]]:
        has_several_columns = call.scores.ndim > 1 and call.scores.shape[1] > 1
        is_ambiguous = has_several_columns and call.scores.shape == call.target.shape
        first_loss = self._torch_losses.count()
        self._is_inside_a_call = True
        try:
            with _ActivationFinder(call) if is_ambiguous and self._finds_activation else nullcontext():
                yield partial(self._take_result, call)
        finally:
            self._is_inside_a_call = False
            call.inner_losses = range(first_loss, self._torch_losses.count())

    def _take_result(self, call: LossModuleCall, result: Any) -> None:
        """Without the name of a loss, only a single number shows that the module is one, and not a pooling layer."""
        is_number = isinstance(result, Tensor) and not result.ndim
        names = [cls.__name__ for cls in type(call.module).__mro__]
        names += [name for name, child in self._module.named_children() if child is call.module]
        if not (is_number or any(map(_LOSS_NAME.search, names))):
            return
        self.calls.append(call)
        if isinstance(result, Tensor) and not is_number and len(result) in (len(call.target), call.target.numel()):
            call.row_losses = plain(result).clone()
            call.uses = self._torch_losses.follow(result)


class _ActivationFinder(TorchFunctionMode):
    """A softmax makes the target one-hot classes, and a sigmoid makes it independent labels."""

    def __init__(self, call: LossModuleCall) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and self._call.activation is None:
            self._call.activation = _ACTIVATIONS.get(getattr(function, "__name__", ""))
        return function(*args, **(kwargs or {}))


def _read_arguments(module: nn.Module, arguments: dict[str, Any]) -> LossModuleCall | None:
    """None unless the first two tensors can be scores and their target. Only shapes and names decide."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.ndim}
    if len(tensors) < 2 or has_weights(module) or not all(map(is_readable, tensors.values())):
        return None
    scores_name, target_name, *_ = tensors
    is_named_target = _NAME_OF_TARGET.search(scores_name) and not _NAME_OF_TARGET.search(target_name)
    if is_named_target or not tensors[scores_name].is_floating_point():
        scores_name, target_name = target_name, scores_name
    scores = tensors[scores_name]
    target = tensors[target_name]
    takes_embeddings = _NAME_OF_EMBEDDINGS.search(scores_name) or _NAME_OF_EMBEDDING_LOSS.search(type(module).__name__)
    if not scores.is_floating_point() or takes_embeddings or len(scores) != len(target):
        return None
    return LossModuleCall(module, copy_on_write(plain(scores)), plain(target).clone(), target)


def _may_be_loss(cls: type) -> bool:
    if cls.__module__.startswith("torch."):
        return issubclass(cls, _TORCH_LOSSES)
    return not any(base.__module__.startswith(_METRIC_PACKAGES) for base in cls.__mro__)


def _takes_two(function: Any) -> bool:
    if not inspect.ismethod(function):
        return False
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) >= 2
