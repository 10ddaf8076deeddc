"""Writes the line that would make a step work, for the error when no source has its predictions."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import named_tensors
from lightning_evalkit.batches.masks import without_ones
from lightning_evalkit.lightning.predictions.lookups import as_option, mask_option
from lightning_evalkit.lightning.predictions.same_tensors import are_whole_numbers
from lightning_evalkit.messages import listed

RETURN_THEM = (
    'end the step with `return {"preds": logits, "target": y}` (in a training step, add `"loss": loss`), '
    "or pass `EvalCallback(extract=lambda outputs, batch: (preds, target))`"
)
_NAME_OF_TARGET = re.compile(r"label|target|true|class|(^|\.)y$", re.IGNORECASE)
_NAME_OF_MASK = re.compile("mask|known|valid|pad", re.IGNORECASE)
_MAX_LISTED = 6
# Labels that stand for "ignore" in many datasets.
_FILLERS = (-100, -1, 255)

Shape = tuple[int, ...]


class _Pair(NamedTuple):
    preds: str
    target: str
    # The further options that this pair needs, as they are typed.
    options: tuple[str, ...]


def suggest(outputs: Any, batch: Any, submodule_outputs: Mapping[str, Shape], submodules: list[str]) -> str:
    """Sentences that list what would fit, with a line to paste.

    Args:
        outputs: The step's result.
        batch: Its batch.
        submodule_outputs: The shapes of the submodules' outputs, in the order in which they were made.
        submodules: The names to offer if no output was seen.
    """
    returned = {path: tensor for path, tensor in named_tensors(outputs) if path and tensor.ndim}
    scores = {path: tuple(tensor.shape) for path, tensor in returned.items() if tensor.is_floating_point()}
    scores = {path: shape for path, shape in scores.items() if not are_whole_numbers(returned[path])}
    # The last output is the likeliest, and a module ends after its parts.
    scores |= {path: shape for path, shape in reversed(list(submodule_outputs.items())) if path not in scores}
    tensors = dict(named_tensors(batch)) | returned
    targets = {path: tensor for path, tensor in tensors.items() if path and _may_hold_labels(tensor)}

    pairs = [pair for path, tensor in targets.items() for pair in _fitting_pairs(scores, path, tensor)]
    order = list(scores)
    pairs.sort(
        key=lambda pair: (
            not _NAME_OF_TARGET.search(pair.target),
            order.index(pair.preds),
            tensors[pair.target].dtype == torch.bool,
        )
    )
    if not pairs:
        return _without_a_pair(targets, submodules)
    best = pairs[0]
    mask = _likely_mask(tensors, best.target)
    options = [as_option("preds", best.preds), as_option("target", best.target), *best.options]
    line = ", ".join(options if mask is None else [*options, mask_option(mask)])
    about_mask = "" if mask is None else "Only the rows of that mask then count. Leave it out if all should.\n"
    fitting_scores = {pair.preds: scores[pair.preds] for pair in pairs}
    fitting_targets = {pair.target: tuple(targets[pair.target].shape) for pair in pairs}
    return (
        f"These would fit as predictions: {_with_shapes(fitting_scores)}.\n"
        f"These would fit as the target: {_with_shapes(fitting_targets)}.\n"
        f"If the first of each is right, say so:\n\n    EvalCallback({line})\n\n{about_mask}Otherwise {RETURN_THEM}."
    )


def _without_a_pair(targets: Mapping[str, Tensor], submodules: list[str]) -> str:
    if not (targets and submodules):
        return f"To fix it, {RETURN_THEM}."
    shapes = {path: tuple(tensor.shape) for path, tensor in targets.items()}
    target = max(targets, key=lambda path: bool(_NAME_OF_TARGET.search(path)))
    return (
        f"No output of a submodule was seen to fit a target. The submodules are {listed(submodules, _MAX_LISTED)}, and "
        f"these could be the target: {_with_shapes(shapes)}. If a submodule makes the scores, name it, as in\n\n"
        f"    EvalCallback({as_option('preds', submodules[-1])}, {as_option('target', target)})\n\n"
        f"Otherwise {RETURN_THEM}."
    )


def _likely_mask(tensors: Mapping[str, Tensor], target_path: str) -> str | None:
    """A tensor of zeros and ones that fits the target, and is boolean or has the name of a mask."""
    target = tensors[target_path]
    masks = []
    for path, tensor in tensors.items():
        fits = without_ones(tensor.shape) in (without_ones(target.shape), without_ones(target.shape[:1]))
        seems_a_mask = _NAME_OF_MASK.search(path) or (path.isdigit() and tensor.dtype == torch.bool)
        if fits and seems_a_mask and path != target_path and bool(((tensor == 0) | (tensor == 1)).all()):
            masks.append(path)
    for path in masks:
        if "val" in path and path.replace("val", "test") in masks:
            return path.replace("val", "{stage}")
    return next((path for path in masks if "train" not in path), None)


def _may_hold_labels(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and tensor.numel() > 0 and not tensor.is_complex() and are_whole_numbers(tensor)


def _fitting_pairs(scores: Mapping[str, Shape], target_path: str, target: Tensor) -> Iterator[_Pair]:
    has_nan = bool(target.isnan().any())
    labels = target.float().nan_to_num().unique().tolist()
    for path, shape in scores.items():
        num_classes, options = _classes_and_options(shape, tuple(target.shape))
        unknown = [label for label in labels if not 0 <= label < num_classes]
        if not num_classes or len(unknown) + has_nan > 1 or not set(unknown) <= set(_FILLERS):
            continue
        if unknown or has_nan:
            ignored = 'float("nan")' if has_nan else f"{unknown[0]:g}"
            options = (*options, f"ignore_index={ignored}")
        yield _Pair(path, target_path, options)


def _classes_and_options(scores: Shape, target: Shape) -> tuple[int, tuple[str, ...]]:
    """How many values a label can have, which is 0 if the shapes do not fit, and the options that the shapes need."""
    if scores[0] != target[0]:
        return 0, ()
    if without_ones(scores[1:]) == without_ones(target[1:]):
        if len(scores) < 3 or scores[1] == 1:
            return 2, ()
        if len(scores) == 3:
            return 2, ('task="binary"',) if scores[-1] == 1 else ('task="multilabel"', "class_dim=-1")
        return 2, ('task="multilabel"', "class_dim=1")
    fits_second = len(scores) > 1 and without_ones(scores[2:]) == without_ones(target[1:])
    fits_last = len(scores) > 2 and without_ones(scores[1:-1]) == without_ones(target[1:])
    if fits_second:
        return scores[1], ("class_dim=1",) if fits_last else ()
    return (scores[-1] if fits_last else 0), ()


def _with_shapes(shapes: Mapping[str, Shape]) -> str:
    shown = [f"{path!r} {shape}" for path, shape in list(shapes.items())[:_MAX_LISTED]]
    more = f" and {len(shapes) - _MAX_LISTED:,} more" if len(shapes) > _MAX_LISTED else ""
    return ", ".join(shown) + more
