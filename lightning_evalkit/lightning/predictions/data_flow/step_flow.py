"""Follows one step: which layer or tensor of the batch each of its tensors comes from, and what it sums up.

`applied_masks.py` finds in that the masks of a hand-written loss, and `axes/last_layers.py` the meaning of an axis.
"""

import threading
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from lightning_evalkit.batches.contents import named_tensors
from lightning_evalkit.internals.compiled import compiled_methods, has_compiled_step
from lightning_evalkit.internals.followed_tensors import Followed, Follower
from lightning_evalkit.internals.operations import Operation, tensors_among
from lightning_evalkit.internals.step_hooks import hide_method, step_hooks
from lightning_evalkit.internals.tensors import wraps_other_tensors
from lightning_evalkit.lightning.predictions.data_flow.routes import (
    Route,
    RouteFinder,
    Routes,
    Source,
    is_reduction,
    multipliers_of,
)
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from lightning_evalkit.lightning.predictions.submodules import has_weights

# These take values out of torch.
_READS = {"tolist", "numpy", "array"}
# The work on one step, counted in the terms that its operations pass on. This many take about a second.
_MAX_WORK = 100_000
_WORK_OF_AN_OPERATION = 10

_flows: WeakSet["StepFlow"] = WeakSet()


def end_all_following() -> None:
    """When the step is over. Otherwise a second callback would take what the first computes for a part of the step."""
    for flow in tuple(_flows):
        if flow.thread == threading.get_ident():
            flow.close()


class ModelOutline:
    """What has to be known of a model to follow its steps. Finding that takes milliseconds, so it serves many steps."""

    def __init__(self, module: nn.Module) -> None:
        self.compiled_methods = compiled_methods(module)
        has_wrapped_weights = any(map(wraps_other_tensors, module.parameters()))
        self.can_be_followed = not (has_compiled_step(module) or has_wrapped_weights)
        # The identities of the layers that give the predictions, once a step has shown them. Others are left alone.
        self.last_layers: set[int] | None = None


