"""What a sync gives: the states of the whole dataset, the same on every rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.unit_counts import UnitCount
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.report import Mistake
from lightning_evalkit.states.base import State
from lightning_evalkit.states.calibrator import Calibrator
from lightning_evalkit.states.counts import SampleCounts
from lightning_evalkit.states.slices import SliceKey

NO_SAMPLES = "There is nothing to compute: no sample has arrived since the last reset. Call update() first."


@dataclass(frozen=True, eq=False)
class MergedState:
    """The states of the whole dataset or of one slice, over all ranks."""

    input_format: InputFormat
    # "logits", "probabilities" or "labels".
    score_type: str
    # What formulas get for each state.
    states: dict[State, Any]

    @property
    def num_samples(self) -> int:
        return int(self.states[SampleCounts()][0])

    @property
    def num_rows(self) -> int:
        """Without the ignored ones."""
        return int(self.states[SampleCounts()][1])

    @property
    def is_empty(self) -> bool:
        """Whether every row is ignored or has the weight 0."""
        return not self.states[SampleCounts()][2]

    def check_not_empty(self) -> None:
        if not self.num_rows:
            ignore_index = self.input_format.ignore_index
            reason = "masked. The mask must be true where a target counts: is it inverted?"
            if ignore_index is not None:
                reason = f"ignore_index={ignore_index}, or masked. Check the targets, ignore_index and any mask."
            raise ValueError(
                f"There is nothing to compute: every target of the {self.num_samples:,} samples is {reason}"
            )
        if self.is_empty:
            raise ValueError("There is nothing to compute: every weight is 0. Check the weights.")


@dataclass(frozen=True, eq=False)
class SyncResult:
    whole: MergedState
    # By group name and value. Slices in which nothing counts are left out.
    slices: dict[tuple[str, str], MergedState]
    # The groups that get no slices: they have too many values, missing ones, or several within a pooled unit.
    unsliced_groups: list[str]
    # Every sample of every rank, if the predictions are saved or a metric needs them all.
    samples: Batch | None
    # Otherwise this rank's samples, if intervals need them and those of all ranks fit in memory. Only this differs
    # between the ranks.
    own_samples: list[Batch] | None
    ranks: Ranks
    mistakes: list[Mistake]
    # Whether any sample has several rows.
    multi_row: bool
    # Whether what arrived as samples were really their tokens or pixels.
    flattened: bool
    uses_histograms: bool
    # Warnings about the data, by their code.
    notes: dict[str, str]
    # Whether the samples' ids are the sampler's indices, and not the user's.
    ids_are_indices: bool = False
    # If the samples have units, and all were held until the sync.
    unit_counts: dict[SliceKey, UnitCount] | None = None
    # "mean" or "max" if the samples of these states are pooled units.
    aggregate: str | None = None
    # With a temperature to fit or to apply: what this rank has kept for it.
    calibrator: Calibrator | None = None

    @property
    def hides_dependence(self) -> bool:
        """Whether rows belong together, and nothing tells which."""
        return self.flattened and not self.whole.input_format.has_units

    def units_in(self, key: SliceKey) -> int | None:
        """None without units, or if they were not kept."""
        if self.aggregate:
            return self.parts()[key].num_samples
        return None if self.unit_counts is None else self.unit_counts[key].inside

    def parts(self) -> dict[SliceKey, MergedState]:
        """The whole dataset, then each slice."""
        return dict([(None, self.whole), *self.slices.items()])
