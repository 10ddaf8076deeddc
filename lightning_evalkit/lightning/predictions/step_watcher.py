"""Watches one step for what it passes to its losses and metrics, and for what its submodules return."""

from contextlib import ExitStack
from enum import Flag, auto

from torch import nn

from lightning_evalkit.internals.compiled import has_compiled_step
from lightning_evalkit.internals.tensors import on_host
from lightning_evalkit.lightning.predictions.losses.loss_modules import (
    LossModuleCall,
    LossModuleCalls,
    find_loss_classes,
)
from lightning_evalkit.lightning.predictions.losses.torch_losses import LossCapture
from lightning_evalkit.lightning.predictions.submodules import OutputShapes, SubmoduleOutput, names_of_parts
from lightning_evalkit.lightning.predictions.torchmetrics_calls import MetricCalls, find_metrics


class Watch(Flag):
    NOTHING = 0
    TORCH_LOSSES = auto()
    LOSS_MODULES = auto()
    METRICS = auto()
    # Only while no step has given predictions: what the error needs, and what has to be seen just once.
    FIRST_STEP = auto()
    LOSSES = TORCH_LOSSES | LOSS_MODULES
    EVERYTHING = LOSSES | METRICS | FIRST_STEP


class StepWatcher:
    """Call `start` before a step and `stop` after it. The attributes then hold what was seen, until `forget`.

    `submodule_path` is the callback's `preds` option.
    """

    def __init__(self, torch_losses: LossCapture, submodule_path: str | None) -> None:
        self.torch_losses = torch_losses
        self._submodule_path = submodule_path
        self._stack: ExitStack | None = None
        # Searching for these takes milliseconds, so it is not done for every step.
        self._loss_classes: list[type] = []
        self._metrics: dict[str, nn.Module] | None = None
        self.submodule_names: list[str] = []
        self.forget()

    def forget(self) -> None:
        """Free the last step's tensors."""
        self.torch_losses.forget()
        self.loss_module_calls: list[LossModuleCall] = []
        self.metric_calls: MetricCalls | None = None
        self.submodule_output: SubmoduleOutput | None = None
        self.output_shapes: dict[str, tuple[int, ...]] = {}

    def move_to_host(self) -> None:
        """For when the device has no room to work on what was seen."""
        for watched in (self.torch_losses, self.metric_calls, self.submodule_output):
            if watched is not None:
                watched.move_to_host()
        for call in self.loss_module_calls:
            call.scores, call.target, call.row_losses = on_host((call.scores, call.target, call.row_losses))

    def begin_pass(self) -> None:
        """A module may make new metrics for each epoch."""
        self._metrics = None

    def watch_only_called_losses(self) -> None:
        """Leave alone the loss classes that the last step did not use."""
        called = [call.module for call in self.loss_module_calls]
        self._loss_classes = [cls for cls in self._loss_classes if any(isinstance(module, cls) for module in called)]

    def start(self, module: nn.Module, watch: Watch) -> None:
        self.stop()
        if watch is Watch.NOTHING and self._submodule_path is None:
            return
        self.forget()
        stack = self._stack = ExitStack()
        if Watch.TORCH_LOSSES in watch:
            self.torch_losses.start()
            stack.callback(self.torch_losses.stop)
        if self._submodule_path is not None:
            self.submodule_output = SubmoduleOutput(module, self._submodule_path, stack)
        if Watch.FIRST_STEP in watch:
            self.submodule_names = names_of_parts(module)
        if has_compiled_step(module):  # It calls no Python method, and would only be compiled again.
            return
        if Watch.FIRST_STEP in watch:
            self._loss_classes = find_loss_classes(module)
            self.output_shapes = OutputShapes(module, stack).shapes
        if Watch.LOSS_MODULES in watch:
            calls = LossModuleCalls(module, self._loss_classes, self.torch_losses, Watch.FIRST_STEP in watch, stack)
            self.loss_module_calls = calls.calls
        if Watch.METRICS in watch:
            if self._metrics is None or Watch.FIRST_STEP in watch:
                self._metrics = find_metrics(module)
            self.metric_calls = MetricCalls(self._metrics, stack)

    def stop(self) -> None:
        """Leave torch and the module as they were."""
        if self._stack is not None:
            self._stack.close()
            self._stack = None
