"""Finds how a step made its flattened rows from its batch, and so which sample each row came from.

A layout is one way to make the step's target from the labels in the batch: take a view, apply masks, flatten. It counts
only if it reproduces the target. A small batch can fit several by chance, and later batches rule those out.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import combinations
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_evalkit.batches.concatenated import samples_of_concatenated
from lightning_evalkit.batches.masks import MaskRule, is_surely_padding, looks_like_padding, mask_rules

Tensors = Mapping[str, Tensor]

_MAX_CLASSES = 256
_MAX_MASKS_COMBINED = 48
# If all layouts agree on so many rows, the others are forgotten.
_ROWS_TO_SETTLE = 32
_ROWS_TO_BELIEVE = 12

# A language model shifts its labels by one token, and a tagger may cut off the special tokens.
_CROPS: dict[str, Callable[[Tensor], Tensor]] = {
    "whole": lambda labels: labels,
    "without first": lambda labels: labels[:, 1:],
    "without last": lambda labels: labels[:, :-1],
    "without both": lambda labels: labels[:, 1:-1],
    "without first, time first": lambda labels: labels[1:],
}
_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    **_CROPS,
    # NaN stands for whichever filler the step appends.
    "shifted": lambda labels: F.pad(labels[:, 1:].float(), (0, 1), value=torch.nan),
    "labels last": lambda labels: labels.movedim(1, -1),
    "one-hot": lambda labels: labels.float().argmax(1),
    "one-hot, classes last": lambda labels: labels.float().argmax(-1),
}


class RowLayout(NamedTuple):
    """One way to make a target from the tensor at `path`."""

    path: str
    view: str = "whole"
    # How the first two axes are read: by "rows", by "columns", or "packed" as by `pack_padded_sequence`.
    order: str = "rows"
    # All of these select from the first `mask_axes` axes. A mask may be cropped in another way than the labels.
    masks: tuple[tuple[MaskRule, str], ...] = ()
    mask_axes: int = 1
    # Whether the step gives the labels other values, as by `mask / 255`.
    renames: bool = False

    @property
    def selects_by_label(self) -> bool:
        """Whether a mask takes the labels that have one value. That fits any target of equal values."""
        return any(rule.path == self.path and rule.test in ("true", "false", "==") for rule, _ in self.masks)

    @property
    def is_far_fetched(self) -> bool:
        """Whether its mask is one of the many that a batch allows: two together, or the places of one value."""
        return len(self.masks) > 1 or any(rule.test == "==" for rule, _ in self.masks)

    def labels(self, tensors: Tensors) -> Tensor:
        """The view of the labels that is flattened."""
        return _VIEWS[self.view](tensors[self.path])

    def view_like_labels(self, values: Tensor) -> Tensor:
        """Weights or a mask in the shape of the batch's labels, cut and turned as those are."""
        if self.view.startswith("one-hot"):
            return values.select(1 if self.view == "one-hot" else -1, 0)
        if self.view == "shifted":
            return values.roll(-1, 1)
        return _VIEWS[self.view](values)

    def mask(self, shape: Sequence[int], tensors: Tensors) -> Tensor:
        """All its masks together, for labels of this shape."""
        masks = []
        for rule, crop in self.masks:
            uncropped = shape if crop == "whole" else tensors[self.path].shape
            masks.append(_CROPS[crop](rule.apply(tensors[rule.path], uncropped[: self.mask_axes])))
        return reduce(lambda first, second: first & second.to(first.device), masks)

    def flatten(self, values: Tensor, tensors: Tensors) -> Tensor:
        """Do to `values` what the step did to the labels. Their leading axes are those of `labels`."""
        if not self.masks:
            return (values if self.order == "rows" else values.transpose(0, 1)).flatten()
        mask = self.mask(values.shape, tensors).to(values.device)
        if self.order in ("columns", "packed"):
            values, mask = values.transpose(0, 1), mask.transpose(0, 1)
        if self.order.startswith("packed"):
            longest_first = mask.sum(0).cpu().sort(descending=True).indices
            values, mask = values[:, longest_first], mask[:, longest_first]
        return values[mask].flatten()

    def reproduces(self, target: Tensor, tensors: Tensors) -> bool:
        """Whether it gives this target. This waits for the device."""
        try:
            values = self.flatten(self.labels(tensors), tensors).to(target.device)
        except (KeyError, IndexError, RuntimeError):  # This batch has other tensors or shapes.
            return False
        target = target.flatten()
        if len(values) != len(target):
            return False
        if self.renames:
            return _is_renamed(values, target)
        matches = values == target
        if self.view == "shifted":
            matches |= values.isnan()
        elif target.is_floating_point():
            matches |= values.isnan() & target.isnan()
        return bool(matches.all())

    def grid(self, target: Tensor, tensors: Tensors) -> tuple[int, ...]:
        """The shape of the labels, counted in rows of the target. Empty if a row would span several samples."""
        shape = self.labels(tensors).shape
        row_size = prod(target.shape[1:])
        num_axes = max(self.mask_axes, 1 if self.order == "rows" else 2)
        if len(shape) > 1 and prod(shape[2:]) % row_size == 0:
            num_axes = max(num_axes, 2)
        rows, rest = divmod(prod(shape[num_axes:]), row_size)
        return () if rest else (*shape[:num_axes], rows)

    def samples_along(self, axis: int, samples: Tensor, target: Tensor, tensors: Tensors) -> Tensor:
        """The sample of each row of the target, from the sample at each position of this axis of the labels."""
        grid = self.grid(target, tensors)
        shape = [-1 if other == axis else 1 for other in range(len(grid))]
        return self.flatten(samples.to(target.device).reshape(shape).expand(grid), tensors)


