"""The options with which the user says where things are, such as `target="label"` and `groups=["site"]`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit.batches.contents import named_values
from lightning_evalkit.lightning.predictions.step_predictions import FoundInputs
from lightning_evalkit.messages import listed

# As `preds`: take what the step passes to its loss, whatever it returns.
FROM_LOSS = "loss"
_EXTRAS = ("mask", "weights", "ids", "unit")
_MAX_LISTED_PATHS = 12
_NAME_OF_NEGATED_MASK = re.compile("pad|ignore|unknown|missing|invalid", re.IGNORECASE)


@dataclass(frozen=True)
class Lookups:
    """Each is a dotted path of keys, positions and attributes, or None."""

    preds: str | None = None
    target: str | None = None
    mask: str | None = None
    weights: str | None = None
    ids: str | None = None
    unit: str | None = None
    inputs: str | None = None
    # By the name of the group.
    groups: dict[str, str] = field(default_factory=dict)
    # False for `mask=False`, which says that all rows count, whatever the step does with its loss.
    looks_for_mask: bool = True
    # For `mask="~padding"`.
    negates_mask: bool = False

    @classmethod
    def create(cls, *, groups: Any, **values: Any) -> "Lookups":
        """Check what the user passed to the callback."""
        looks_for_mask = values["mask"] is None
        if values["mask"] is False:
            values["mask"] = None
        paths = {name: None if value is None else _as_path(name, value) for name, value in values.items()}
        negates_mask = (paths["mask"] or "").startswith("~")
        if paths["mask"] is not None:
            paths["mask"] = paths["mask"].removeprefix("~")
        return cls(**paths, groups=_group_paths(groups), looks_for_mask=looks_for_mask, negates_mask=negates_mask)

    def for_stage(self, stage: str) -> "Lookups":
        """A graph has a `train_mask`, a `val_mask` and a `test_mask`, which `mask="{stage}_mask"` names.

        Training keeps no inputs: they are augmented, and its mistakes are those of changing weights.
        """
        mask = None if self.mask is None else self.mask.replace("{stage}", stage)
        return replace(self, mask=mask, inputs=None if stage == "train" else self.inputs)

    @property
    def paths(self) -> list[str]:
        """All that are looked up in the step's result and in the batch."""
        return [path for path in (self.target, *self.paths_of_extras, self.inputs) if path is not None]

    @property
    def paths_of_extras(self) -> list[str]:
        """Those of `extras`."""
        paths = [self.mask, self.weights, self.ids, self.unit, *self.groups.values()]
        return [path for path in paths if path is not None]

    def in_batch(self, batch: Any) -> dict[str, Any]:
        """The values that the batch has, by path. Call it before the step, which may remove them."""
        values = {path: look_up(batch, path) for path in self.paths}
        return {path: value for path, value in values.items() if value is not None}

    def extras(self, places: "Places", needs_all_groups: bool) -> dict[str, Any]:
        """The arguments of `Evaluator.update` besides the predictions and the target."""
        paths = {name: getattr(self, name) for name in _EXTRAS}
        extras = {name: places.find(name, path) for name, path in paths.items() if path is not None}
        if self.negates_mask:
            extras["mask"] = torch.as_tensor(extras["mask"]) == 0
        groups = {name: path for name, path in self.groups.items() if needs_all_groups or places.values_at(path)}
        if groups:
            extras["groups"] = {name: places.find("groups", path) for name, path in groups.items()}
        return extras


