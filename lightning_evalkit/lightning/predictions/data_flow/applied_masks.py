"""Warns of a mask that the step is seen to apply to its predictions, and that the metrics do not use.

Only some steps are followed, so this never changes a number. Only `warning` waits for the device.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor, is_readable, named_tensors
from lightning_evalkit.batches.masks import without_ones
from lightning_evalkit.lightning.predictions.data_flow.routes import Multiplier, Multipliers, Source, multipliers_of
from lightning_evalkit.lightning.predictions.data_flow.step_flow import StepFlow
from lightning_evalkit.lightning.predictions.label_samples import (
    MAX_STEPS,
    counted_labels,
    is_one_longer,
    is_zero_or_one,
    lined_up,
    some_values,
)
from lightning_evalkit.lightning.predictions.lookups import as_option, mask_option
from lightning_evalkit.lightning.predictions.losses.loss_masks import unseen_mask_advice
from lightning_evalkit.lightning.predictions.same_tensors import is_reading_step
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

_MAX_CANDIDATES = 16
# Which further steps are followed once there is something that may be a mask.
_STEPS_IN_A_ROW = 32
_LATER_INTERVAL = 8


class _Sum(NamedTuple):
    """Something that the step has summed up from its predictions."""

    terms: frozenset[Multipliers]
    is_loss: bool


class _Group(NamedTuple):
    """Results that together leave out a label only if each of them does, going by these multipliers."""

    # The same in each step.
    key: Hashable
    results: list[_Sum]
    multipliers: Multipliers
    # The one tensor of the batch that the multipliers come from.
    path: str | None = None


class _Sample(NamedTuple):
    """Some of one step's labels, flattened, with what stands at their places."""

    labels: Tensor
    counts: Tensor
    is_kept: Tensor
    # The batch's tensor at the group's path, if it can be given as `mask`.
    in_batch: Tensor | None


