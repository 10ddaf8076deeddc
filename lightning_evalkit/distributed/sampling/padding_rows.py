"""Decides which rows of the one padded batch to drop."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from lightning_evalkit.distributed.sampling import row_matching
from lightning_evalkit.distributed.sampling.batch_contents import arrays_in, as_numbers, tensors_in
from lightning_evalkit.distributed.sampling.collate_order import BatchPosition, CollateFindings, position_in_batch
from lightning_evalkit.distributed.sampling.moved_samples import has_moved, position_after_move
from lightning_evalkit.distributed.sampling.recording import DrawnBatch
from lightning_evalkit.distributed.sampling.step_order import BatchLabels, chance_of_same_counts, is_reordered

# With fewer rows than this, the targets can match a mask by chance.
_MIN_ROWS_TO_SHOW_A_MASK = 10
# With fewer rows than this, distinct targets can be another tensor's values by chance.
_MIN_ROWS_TO_MOVE = 5
# The labels of the first batches show whether the step reorders rows. Segmentation masks are large, so fewer are kept.
_MAX_BATCHES_REMEMBERED = 8
_MAX_VALUES_REMEMBERED = 2**20
# Above this chance of a false alarm, the padding is dropped by its position all the same, with a warning.
_MAX_CHANCE_OF_FALSE_ALARM = 1e-3


class PaddingFinder:
    """Follows the batches of one pass, because the padded one alone can be too small to show that rows move."""

    def __init__(self, has_custom_collate: bool) -> None:
        self._has_custom_collate = has_custom_collate
        self._collate_findings: list[CollateFindings] = []
        # For the first batches without padding, copies of the target and of the tensors that it may come from.
        self._first_labels: list[list[Tensor]] = []
        self._needs_more_labels = True
        self._first_batch_has_moved = False
        self._padded_target: Any = None
        self._padded_batch: DrawnBatch | None = None
        # Set if the padding was dropped because the step seemed to keep the order.
        self._padded_labels: BatchLabels | None = None

    def remember(self, drawn: DrawnBatch, target: Any, batch: Any) -> None:
        """For each batch without padding. It waits for the device only once, where indices serve as ids."""
        if drawn.tensors:
            with suppress(Exception):  # Batches can hold anything.
                self._first_batch_has_moved = has_moved(drawn.tensors, batch)
        if drawn.collate_findings is not None:
            self._collate_findings.append(drawn.collate_findings)
        if self._needs_more_labels:
            self._needs_more_labels = self._copy_labels(target, batch, drawn.size)

    def _copy_labels(self, target: Any, batch: Any, batch_size: int | None) -> bool:
        """Keep the target and the tensors that it may come from. Returns whether to do so for the next batch too."""
        has_one_row_per_sample = isinstance(target, Tensor) and target.ndim > 0 and len(target) == batch_size
        if not has_one_row_per_sample:
            return False
        sizes = (len(target), target.numel())
        sources = [tensor for tensor in tensors_in(batch) if len(tensor) == len(target) and tensor.numel() in sizes]
        if not sources:
            return False
        self._first_labels.append([tensor.detach().clone() for tensor in (target, *sources)])
        num_batches = len(self._first_labels)
        has_room = num_batches * target.numel() < _MAX_VALUES_REMEMBERED
        return has_room and num_batches < _MAX_BATCHES_REMEMBERED

    def find(
        self, drawn: DrawnBatch, num_rows: int, target: Any, ids: Any, batch: Any, one_row_each: bool | None
    ) -> tuple[int, ...] | None:
        """The padding's rows, or None if they cannot be told from the others. This reads the batch's values.

        `one_row_each`: whether the earlier batches had one row for each sample. None if there were none.
        """
        if drawn.size == 1 or not num_rows:
            return tuple(range(num_rows))
        self._padded_batch = drawn
        if self._has_custom_collate and isinstance(target, Tensor):
            self._padded_target = as_numbers(target).copy()
        place = self._place_in_batch(drawn)
        # Ids will show for certain which sample is there twice.
        leaves_it_to_ids = ids is not None and not place.is_confirmed
        if place.position is None or leaves_it_to_ids:
            return None
        try:
            position = position_after_move(place.position, drawn.tensors or [], batch)
            return self._rows_of(position, drawn, num_rows, target, ids, batch, one_row_each)
        except Exception:  # Batches can hold anything. A target that is really wrong gets its error from the reader.
            return None

    def order_is_confirmed(self) -> bool:
        """Whether the whole pass confirms the rows that `find` gave."""
        if self._padded_batch is None:
            return True
        if self._padded_labels is not None and self._step_reorders():
            return False
        place = self._place_in_batch(self._padded_batch)
        return place.position is not None and place.is_confirmed

    def keeps_order(self) -> bool:
        """Whether nothing shows that rows move between the loader and the step's result."""
        return not (self._first_batch_has_moved or self._step_reorders())

    def _step_reorders(self) -> bool:
        """Whether the targets of the first batches and the padded one were their labels in another order."""
        return is_reordered(self._known_labels())

    def _known_labels(self) -> list[BatchLabels]:
        batches = [] if self._padded_labels is None else [self._padded_labels]
        for tensors in self._first_labels:
            target, *sources = map(as_numbers, tensors)
            batches.append(BatchLabels.of(target, sources))
        return batches

    def _place_in_batch(self, drawn: DrawnBatch) -> BatchPosition:
        assert drawn.padding is not None
        if not self._has_custom_collate:
            return BatchPosition(drawn.padding)
        return position_in_batch(drawn.padding, drawn.collate_findings, self._collate_findings, self._padded_target)

    def _rows_of(
        self,
        sample: int,
        drawn: DrawnBatch,
        num_rows: int,
        target: Any,
        ids: Any,
        batch: Any,
        one_row_each: bool | None,
    ) -> tuple[int, ...] | None:
        assert drawn.size is not None
        has_a_row_each = num_rows == drawn.size
        if target is None:
            return (sample,) if has_a_row_each else None
        arrays = arrays_in(batch)
        target = as_numbers(target)
        is_first_batch = one_row_each is None
        labels = BatchLabels.of(target, arrays) if has_a_row_each else None
        if labels is not None:
            # Ids that the batch shows tell the rows apart better than labels do.
            row = None if ids is None else BatchLabels.of(as_numbers(ids), arrays).find_distinct_row(sample)
            if row is not None:
                return (row,)
            # A mask can leave as many tokens as there are samples, and a first batch has to show that.
            seems_unmasked = num_rows < _MIN_ROWS_TO_SHOW_A_MASK or labels.sources_with_same_rows()
            if one_row_each or (is_first_batch and seems_unmasked):
                return self._single_row(labels, sample, ids is not None)

        findings = drawn.collate_findings or CollateFindings()
        answers = row_matching.find_rows(target, arrays, drawn.size, sample, findings.lengths, findings.time_first)
        if not answers and labels is not None and is_first_batch:
            return self._single_row(labels, sample, ids is not None)
        return answers[0] if len(answers) == 1 else None

    def _single_row(self, labels: BatchLabels, sample: int, has_ids: bool) -> tuple[int, ...] | None:
        self._padded_labels = labels
        if not self._step_reorders():
            return (sample,)
        row = labels.find_distinct_row(sample) if len(labels.target) >= _MIN_ROWS_TO_MOVE else None
        may_be_chance = chance_of_same_counts(self._known_labels()) > _MAX_CHANCE_OF_FALSE_ALARM
        if row is None and may_be_chance and not has_ids:
            return (sample,)
        self._padded_labels = None
        return None if row is None else (row,)