@dataclass(frozen=True)
class Places:
    """Where the paths are looked up, in this order."""

    # Of `extract` and of the step.
    results: Sequence[Any]
    # What `Lookups.in_batch` found before the step.
    before_step: Mapping[str, Any]
    batch: Any

    def values_at(self, path: str) -> list[Any]:
        """Those of all places that have the path."""
        values = [look_up(result, path) for result in self.results]
        values += [self.before_step.get(path), look_up(self.batch, path)]
        return [value for value in values if value is not None]

    def find(self, option: str, path: str) -> Any:
        """The value at `path`. `option` is for the error."""
        values = self.values_at(path)
        if not values:
            raise ValueError(self._not_found(option, path))
        # `target=1` does not mean the accuracy of a step that returns (loss, accuracy).
        return next((value for value in values if not _is_single_number(value)), values[-1 if path.isdigit() else 0])

    def find_inputs(self, path: str) -> FoundInputs:
        """Like `find`, but a position means the batch first: `inputs=0` is not the logits that a step returns."""
        before = self.before_step.get(path)
        after = look_up(self.batch, path)
        # A step that sorts its batch in place has sorted the labels too. One that stores features there has not.
        is_same_kind = getattr(after, "shape", None) == getattr(before, "shape", None)
        in_batch = after if after is not None and (before is None or is_same_kind) else before
        if in_batch is None or not path.partition(".")[0].removeprefix("-").isdecimal():
            for result in self.results:
                returned = look_up(result, path)
                if returned is not None and not _is_single_number(returned):
                    return FoundInputs(returned, are_returned=returned is not in_batch)
        return FoundInputs(in_batch, error=self._not_found("inputs", path) if in_batch is None else None)

    def _not_found(self, option: str, path: str) -> str:
        return (
            f"{as_option(option, path)} is neither in the step's result nor in the batch. The result has "
            f"{describe_paths(self.results[0])}, and the batch has {describe_paths(self.batch)}."
        )


def look_up(container: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key may have dots itself."""
    parts = path.split(".")
    for length in range(len(parts), 0, -1):
        value = _part(container, ".".join(parts[:length]))
        if value is not None and length < len(parts):
            value = look_up(value, ".".join(parts[length:]))
        if value is not None:
            return value
    return None


def as_option(name: str, path: str) -> str:
    """The option as the user would type it."""
    if path.isdigit():
        return f"{name}={path}"
    return f"{name}={path!r}" if '"' in path or "\\" in path else f'{name}="{path}"'


def mask_option(path: str) -> str:
    """The option for a mask of the batch. Its name suggests whether it marks what counts or what does not."""
    return as_option("mask", f"~{path}" if _NAME_OF_NEGATED_MASK.search(path) else path)


def describe_paths(container: Any) -> str:
    paths = [path for path, _ in named_values(container) if path]
    return listed(paths, _MAX_LISTED_PATHS) if paths else "no keys"


def _part(container: Any, name: str) -> Any:
    if container is None or isinstance(container, Tensor | np.ndarray | str):
        return None
    position = int(name) if name.removeprefix("-").isdecimal() else None
    if isinstance(container, Mapping):
        return container[name] if name in container else container.get(position)
    if isinstance(container, list | tuple) and position is not None:
        return container[position] if -len(container) <= position < len(container) else None
    value = None
    with suppress(Exception):  # Attributes and items are the object's own code.
        value = getattr(container, name, None)
        if (value is None or callable(value)) and position is None:
            value = container[name]
    return None if callable(value) else value


def _is_single_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _as_path(option: str, value: Any) -> str:
    if type(value) is int or (isinstance(value, str) and value):
        return str(value)
    raise ValueError(
        f"{option} says where something is in the step's result or in the batch, but it is a {type(value).__name__}: "
        f'{str(value)[:40]!r}. Give a key such as "label", a position such as 1, or a path such as "meta.site".'
    )


def _group_paths(groups: Any) -> dict[str, str]:
    if groups is None:
        return {}
    if isinstance(groups, Mapping):
        return {str(name): _as_path("groups", path) for name, path in groups.items()}
    is_list = isinstance(groups, Sequence) and not isinstance(groups, str)
    paths = [_as_path("groups", path) for path in (groups if is_list else [groups])]
    return dict(zip(paths, paths, strict=True))
