"""Decides which of a loader's steps are followed, and keeps what the first has shown about the model."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from lightning_evalkit.internals.operations import find_fast_paths_again
from lightning_evalkit.lightning.predictions.axes.last_layers import LastLayers
from lightning_evalkit.lightning.predictions.data_flow.routes import multipliers_of
from lightning_evalkit.lightning.predictions.data_flow.step_flow import ModelOutline, StepFlow
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

# How many steps may give no predictions before the following is given up.
_MAX_EMPTY_STEPS = 32


class StepFollower:
    """Call `start` before a step and `stop` after it. `flow` then holds what was seen, until `forget`.

    `needs_last_layers`: whether the first step is followed in any case, to fill `last_layers`.
    """

    def __init__(self, needs_last_layers: bool) -> None:
        self._needs_last_layers = needs_last_layers
        self.last_layers = LastLayers()
        self.flow: StepFlow | None = None
        self._outline: ModelOutline | None = None
        self._stack: ExitStack | None = None
        # Only during the first step.
        self._module: nn.Module | None = None
        self._empty_steps = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, **dict.fromkeys(("flow", "_outline", "_stack", "_module"))}

    def start(self, module: nn.Module, batch: Any, is_wanted: bool) -> None:
        self.forget()
        if not (is_wanted or self._needs_last_layers) or self._empty_steps >= _MAX_EMPTY_STEPS:
            return
        self._empty_steps += 1
        self._module = module if self._needs_last_layers else None
        self._outline = self._outline or ModelOutline(module)
        if self._outline.can_be_followed:
            self._stack = ExitStack()
            self.flow = StepFlow(self._outline, batch, self._stack)

    def stop(self) -> None:
        if self._stack is not None:
            self._stack.close()
            self._stack = None
        if self.flow is not None and self._outline is not None and self.flow.gave_up:
            self._outline.can_be_followed = False

    def note_predictions(self, step: StepPredictions) -> None:
        """Later steps are followed only from the layers that gave these."""
        self._empty_steps = 0
        sources = set() if self.flow is None else self.flow.sources_of_preds(step)
        if self._module is not None:
            routes = {} if self.flow is None else self.flow.routes_to(step.preds)
            multipliers = multipliers_of(routes[source] for source in sources & routes.keys())
            self.last_layers.note(sources, self._module, any(multiplier.selects for multiplier in multipliers))
            self._needs_last_layers = False
        if sources and self._outline is not None and self._outline.last_layers is None:
            self._outline.last_layers = {id(source.layer) for source in sources}

    def forget(self) -> None:
        """Free the last step's tensors."""
        self.stop()
        if self.flow is not None:
            self.flow.release()
        self.flow = self._module = None

    def begin_pass(self) -> None:
        """The model may have other parts by now."""
        find_fast_paths_again()
        if self._outline is not None and self._outline.can_be_followed:
            self._outline = None
