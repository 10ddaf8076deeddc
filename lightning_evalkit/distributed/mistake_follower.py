"""Follows a pass for the mistakes that held batches cannot give: those without ids, and those with their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.repeated_ids import RankIds, Repeats
from lightning_evalkit.distributed.result import SyncResult
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import InvalidValueCounts
from lightning_evalkit.inputs.reader import RawBatch
from lightning_evalkit.inputs.sample_inputs import Decode, InputKind, SampleInputs
from lightning_evalkit.messages import counted, describe_error
from lightning_evalkit.options import Options
from lightning_evalkit.report import Mistake, codes
from lightning_evalkit.states.input_display import InputDisplay, PixelExtremes, ShownInput, pixel_extremes
from lightning_evalkit.states.mistakes import most_confident
from lightning_evalkit.states.mistakes_by_position import MistakesByPosition
from lightning_evalkit.states.mistakes_with_inputs import KeptMistake, MistakesWithInputs
from lightning_evalkit.states.plan import StatePlan

_ONLY_LABELS = (
    "The predictions are labels, which have no confidence, so no mistakes are listed. Give logits or probabilities."
)
_NOT_GIVEN = "A batch came without inputs. Pass them with every update()."
_NOT_KEPT = (
    "While the samples passed, others looked more confidently wrong, and only their inputs were kept. This can happen "
    "with aggregate, with samples that are repeated, and with many equal scores."
)


class InputSummary(NamedTuple):
    """What a rank that was given inputs tells the others before the sync."""

    extremes: PixelExtremes
    # Why no input may be shown.
    problem: str | None


class SampleNames(NamedTuple):
    """What the sync has found out about one rank's samples. Each array has a value for each that was added."""

    # False if the other ranks have the same samples, and count them.
    rank_counts: bool
    # Their indices in the dataset.
    indices: np.ndarray | None
    # False for a repeated sample. None if all count.
    is_counted: np.ndarray | None
    # What a sample is called that has no id and no index, with its position to fill in. None leaves the number.
    position_name: str | None

    @classmethod
    def find(
        cls, ranks: Ranks, coverage: CoverageResult, repeats: Repeats, ids: RankIds | None, has_loader: bool
    ) -> SampleNames:
        is_counted = (coverage.is_first or {}).get(ranks.rank)
        if ids is not None and repeats.is_first is not None:
            is_counted = np.concatenate([ids.were_counted, repeats.is_first[ranks.rank]])
        # A bare number would be mistaken for an index in the dataset.
        position_name = "position {}" if has_loader else None
        if ranks.size > 1:
            position_name = f"rank {ranks.rank}, position {{}}"
        return cls(coverage.counts_rank(ranks.rank), coverage.recorded_ids.get(ranks.rank), is_counted, position_name)