class AppliedMaskCheck:
    """Serves the first pass of one loader. `given` are the options that the user set."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.is_on = True
        self._num_steps = 0
        self._samples: dict[tuple[Hashable, str | None], list[_Sample]] = defaultdict(list)
        self._warning: str | None = None

    @property
    def wants_next_step(self) -> bool:
        """A mask may leave out nothing in the first batches, and a step may apply it only where it does."""
        number = self._num_steps + 1
        if not self.is_on or number > MAX_STEPS:
            return False
        is_due = number <= _STEPS_IN_A_ROW or number % _LATER_INTERVAL == 0
        return is_reading_step(number) or (is_due and bool(self._samples))

    def begin_pass(self) -> None:
        """The batches of a sanity check come again."""
        self._num_steps = 0
        self._samples.clear()

    def switch_off(self) -> None:
        self.is_on = False
        self._samples.clear()

    def update(self, step: StepPredictions, flow: StepFlow | None, batch: Any, weights: Any) -> None:
        """`flow` is None for a step that was not followed."""
        self._num_steps += 1
        if flow is None or not (step.target.numel() and is_readable(step.target)):
            return
        # Masks can have any shape, and a check must not end the pass.
        with suppress(RuntimeError, IndexError, TypeError):
            groups = [group for group in _groups(step, flow) if _may_leave_out_labels(group)]
            if groups:
                self._keep_samples(groups[:_MAX_CANDIDATES], step, flow, dict(named_tensors(batch)), weights)

    def warning(self) -> str | None:
        """At the end of a pass."""
        if self.is_on and self._num_steps:
            warnings = (_warning_of(samples, path) for (_, path), samples in self._samples.items())
            self._warning = next(filter(None, warnings), None)
            self.switch_off()
        return self._warning

    def _keep_samples(
        self, groups: list[_Group], step: StepPredictions, flow: StepFlow, tensors: Mapping[str, Tensor], weights: Any
    ) -> None:
        counts = counted_labels(step, self._given, weights)
        of_target = frozenset(flow.routes_to(step.uncopied_target))
        kept_by = cache(partial(_kept_by, step=step, of_target=of_target, tensors=tensors))
        everywhere = torch.ones_like(counts)
        for group in groups:
            terms = {term & group.multipliers for result in group.results for term in result.terms}
            masks = [[mask for mask in map(kept_by, term) if mask is not None] for term in terms]
            if not all(masks):
                continue
            is_kept = reduce(torch.logical_or, [reduce(torch.logical_and, term, everywhere) for term in masks])
            # The step may have the labels in another order. As many as are ignored anyway are taken for those.
            is_kept = is_kept | (is_kept.sum() == counts.sum())
            in_batch = None if group.path is None else _sample_of_mask(tensors.get(group.path), step.target)
            sample = _Sample(some_values(step.target).float(), some_values(counts), some_values(is_kept), in_batch)
            self._samples[group.key, group.path].append(sample)


def shows_all_uses(step: StepPredictions, flow: StepFlow) -> bool:
    """Whether the predictions were followed from their layer to the end of the step."""
    return bool(flow.routes_to(step.preds) and flow.sources_of_preds(step)) and not flow.hides_preds(step)


def shows_a_loss(step: StepPredictions, flow: StepFlow) -> bool:
    """Whether the step computed a loss from the predictions and the target, and cut no rows off by their position."""
    sources = flow.sources_of_preds(step)
    of_target = flow.routes_to(step.uncopied_target).keys()
    with_target = [routes for routes in flow.results if routes.keys() & of_target]
    losses = [routes[source] for routes in with_target for source in sources & routes.keys()]
    losses = [route for route in losses if not route.is_discrete]
    return bool(losses) and not any(route.is_cut for route in losses)


def _results(step: StepPredictions, flow: StepFlow) -> list[_Sum]:
    """Without the multipliers that help to make the predictions, or that are made from them, as a focal weight is."""
    sources = flow.sources_of_preds(step)
    to_preds = flow.routes_to(step.preds)
    on_target = {multiplier.sources for multiplier in multipliers_of(flow.routes_to(step.uncopied_target).values())}
    # Except where the step has `scores * mask` and `target * mask`.
    of_preds = {part for part in multipliers_of(to_preds.values()) if part.selects or part.sources not in on_target}
    all_routes = [*flow.results, to_preds] if multipliers_of(to_preds.values()) - of_preds else flow.results
    # The step may select the same rows once more.
    selections = {part.sources for part in of_preds if part.selects and part.sources}
    results = []
    for all_sources in all_routes:
        routes = [all_sources[source] for source in sources & all_sources.keys()]
        others = multipliers_of(routes) - of_preds
        masks = Multipliers(part for part in others if not (part.sources & sources or part.sources in selections))
        terms = frozenset(term & masks for route in routes for term in route.terms)
        if routes:
            results.append(_Sum(terms, is_loss=not all(route.is_discrete for route in routes)))
    return results


def _groups(step: StepPredictions, flow: StepFlow) -> Iterator[_Group]:
    results = _results(step, flow)
    of_target = frozenset(flow.routes_to(step.uncopied_target))
    by_paths: dict[tuple[str, ...], set[Multiplier]] = defaultdict(set)
    from_target = set()
    for multiplier in Multipliers().union(*(term for result in results for term in result.terms)):
        if _is_from_target(multiplier, of_target):
            from_target.add(multiplier)
        else:
            by_paths[tuple(sorted(str(source.path) for source in multiplier.sources))].add(multiplier)

    for paths, multipliers in sorted(by_paths.items()):
        masked = _with_any(results, multipliers)
        path = paths[0] if len(paths) == 1 else None
        if paths and not any(multiplier.is_slice for multiplier in multipliers):
            # A step that logs each site's loss leaves out no sample.
            yield _Group(paths, masked, Multipliers(multipliers), path)
        else:
            for position, result in enumerate(masked):
                yield _Group((paths, position), [result], Multipliers(multipliers), path)

    # `scores * y` is no mask if another sum has the rest, as in a Dice loss. But `losses * (y != 0)` is one.
    losses = [result for result in results if result.is_loss] or results
    on_losses = {multiplier for multiplier in from_target if multiplier.applied_to & of_target}
    own_paths = {source.path for multiplier in from_target for source in multiplier.sources}
    path = own_paths.pop() if len(own_paths) == 1 else None
    yield _Group("all losses", losses, Multipliers(from_target), path)
    yield _Group("masked losses", _with_any(losses, on_losses), Multipliers(from_target), path)


def _with_any(results: list[_Sum], multipliers: set[Multiplier]) -> list[_Sum]:
    return [result for result in results if any(term & multipliers for term in result.terms)]


def _may_leave_out_labels(group: _Group) -> bool:
    return bool(group.results) and all(term & group.multipliers for result in group.results for term in result.terms)


def _is_from_target(multiplier: Multiplier, of_target: frozenset[Source]) -> bool:
    return multiplier.sources <= of_target and bool(multiplier.sources) == bool(of_target)


def _kept_by(
    multiplier: Multiplier, step: StepPredictions, of_target: frozenset[Source], tensors: Mapping[str, Tensor]
) -> Tensor | None:
    """Where it is not zero, in the target's shape. None if it is not about the labels."""
    if multiplier.values is None:
        return None
    target = step.target
    values = as_tensor(multiplier.values()).to(target.device)
    is_from_batch = bool(multiplier.sources) and not _is_from_target(multiplier, of_target)
    is_small = multiplier.shape.numel() < target.numel()
    if not is_from_batch and is_small and (multiplier.is_slice or not multiplier.sources):
        return None  # One column of the target, or a weight for each class.
    kept = _in_shape_of_target(values != 0, multiplier.shape, step)
    if is_from_batch and (kept is None or (is_small and multiplier.is_slice)):
        # A loop takes the batch's mask piece by piece.
        whole = _mask_in_batch(multiplier, tensors, target)
        kept = kept if whole is None else whole
    # Zero is a value like any other among class weights, and in a map of signed distances.
    is_mask = (values >= 0).all() if is_from_batch else ((values == 0) | (values == 1)).all()
    return None if kept is None else kept | ~is_mask