class RowLayoutFinder:
    """Serves the batches of one loader."""

    def __init__(self) -> None:
        # Those that fit all batches since the last search, the simplest first.
        self.layouts: list[RowLayout] = []
        # Whether the samples are on the second axis of the labels. None until a batch has shown it.
        self.is_time_first: bool | None = None
        # Whether a later batch has refuted what `settle` or `sample_axis` guessed.
        self.has_guessed_wrong = False
        self._guessed_layouts: set[RowLayout] | None = None
        self._guessed_batch_first = False
        self._rows_agreed = 0
        self._rows_reproduced = 0

    @property
    def may_be_chance(self) -> bool:
        """Whether only far-fetched masks fit, and too few rows. Some such mask fits almost any short target."""
        return self._rows_reproduced < _ROWS_TO_BELIEVE and all(layout.is_far_fetched for layout in self.layouts)

    def update(self, target: Tensor, tensors: Tensors, trusts_shapes: bool = False) -> list[RowLayout]:
        """The layouts that fit this batch too, or else all that fit this one.

        This waits for the device, unless it `trusts_shapes` and a layout without a mask is settled.
        """
        if trusts_shapes and self._rows_agreed >= _ROWS_TO_SETTLE and len(self.layouts) == 1:
            (layout,) = self.layouts
            is_view = not layout.masks and layout.path in tensors and tensors[layout.path].ndim > 1
            if is_view and layout.labels(tensors).numel() == target.numel():
                return self.layouts
        layouts = [layout for layout in self.layouts if layout.reproduces(target, tensors)]
        if not layouts:
            layouts = find_layouts(target, tensors)
            self._rows_agreed = self._rows_reproduced = 0
        self._rows_reproduced += len(target)
        self.layouts = layouts or self.layouts
        return layouts

    def settle(self, places_of: Callable[[RowLayout], Tensor | None], num_rows: int, may_guess: bool) -> bool:
        """Whether all layouts put this batch's rows in the same places. If not, the caller `may_guess` the first."""
        first, *others = self.layouts
        agreeing = {first}
        places = places_of(first) if others else None
        for layout in others:
            other_places = places_of(layout)
            if places is None or other_places is None or torch.equal(places.cpu(), other_places.cpu()):
                agreeing.add(layout)
        if self._guessed_layouts is not None and self._guessed_layouts.isdisjoint(self.layouts):
            self.has_guessed_wrong = True
        if len(agreeing) < len(self.layouts):
            if may_guess:
                self._guessed_layouts = agreeing & (self._guessed_layouts or agreeing)
            return False
        self._guessed_layouts = None
        self._rows_agreed += num_rows
        if self._rows_agreed >= _ROWS_TO_SETTLE:
            self.layouts = [first]
        return True

    def sample_axis(self, layout: RowLayout, target: Tensor, tensors: Tensors, num_samples: int) -> int | None:
        """The axis of the labels on which the samples are stacked, if they are."""
        grid = layout.grid(target, tensors)
        sizes = zip(tensors[layout.path].shape[:2], grid[:-1], strict=False)
        axes = [axis for axis, pair in enumerate(sizes) if pair == (num_samples, num_samples)]
        if len(axes) == 2:
            if self.is_time_first is None and num_samples > 1 and not self._guessed_batch_first:
                self.is_time_first = _is_padded_time_first(layout, tensors)
                self._guessed_batch_first = self.is_time_first is None
            return 1 if self.is_time_first else 0
        if axes and len(set(tensors[layout.path].shape[:2])) == 2 and layout is self.layouts[0]:
            self.is_time_first = axes == [1]
            self.has_guessed_wrong |= self._guessed_batch_first and self.is_time_first
        return axes[0] if axes else None

    def samples_of_rows(
        self,
        layout: RowLayout,
        target: Tensor,
        tensors: Tensors,
        num_samples: int,
        item_sizes: Sequence[Sequence[int]] = (),
    ) -> Iterator[Tensor]:
        """For each row of the target, the position of its sample: each answer that this layout allows."""
        axis = self.sample_axis(layout, target, tensors, num_samples)
        if axis is not None:
            yield layout.samples_along(axis, torch.arange(num_samples, device=target.device), target, tensors)
        for samples in samples_of_concatenated(tensors, layout.path, num_samples, item_sizes):
            if layout.grid(target, tensors)[:1] == samples.shape:
                yield layout.samples_along(0, samples, target, tensors)


