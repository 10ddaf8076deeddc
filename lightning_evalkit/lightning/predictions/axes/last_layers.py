"""What the layers that gave the scores say about a matrix `(N, L)`: L outputs are labels, and L positions tokens."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_evalkit.lightning.predictions.data_flow.routes import Source


class _LayerCall(NamedTuple):
    layer_id: int
    num_outputs: int
    # The other axes of its output.
    positions: tuple[int, ...]


class LastLayers:
    """Serves one loader. It knows nothing until `note` is called, and keeps only numbers."""

    def __init__(self) -> None:
        self._calls: list[_LayerCall] = []
        # Where no call was seen, as in a compiled model: the numbers of outputs of all its layers, in their order.
        self._all_outputs: list[int] = []
        # Whether the step selects from their output with a mask, even if that leaves out nothing.
        self.are_selected_from = False

    def note(self, sources: Iterable[Source], module: nn.Module, are_selected_from: bool) -> None:
        """`sources` are those of the predictions, if they were followed."""
        self.are_selected_from = are_selected_from
        sources = list(sources)
        calls = [_as_call(source) for source in sources]
        self._calls = [] if None in calls else list(filter(None, calls))
        is_from_batch = bool(sources) and all(source.layer is None for source in sources)
        if not self._calls and not is_from_batch:
            self._all_outputs = list(filter(None, map(_num_outputs, module.modules())))

    def have_an_output_for_each(self, num_columns: int) -> bool | None:
        """True for labels. False if one layer is applied at each of as many positions. None if that is unclear."""
        if not self._calls:
            return self._by_all_layers(num_columns)
        outputs_by_layer = {call.layer_id: call.num_outputs for call in self._calls}
        # One layer with all labels, several that are averaged, or a head for each label.
        outputs = outputs_by_layer.values()
        has_outputs = set(outputs) == {num_columns} or sum(outputs) == num_columns
        is_a_loop = len(outputs_by_layer) == 1 and len(self._calls) == num_columns
        is_flat = len(self._calls) == 1 and _is_flat(self._calls[0], num_columns)
        has_positions = is_flat or all(num_columns in call.positions[1:] for call in self._calls)
        return None if has_outputs == (is_a_loop or has_positions) else has_outputs

    def _by_all_layers(self, num_columns: int) -> bool | None:
        outputs = self._all_outputs
        if outputs[-1:] == [num_columns] and 1 not in outputs:
            return True
        return False if outputs[-1:] == [1] and outputs.count(1) == 1 and num_columns not in outputs else None


def _is_flat(call: _LayerCall, num_columns: int) -> bool:
    """Whether it has one output, for rows that can be all samples' tokens."""
    return call.num_outputs == 1 and len(call.positions) == 1 and not call.positions[0] % num_columns


def _as_call(source: Source) -> _LayerCall | None:
    """None unless it is a linear layer or a convolution."""
    num_outputs = _num_outputs(source.layer)
    shape = list(source.shape)
    axis = 1 if hasattr(source.layer, "kernel_size") else -1
    if num_outputs is None or len(shape) < 2 or shape[axis] != num_outputs:
        return None
    del shape[axis]
    return _LayerCall(id(source.layer), num_outputs, tuple(shape))


def _num_outputs(layer: Any) -> int | None:
    if isinstance(layer, Tensor):
        return len(layer)
    sizes = (getattr(layer, name, None) for name in ("out_features", "out_channels"))
    return next((size for size in sizes if type(size) is int), None)