def _mask_in_batch(multiplier: Multiplier, tensors: Mapping[str, Tensor], target: Tensor) -> Tensor | None:
    path, *others = (str(source.path) for source in multiplier.sources)
    if others or path not in tensors or tensors[path].numel() != target.numel():
        return None
    values = as_tensor(tensors[path]).to(target.device)
    is_negated = mask_option(path) != as_option("mask", path)
    return lined_up(values == 0 if is_negated else values != 0, target)


def _in_shape_of_target(kept: Tensor, shape: torch.Size, step: StepPredictions) -> Tensor | None:
    """`kept` broadcasts to `shape`, which has a value for each score, label or sample."""
    target = step.target
    kept = kept.reshape(*[1] * (len(shape) - kept.ndim), *kept.shape)
    num_classes, rest = divmod(shape.numel(), target.numel())
    class_axes = [axis for axis in range(1, len(shape)) if shape[axis] == num_classes > 1 and not rest]
    if class_axes and step.preds.numel() in (shape.numel(), target.numel()):
        axis = min(class_axes, key=lambda axis: kept.shape[axis])
        return lined_up(kept.any(axis).expand(shape[:axis] + shape[axis + 1 :]), target)
    if target.numel() in (shape.numel(), kept.numel()):
        return lined_up(kept if kept.numel() == target.numel() else kept.expand(shape), target)
    sizes = without_ones(shape)
    return lined_up(kept.expand(shape), target) if sizes == without_ones(target.shape)[: len(sizes)] else None


def _sample_of_mask(mask: Tensor | None, target: Tensor) -> Tensor | None:
    """None unless the `mask` option could take it as it is."""
    fitted = None if mask is None or is_one_longer(mask, target) else lined_up(as_tensor(mask), target)
    return None if fitted is None else some_values(fitted).float()


def _warning_of(samples: list[_Sample], path: str | None) -> str | None:
    *columns, in_batch = zip(*samples, strict=True)
    labels, counts, is_kept = (torch.cat([part.cpu() for part in column]) for column in columns)
    left_out = labels[counts & ~is_kept].unique()
    kept = labels[counts & is_kept].unique()
    # A loss on the positives alone does not make the negatives unknown.
    if not len(left_out) or len(kept) < 2:
        return None
    cause = "The step leaves out some labels where it computes a loss or another number from its predictions."
    option = None
    if path is not None and all(part is not None for part in in_batch):
        values = torch.cat([part.cpu() for part in in_batch])
        marks = values[counts & ~is_kept].unique()
        if len(marks) == 1 and is_zero_or_one(values):
            option = as_option("mask", f"~{path}" if marks[0] else path)
    if option is None and len(left_out) == 1 and left_out[0] not in kept:
        option = f"ignore_index={left_out[0]:g}"
    return f"{cause} {unseen_mask_advice(option)}"
