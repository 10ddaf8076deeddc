"""Decides which rows of the one padded batch to drop."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from lightning_evalkit.batches.contents import all_as_tensors, as_tensor
from lightning_evalkit.batches.row_layouts import RowLayout, RowLayoutFinder, has_row_for_each_sample
from lightning_evalkit.batches.sample_lookup import copy_rows
from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan
from lightning_evalkit.distributed.sampling.recording import DrawnBatch
from lightning_evalkit.distributed.sampling.sample_positions import BatchLookup, SamplePosition, find_position

# A batch with this many flattened rows shows by itself how they were made, and is slow to search.
_MANY_ROWS = 2**16


class PaddingFinder:
    """Follows the first batches of a pass too, because the padded one alone can be too small to show how rows move.

    It reads the values of those batches, and so waits for the device.
    """

    def __init__(self, plan: LoaderPlan) -> None:
        self._plan = plan
        self._layouts = RowLayoutFinder()
        # By the id of the drawn batch.
        self._lookups: dict[int, BatchLookup] = {}
        # Whether the items of all those were copied in the order in which they were drawn.
        self._saw_items_in_order = True
        self._padded_lookup: BatchLookup | None = None
        # What the lookups so far show, once it was asked for.
        self._found: SamplePosition | None = None
        # Whether the padded batch's samples were copied before a custom collate_fn could reorder them.
        self._saw_items = False
        # Where the padding was taken to be in its batch.
        self.position: int | None = None
        self._was_alone = False
        self._used_layouts = False
        self._took_rows_for_samples = False
        # Whether nothing showed that the padded batch's rows are samples, and not as many masked tokens.
        self._rows_may_be_tokens = False

    def remember(self, drawn: DrawnBatch, target: Any, ids: Any, batch: Any, rows_are_samples: bool) -> None:
        """Learn from a batch that need not have padding, if its samples were copied."""
        if drawn.copies is None or drawn.size is None or batch is None:
            return
        with suppress(Exception):  # Batches can hold anything.
            if not rows_are_samples and target is not None and len(target) > _MANY_ROWS:
                return
            tensors = all_as_tensors(batch)
            target = None if target is None else as_tensor(target)
            layouts = [] if rows_are_samples or target is None else self._layouts.update(target, tensors)
            has_lost_samples = target is not None and len(target) < drawn.size
            if has_lost_samples and not any(layout.masks for layout in layouts):
                return
            results = _results(target, ids, tensors, layouts, rows_are_samples)
            lookup = self._look_up(drawn, 0, tensors, results)
            if lookup is not None:
                self._lookups[id(drawn)] = lookup
                self._saw_items_in_order &= drawn.item_order == list(range(drawn.size))
                self._found = None
            if layouts and target is not None:
                self._layouts.sample_axis(layouts[0], target, tensors, drawn.size)

    def find(
        self, drawn: DrawnBatch, num_rows: int, target: Any, ids: Any, batch: Any, rows_are_samples: bool | None
    ) -> tuple[int, ...] | None:
        """The padding's rows, or None if they cannot be told from the others.

        `rows_are_samples`: whether this batch and the earlier ones have a row for each sample. None for a first batch
        that has, because a mask can leave just as many tokens.
        """
        self._lookups.pop(id(drawn), None)
        if drawn.size == 1 or not num_rows:
            self._was_alone = True
            return tuple(range(num_rows))
        try:
            target = None if target is None else as_tensor(target)
            return self._find(drawn, num_rows, target, ids, all_as_tensors(batch), rows_are_samples)
        except Exception:  # Batches can hold anything. A target that is really wrong gets its error from the reader.
            return None

    def position_is_contradicted(self, rows_are_samples: bool, num_batches: int) -> bool:
        """At the end of the pass: whether something speaks against the rows that `find` gave."""
        if (self._took_rows_for_samples and not rows_are_samples) or (self._rows_may_be_tokens and num_batches == 1):
            return True
        if self._used_layouts and self._layouts.may_be_chance:
            return True
        found = self._position()
        return found is not None and (found.is_contradicted or found.position != self.position)

    def confirms_position(self) -> bool:
        """Whether the dataset and the collate_fn are known to have put the padding where it was dropped."""
        return self._was_alone or (not self._plan.fetches_whole_batches and self._followed_through_collate())

    def result_confirms_position(self) -> bool:
        """Whether the step's ids or target show that the step has not moved it either."""
        found = self._position()
        return found is not None and found.result_is_confirmed

    def keeps_order(self) -> bool:
        """Whether nothing shows that rows move. That a custom collate_fn keeps their order has to be shown."""
        if self._plan.fetches_whole_batches:
            return False
        lookups = list(self._lookups.values())
        found = self._position() or (find_position(lookups) if lookups else SamplePosition(None))
        if self._plan.has_custom_collate and not (self._saw_items_in_order and found.all_are_confirmed):
            return False
        return not (found.has_moved or found.is_contradicted)

    def _followed_through_collate(self) -> bool:
        found = self._position()
        return not self._plan.has_custom_collate or (self._saw_items and found is not None and found.is_confirmed)

    def _leaves_it_to_ids(self, found: SamplePosition, target: Tensor | None) -> bool:
        """Whether to keep the padding for now, and drop its repeated id at the end of the pass.

        That is certain to hit the right sample, but raises if the two copies have different masked or cropped labels.
        """
        if found.is_contradicted or not self._followed_through_collate():
            return True
        return self._plan.fetches_whole_batches and target is not None and target.ndim == 1

    def _position(self) -> SamplePosition | None:
        if self._found is None and self._padded_lookup is not None:
            self._found = find_position([*self._lookups.values(), self._padded_lookup])
        return self._found

    def _find(
        self,
        drawn: DrawnBatch,
        num_rows: int,
        target: Tensor | None,
        ids: Any,
        tensors: Mapping[str, Tensor],
        rows_are_samples: bool | None,
    ) -> tuple[int, ...] | None:
        assert drawn.size is not None and drawn.padding is not None
        layouts = []
        if target is not None and rows_are_samples is None and has_row_for_each_sample(target, tensors):
            rows_are_samples = True
        if target is not None and not rows_are_samples:
            layouts = self._layouts.update(target, tensors)
        if rows_are_samples is None and not any(layout.masks or layout.view != "whole" for layout in layouts):
            rows_are_samples = True
            self._rows_may_be_tokens = not layouts and any(_may_have_tokens(target, part) for part in tensors.values())

        results = _results(target, ids, tensors, layouts, bool(rows_are_samples))
        self._saw_items = drawn.item_order is not None
        self._padded_lookup = self._look_up(drawn, drawn.padding, tensors, results)
        self._found = None
        found = self._position() or SamplePosition(drawn.padding)
        if found.position is None or (ids is not None and self._leaves_it_to_ids(found, target)):
            return None
        self.position = found.position
        is_time_first = any(match.is_time_first for match in found.matches)
        if rows_are_samples:
            self._took_rows_for_samples = target is None or target.ndim < 3
            has_square_labels = any(tensor.shape[:2] == (num_rows, num_rows) for tensor in tensors.values())
            has_tokens = target is not None and target.numel() > num_rows
            may_be_steps = has_tokens and has_square_labels and is_time_first and self._layouts.is_time_first is None
            return None if may_be_steps and not self._result_has_samples_first() else (found.position,)

        if is_time_first and target is not None and target.shape == (drawn.size, drawn.size):
            return None  # The rows are time steps, as in the earlier batches.
        if is_time_first:
            self._layouts.is_time_first = True
        sizes = [match.sizes for match in found.matches if match.sizes]
        if not (sizes or found.has_moved):
            sizes = [[shape[0] for shape in field.shapes] for field in (drawn.copies or {}).values()]
        self._used_layouts = True
        answers = set()
        for layout in layouts:
            for samples in self._layouts.samples_of_rows(layout, target, tensors, drawn.size, sizes):  # type: ignore[arg-type]
                answers.add(tuple((samples == found.position).nonzero().flatten().tolist()))
        return answers.pop() if len(answers) == 1 else None

    def _result_has_samples_first(self) -> bool:
        assert self._padded_lookup is not None
        matches = self._padded_lookup.matches.items()
        return any(place == "target" and not match.is_time_first for (place, _), match in matches)

    def _look_up(
        self, drawn: DrawnBatch, sample: int, tensors: Mapping[str, Tensor], results: dict[str, Tensor]
    ) -> BatchLookup | None:
        assert drawn.size is not None
        copies = drawn.copies or copy_rows(tensors, drawn.size)
        if drawn.item_order is not None:
            sample = drawn.item_order.index(sample)
        return BatchLookup.of(copies, sample, drawn.size, tensors, **results) if copies else None


def _results(
    target: Tensor | None, ids: Any, tensors: Mapping[str, Tensor], layouts: list[RowLayout], rows_are_samples: bool
) -> dict[str, Tensor]:
    """The tensors whose order is that of the step's rows. Ids tell the samples apart better than labels do."""
    if not rows_are_samples:
        return {"target": tensors[layouts[0].path]} if layouts else {}
    results = {"ids": ids, "target": target}
    return {name: as_tensor(values) for name, values in results.items() if values is not None}


def _may_have_tokens(target: Tensor | None, tensor: Tensor) -> bool:
    """Whether a mask could select the target from this tensor."""
    if target is None or target.ndim > 1 or tensor.ndim != 2 or tensor.shape[1] == 1 or tensor.is_floating_point():
        return False
    return set(target.tolist()) <= set(tensor.unique().tolist())