class StepFlow:
    """The following ends with `stack`. It keeps none of the layers' outputs alive."""

    def __init__(self, outline: ModelOutline, batch: Any, stack: ExitStack) -> None:
        self._last_layers = outline.last_layers
        self._compiled_methods = outline.compiled_methods
        self._follower = Follower(self._observe)
        self._finder = RouteFinder(self._routes_of)
        self.thread = threading.get_ident()
        self._is_open = True
        self._last_output: Source | None = None
        # The routes of all that the step has summed up, or has kept for later.
        self.results: list[Routes] = []
        # What went into compiled code or TorchScript.
        self.out_of_sight: set[Source] = set()
        # Whether the step called an unknown compiled function, or was too long. Later steps are not followed then.
        self.gave_up = False
        self._work = 0
        self._on_close = ExitStack()

        _flows.add(self)
        stack.callback(self.close)
        for path, tensor in named_tensors(batch):
            if tensor.ndim:
                self._follower.follow(tensor, {Source(tensor.shape, path=path): Route()})
        self._on_close.enter_context(self._follower.watching())
        self._on_close.enter_context(step_hooks(self._install_hooks))

    def routes_to(self, tensor: Tensor) -> Routes:
        """After the step, for one of its tensors, a view of one, or our copy. Empty if it was not followed."""
        return self._follower.last_note(tensor) or {}

    def sources_of_preds(self, step: StepPredictions) -> set[Source]:
        """The outputs of the last layers. For scores that are in the batch, that tensor."""
        sources = set(self.routes_to(step.preds))
        if not sources:  # They were made after the step, or went through NumPy.
            return {self._last_output} if self._last_output and not self.gave_up else set()
        of_layers = {source for source in sources if source.layer is not None}
        of_scores = {source for source, route in self.routes_to(step.preds).items() if not route.is_discrete}
        return of_layers or (of_scores or sources) - set(self.routes_to(step.uncopied_target))

    def hides_preds(self, step: StepPredictions) -> bool:
        """Whether they went into compiled code or TorchScript, or may have."""
        return self.gave_up or bool(self.sources_of_preds(step) & self.out_of_sight)

    def close(self) -> None:
        """End the following."""
        self._on_close.close()
        _flows.discard(self)
        for kept in self._release_all():
            if not kept.requires_grad:  # One with a gradient may live on in the graph only.
                self._note_kept(kept.note)

    def release(self) -> None:
        """Free the step's masks at once. This object is part of a cycle, which only the garbage collector frees."""
        self.results = []
        del self._follower, self._finder

    def _routes_of(self, value: Any) -> Routes:
        return self._follower.get(value, {})

    def _install_hooks(self, stack: ExitStack) -> None:
        for owner, name in self._compiled_methods:
            hide_method(owner, name, stack)
        stack.enter_context(register_module_forward_hook(self._after_module))

    def _observe(self, operation: Operation) -> None:
        if not self._is_open:
            return
        # In a loop over time, as in `generate`, each round adds a source, so that the work grows with the square.
        routes_in = (route for tensor in operation.tensors for route in self._routes_of(tensor).values())
        self._work += _WORK_OF_AN_OPERATION + sum(len(route.terms) for route in routes_in)
        if self._work > _MAX_WORK:
            self.results = []  # Half of a loop over the sites would look like a mask.
            self._give_up()
        elif operation.is_hidden:
            self._after_hidden_call(operation)
        else:
            self._follow_result(operation)

    def _follow_result(self, operation: Operation) -> None:
        name = operation.name
        changed = operation.args[0] if name == "setitem" else operation.result
        outputs = list(tensors_among(changed)) if name not in _READS else []
        weights = [tensor for tensor in operation.tensors if isinstance(tensor, nn.Parameter) and tensor.ndim > 1]
        if name in _READS:
            self._note_kept(self._routes_of(operation.tensors[0]))
        elif weights:
            self._start_at(outputs, weights[0])
        elif outputs and name != "broadcast_tensors":
            routes = self._finder.of_result(operation)
            if is_reduction(operation):
                self.results.append(_as_discrete(routes) if not outputs[0].is_floating_point() else routes)
            for output in outputs:
                self._follow(output, routes)
        elif outputs:
            for output, argument in zip(outputs, operation.tensors, strict=True):
                self._follow(output, self._routes_of(argument))

    def _follow(self, tensor: Tensor, routes: Routes) -> None:
        if routes and tensor.ndim:
            self._follower.follow(tensor, routes if tensor.is_floating_point() else _as_discrete(routes))

    def _start_at(self, outputs: list[Tensor], layer: Any) -> None:
        """What came before a layer is forgotten."""
        self._finder.limit_memory(spares_those_of_layers=self._last_layers is not None)
        for output in outputs:
            if output in self._follower:
                self._follower.release(output)
            if (self._last_layers is None or id(layer) in self._last_layers) and output.ndim and not output.is_nested:
                self._last_output = Source(output.shape, layer=layer)
                self._follow(output, {self._last_output: Route()})

    def _after_module(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self._is_following:
            return
        is_plain = type(output) is Tensor and output not in self._follower
        if is_plain and self._last_layers is not None and id(module) not in self._last_layers:
            return
        is_layer = isinstance(module, torch.jit.ScriptModule) or next(module.children(), None) is None
        if is_layer and has_weights(module):
            with suppress(Exception):  # Outputs can be anything.
                self._start_at(list(tensors_among(output)), module)

    @property
    def _is_following(self) -> bool:
        return self._is_open and threading.get_ident() == self.thread

    def _after_hidden_call(self, operation: Operation) -> None:
        """Such a call counts as a layer."""
        sources = {source for tensor in operation.tensors for source in self._routes_of(tensor)}
        self.out_of_sight |= sources
        is_script = isinstance(operation.function, torch.jit.ScriptFunction | torch.ScriptMethod)
        if operation.function is None:
            self._give_up()
        elif sources or not is_script:
            self._start_at(list(tensors_among(operation.result)), operation.function)

    def _note_kept(self, routes: Routes) -> None:
        """What the step keeps or reads may be masked too, but is not known to be a loss.

        Rows that no tensor of the batch has picked may be random examples for a logger.
        """
        if any(multiplier.sources for multiplier in multipliers_of(routes.values())):
            self.results.append(_as_discrete(routes))

    def _give_up(self) -> None:
        self.gave_up = True
        self._release_all()

    def _release_all(self) -> list[Followed]:
        self._is_open = False
        return self._follower.release_all()


def _as_discrete(routes: Routes) -> Routes:
    return {source: route._replace(is_discrete=True) for source, route in routes.items()}