def find_layouts(target: Tensor, tensors: Tensors) -> list[RowLayout]:
    """All that reproduce the target, the simplest first. Renamed labels count only if no others do."""
    known_masks: dict[tuple[object, ...], list[tuple[tuple[MaskRule, str], ...]]] = {}
    candidates: list[RowLayout] = []
    for path, source in tensors.items():
        if not source.ndim or source.numel() < max(target.numel(), 1) or not _may_be_labels(source):
            continue
        for view in _views_of(source, target):
            candidates += _candidates(RowLayout(path, view), target, tensors, known_masks)
    candidates = [layout for layout in candidates if layout.grid(target, tensors)]
    candidates.sort(key=lambda layout: (layout.order != "rows", len(layout.masks), layout.view != "whole"))
    exact = [layout for layout in candidates if layout.reproduces(target, tensors)]
    if exact:
        return exact
    renamed = [layout._replace(renames=True) for layout in candidates if layout.view != "shifted"]
    return [layout for layout in renamed if layout.reproduces(target, tensors) and _repeats(layout, tensors)]


def has_row_for_each_sample(target: Tensor, tensors: Tensors, columns_count: bool = True) -> bool:
    """Whether the target is a tensor of the batch as it is, the class of a one-hot one, or one of its columns."""
    for source in tensors.values():
        if source.shape[:1] != target.shape[:1] or not source.numel():
            continue
        if source.numel() != target.numel() and source.ndim != 2:
            continue
        rows = source.reshape(len(source), -1).to(target.device)
        wanted = target.reshape(len(target), -1)
        if rows.shape == wanted.shape and (rows == wanted).all():
            return True
        if source.ndim == 2 and wanted.shape[1] == 1:
            is_column = columns_count and (rows == wanted).all(0).any()
            if is_column or (_is_one_hot(rows, 1) and (rows.float().argmax(1) == wanted[:, 0]).all()):
                return True
    return False


def _views_of(source: Tensor, target: Tensor) -> Iterator[str]:
    yield "whole"
    if source.ndim == 2 and source.shape[1] > 1:
        yield from ("without first", "without both", "without first, time first", "shifted")
    if source.ndim > 2 and target.shape[1:] == source.shape[1:2]:
        yield "labels last"
    if source.ndim > 2 and _is_one_hot(source, 1):
        yield "one-hot"
    if source.ndim > 1 and _is_one_hot(source, -1):
        yield "one-hot, classes last"


