"""Takes the output of a submodule during a step: the one that `preds` names, or those that could be named."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from lightning_evalkit.batches.contents import named_tensors
from lightning_evalkit.internals.lazy_copy import copy_on_write
from lightning_evalkit.internals.step_hooks import step_hooks
from lightning_evalkit.internals.tensors import on_host, plain
from lightning_evalkit.lightning.predictions.lookups import as_option, describe_paths, look_up
from lightning_evalkit.lightning.predictions.same_tensors import same_values

# Where the dicts and output classes of Hugging Face and torchvision keep the scores.
_OUTPUT_KEYS = ("logits", "out")
_MAX_DEPTH = 2


class SubmoduleOutput:
    """The output of the submodule that `path` starts with, in one step. The watching ends with `stack`."""

    def __init__(self, module: nn.Module, path: str, stack: ExitStack) -> None:
        self._path = path
        self._outputs: list[Any] = []
        self._is_open = True
        stack.callback(setattr, self, "_is_open", False)
        self.submodule, self._rest_of_path = _resolve(module, path)
        if self.submodule is not None and not isinstance(self.submodule, torch.jit.ScriptModule):
            stack.enter_context(self.submodule.register_forward_hook(self._record))

    def __deepcopy__(self, memo: dict[int, Any]) -> "SubmoduleOutput":
        """A copy that the step makes of the submodule is watched too, as in meta-learning."""
        return self

    def move_to_host(self) -> None:
        self._outputs = on_host(self._outputs)

    def take(self) -> Tensor | None:
        """None if the step did not call the submodule."""
        if not self._outputs:
            return None
        option = as_option("preds", self._path)
        first, *others = self._outputs
        if isinstance(first, str):
            raise ValueError(
                f"{option} gives no single tensor of scores. The submodule's output has {first}. Add the right one to "
                "the name, after a dot."
            )
        if not all(isinstance(other, Tensor) and same_values(first, other) for other in others):
            raise ValueError(
                f"The step called the submodule of {option} {len(self._outputs)} times, with different results. "
                'Return the predictions that count: `return {"preds": logits, "target": y}`.'
            )
        return first

    def _record(self, submodule: nn.Module, inputs: Any, output: Any) -> None:
        if not self._is_open:  # A copy of the submodule keeps its hook.
            return
        scores = look_up(output, self._rest_of_path) if self._rest_of_path else _scores_in(output)
        if not isinstance(scores, Tensor):
            self._outputs.append(describe_paths(output))
        elif torch.compiler.is_compiling():
            self._outputs.append(scores.detach().clone())
        else:
            self._outputs.append(copy_on_write(plain(scores)))


class OutputShapes:
    """The shapes of the float outputs of a module's parts, in the order in which they were made.

    It keeps no tensor and changes no output. The watching ends with `stack`.
    """

    def __init__(self, module: nn.Module, stack: ExitStack) -> None:
        # By the path that `preds` would have.
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._names = {id(part): name for name, part in module.named_modules() if name.count(".") < _MAX_DEPTH}
        del self._names[id(module)]
        # A hook for all modules leaves the modules themselves alone. One on a `TransformerEncoderLayer` would turn off
        # its fast path, which changes its outputs.
        stack.enter_context(step_hooks(lambda hooks: hooks.enter_context(register_module_forward_hook(self._record))))

    def _record(self, submodule: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or id(submodule) not in self._names:
            return
        name = self._names[id(submodule)]
        with suppress(Exception):  # Outputs can be anything.
            scores = _scores_in(output)
            tensors = named_tensors(output) if scores is None else [("", scores)]
            for path, tensor in tensors:
                if tensor.is_floating_point() and tensor.ndim and has_weights(submodule):
                    self.shapes[f"{name}.{path}" if path else name] = tuple(tensor.shape)


def names_of_parts(module: nn.Module) -> list[str]:
    """The children that have weights."""
    return [name for name, child in module.named_children() if has_weights(child)]


def _resolve(module: nn.Module, path: str) -> tuple[nn.Module | None, str]:
    """The submodule at the longest start of the path, and the rest of the path."""
    parts = path.split(".")
    for length in range(len(parts), 0, -1):
        with suppress(AttributeError):
            return module.get_submodule(".".join(parts[:length])), ".".join(parts[length:])
    return None, ""


def _scores_in(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output
    for key in _OUTPUT_KEYS:
        value = output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)
        if isinstance(value, Tensor):
            return value
    return None


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