class MistakeFollower:
    """Serves one pipeline. Where its batches have ids and are held, the accumulator lists the mistakes too."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.decode: Decode | None = None
        # If True, the mistakes are listed also without ids or inputs, by the indices that the tracker has recorded.
        self.lists_without_ids = False
        self.reset()

    def reset(self) -> None:
        self._by_position: MistakesByPosition | None = None
        self._with_inputs: MistakesWithInputs | None = None
        self.has_inputs = False
        self._problem: str | None = None

    def read_inputs(self, inputs: Any, num_samples: int, is_first_batch: bool) -> SampleInputs:
        """Raises if they cannot be used. Nothing changes."""
        if not (self.has_inputs or is_first_batch):
            raise ValueError(
                "This batch has inputs, but the first one had none, so its mistakes are gone. Pass inputs with every "
                "update(), or call reset() between datasets."
            )
        if inputs is None:
            return SampleInputs.unusable(_NOT_GIVEN, num_samples)
        return SampleInputs.read(inputs, num_samples, self.decode is not None)

    def add_with_inputs(self, raw: RawBatch, plan: StatePlan, inputs: SampleInputs, keep: Sequence[int] | None) -> None:
        """`raw` has only the samples in `keep`, and `inputs` has all. It never raises: the metrics are still right."""
        input_format = raw.layout.input_format
        if not self.has_inputs and input_format.has_scores:
            self._with_inputs = MistakesWithInputs(input_format, plan, by_unit=self._options.aggregate is not None)
        self.has_inputs = True
        if self._with_inputs is None:
            self.withhold_inputs(_ONLY_LABELS)
            return
        try:
            with np.errstate(all="ignore"):
                self._with_inputs.add(raw, inputs, range(len(inputs.values)) if keep is None else keep)
        except Exception as error:
            self._give_up(error)

    def add(self, batch: Batch, input_format: InputFormat, plan: StatePlan, invalid: InvalidValueCounts) -> None:
        """For `lists_without_ids`. Batches that get ids, or are pooled, are held, and show their mistakes then."""
        is_held = batch.ids is not None or self._options.save_predictions or self._options.aggregate
        if not self.lists_without_ids or batch.scores is None or is_held or self.has_inputs:
            return
        if self._by_position is None:
            self._by_position = MistakesByPosition(input_format, plan)
        self._by_position.add(batch, invalid.possible_score_types(input_format))

    def withhold_inputs(self, reason: str) -> None:
        """No rank shows any input of this pass."""
        self._problem = self._problem or reason

    def check_decode(self) -> None:
        """Raise if `decode` fails for each input that is kept so far."""
        inputs = [] if self._with_inputs is None else self._with_inputs.all_inputs()
        display = InputDisplay([], self.decode)
        error = None
        for kept in inputs:
            if kept.kind is InputKind.TOKENS and (error := display.show(kept).error) is None:
                return
        if error is not None:
            raise ValueError(error)

    def summary(self) -> InputSummary | None:
        """None without inputs. This waits for the device."""
        extremes: PixelExtremes = {}
        try:
            if self._with_inputs is not None:
                extremes = pixel_extremes(self._with_inputs.all_inputs())
        except Exception as error:
            self._give_up(error)
        return InputSummary(extremes, self._problem) if self.has_inputs else None

    def listed(self, names: SampleNames, score_type: str) -> list[Mistake]:
        """This rank's, still without their inputs."""
        if self._by_position is not None and names.indices is not None:
            return self._by_position.with_ids(names.indices, names.is_counted, score_type)
        return most_confident(kept.mistake for kept in self._named(names, score_type))

    def sync_inputs(
        self, ranks: Ranks, synced: SyncResult, summaries: Sequence[InputSummary], names: SampleNames, score_type: str
    ) -> SyncResult:
        """`synced` with the inputs of its mistakes. A collective, in which each rank sends those that it has."""
        problem = next((summary.problem for summary in summaries if summary.problem), None)
        if problem is not None:
            return replace(synced, notes=synced.notes | {codes.MISSING_INPUTS: f"No inputs are shown. {problem}"})

        error = None
        own: list[tuple[Mistake, ShownInput]] = []
        try:
            display = InputDisplay([summary.extremes for summary in summaries], self.decode)
            listed_ids = {mistake.id for mistake in synced.mistakes}
            listed = [kept for kept in self._named(names, score_type) if kept.mistake.id in listed_ids]
            own = [(kept.mistake, display.show(kept.input)) for kept in listed]
        except Exception as failure:
            error = _failed(failure)
        by_rank = ranks.gather((own, error))

        # Several ranks can have a sample of one unit. The worst one is shown.
        found = sorted((pair for pairs, _ in by_rank for pair in pairs), key=lambda pair: pair[0].margin or 0)
        by_id = {mistake.id: shown for mistake, shown in reversed(found)}
        missing = ShownInput(error=next((error for _, error in by_rank if error), _NOT_KEPT))
        shown = [by_id.get(mistake.id, missing) for mistake in synced.mistakes]
        mistakes = [replace(m, image=s.image, text=s.text) for m, s in zip(synced.mistakes, shown, strict=True)]
        errors = [part.error for part in shown if part.error]
        notes = {codes.MISSING_INPUTS: missing_inputs_note(len(errors), len(mistakes), errors[0])} if errors else {}
        return replace(synced, mistakes=mistakes, notes=synced.notes | notes)

    def _named(self, names: SampleNames, score_type: str) -> list[KeptMistake]:
        """Those with inputs that count, under the ids that the report has for them."""
        if self._with_inputs is None or not names.rank_counts:
            return []
        all_kept = self._with_inputs.kept(score_type)
        if self._options.aggregate:
            return all_kept
        if names.is_counted is not None:
            all_kept = [kept for kept in all_kept if names.is_counted[kept.position]]
        if self._with_inputs.has_ids:
            return all_kept
        if names.indices is not None and len(names.indices) == self._with_inputs.num_samples:
            ids = [names.indices[kept.position].item() for kept in all_kept]
        elif names.position_name is not None:
            ids = [names.position_name.format(kept.position) for kept in all_kept]
        else:
            return all_kept
        return [kept._replace(mistake=replace(kept.mistake, id=id)) for kept, id in zip(all_kept, ids, strict=True)]

    def _give_up(self, error: Exception) -> None:
        self._with_inputs = None
        self.withhold_inputs(_failed(error))


def missing_inputs_note(num_missing: int, num_listed: int, reason: str) -> str:
    return f"The input is missing for {num_missing} of {counted(num_listed, 'listed mistake')}. {reason}"


def _failed(error: Exception) -> str:
    return f"Keeping them failed with {describe_error(error).rstrip('.')}. The metrics are not affected."