def _candidates(layout: RowLayout, target: Tensor, tensors: Tensors, known_masks: dict) -> Iterator[RowLayout]:
    """This view with each mask and order that leaves as many values as the target has."""
    shape = layout.labels(tensors).shape
    if prod(shape) == target.numel():
        yield layout
        if len(shape) > 1:
            yield layout._replace(order="columns")
    if prod(shape) <= target.numel() or layout.view == "shifted":
        return
    uncropped = tensors[layout.path].shape if layout.view in _CROPS else shape
    for num_axes in range(1, len(shape) + 1):
        count, rest = divmod(target.numel(), prod(shape[num_axes:]))
        if rest or (count < len(target) and target.ndim > 1):
            continue
        key = (shape[:num_axes], uncropped[:num_axes], count)
        if key not in known_masks:
            known_masks[key] = list(_masks_that_leave(count, shape[:num_axes], uncropped[:num_axes], tensors))
        orders = ["rows", "columns", "packed", "packed, time first"] if num_axes == 2 else ["rows"]
        for masks in known_masks[key]:
            yield from (layout._replace(order=order, masks=masks, mask_axes=num_axes) for order in orders)


def _masks_that_leave(
    count: int, shape: torch.Size, uncropped: torch.Size, tensors: Tensors
) -> Iterator[tuple[tuple[MaskRule, str], ...]]:
    """Each mask of this shape that is true in `count` places, and each two that are so together."""
    masks = {(rule, "whole"): rule.apply(tensors[rule.path], shape) for rule in mask_rules(tensors, shape, count)}
    if uncropped != shape and len(shape) == 2:
        for rule in mask_rules(tensors, uncropped):
            whole = rule.apply(tensors[rule.path], uncropped)
            masks |= {(rule, name): crop(whole) for name, crop in _CROPS.items() if crop(whole).shape == shape}
    counts = {key: int(mask.count_nonzero()) for key, mask in masks.items()}
    yield from ((key,) for key in masks if counts[key] == count)
    larger = [key for key in masks if count < counts[key] < prod(shape)][:_MAX_MASKS_COMBINED]
    for first, second in combinations(larger, 2):
        if first[0].path != second[0].path:
            both = masks[first] & masks[second].to(masks[first].device)
            if both.count_nonzero() == count:
                yield first, second


def _is_padded_time_first(layout: RowLayout, tensors: Tensors) -> bool | None:
    """For square labels: whether their filler is at the ends of the columns and not of the rows. None if unclear."""
    labels = layout.labels(tensors)
    if labels.ndim != 2:
        return None
    is_real = layout.mask(labels.shape, tensors) if layout.mask_axes == 2 else labels != labels.min()
    if looks_like_padding(is_real):
        return None if looks_like_padding(is_real.T) else False
    return True if is_surely_padding(is_real.T) else None


def _may_be_labels(tensor: Tensor) -> bool:
    return not tensor.is_complex() and (not tensor.is_floating_point() or _has_few_values(tensor))


def _has_few_values(tensor: Tensor) -> bool:
    """Judged by the start, because an image is not worth sorting."""
    start = tensor.flatten()[: 16 * _MAX_CLASSES]
    return len(start.float().nan_to_num().unique()) <= _MAX_CLASSES


def _is_one_hot(tensor: Tensor, axis: int) -> bool:
    return tensor.shape[axis] > 1 and bool((tensor.sum(axis) == 1).all() and ((tensor == 0) | (tensor == 1)).all())


def _is_renamed(values: Tensor, target: Tensor) -> bool:
    """Whether each of a few values always has the same value in `target`."""
    if not _has_few_values(values) or values.isnan().any():
        return False
    distinct, codes = values.unique(return_inverse=True)
    names = target.new_zeros(len(distinct)).scatter(0, codes, target)
    return bool((names[codes] == target).all())


def _repeats(layout: RowLayout, tensors: Tensors) -> bool:
    """Values that hardly repeat could be renamed to any target."""
    values = layout.flatten(layout.labels(tensors), tensors)
    return 4 * len(values.unique()) <= len(values)
