"""What ranks tell each other first. All draw the same conclusions from it, so all raise together or none does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.distributed.mistake_follower import InputSummary
from lightning_evalkit.distributed.ranks import raise_on_all_ranks
from lightning_evalkit.distributed.repeated_ids import RankIds
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import InvalidValueCounts
from lightning_evalkit.inputs.one_hot import OneHotCheck
from lightning_evalkit.inputs.row_sums import NOT_NORMALISED_TEXT, are_not_normalised
from lightning_evalkit.report import codes
from lightning_evalkit.states.accumulator import Accumulator, DatasetInfo
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.slices import slice_keys, unsliced_groups


@dataclass(frozen=True, eq=False)
class DataSummary:
    """Of a rank that has samples."""

    input_format: InputFormat
    invalid: InvalidValueCounts
    one_hot: OneHotCheck
    not_normalised: bool
    num_rows: int
    multi_row: bool
    uses_histograms: bool
    # The size of the held batches, or None if some samples are only in the states.
    held_bytes: int | None
    ids: RankIds | None
    group_values: dict[str, set[str]]

    @classmethod
    def collect(
        cls, accumulator: Accumulator, invalid: InvalidValueCounts, one_hot: OneHotCheck, first_row_sums: Array | None
    ) -> DataSummary:
        """This waits for the device."""
        input_format = accumulator.input_format
        return cls(
            input_format=input_format,
            invalid=InvalidValueCounts.sum_on_cpu([invalid]),
            one_hot=one_hot.to(arrays.CPU),
            not_normalised=are_not_normalised(first_row_sums),
            num_rows=accumulator.num_rows,
            multi_row=accumulator.multi_row,
            uses_histograms=accumulator.uses_histograms,
            held_bytes=accumulator.held_bytes if accumulator.holds_all_batches else None,
            ids=RankIds.collect(accumulator.counted_ids, accumulator.held) if input_format.has_ids else None,
            group_values=accumulator.group_values(),
        )


@dataclass(frozen=True, eq=False)
class RankSummary:
    # The first thing that went wrong on this rank.
    error: str | None = None
    # The metrics and options as text, by what an error should call them.
    settings: dict[str, str] = field(default_factory=dict)
    loader_record: Any = None
    data: DataSummary | None = None
    inputs: InputSummary | None = None


def check_ranks_agree(summaries: Sequence[RankSummary]) -> None:
    """Raise any rank's error, and raise if the ranks differ in their settings or input formats."""
    raise_on_all_ranks([summary.error for summary in summaries])
    _check_equal({rank: summary.settings for rank, summary in enumerate(summaries)})
    with_data = {rank: summary for rank, summary in enumerate(summaries) if summary.data}
    check_formats_agree({rank: summary.data.input_format for rank, summary in with_data.items() if summary.data})
    _check_equal({rank: {"whether there are inputs": bool(summary.inputs)} for rank, summary in with_data.items()})


def check_formats_agree(formats: dict[int, InputFormat]) -> None:
    """`formats` are by rank."""
    _check_equal({rank: _comparable_parts(input_format) for rank, input_format in formats.items()})


def describe_dataset(ranks: Sequence[DataSummary], plan: StatePlan, max_score_bytes: int) -> DatasetInfo:
    """From the summaries of the ranks that count. Raises if any of them saw invalid values."""
    input_format = ranks[0].input_format
    invalid = InvalidValueCounts.sum_on_cpu(rank.invalid for rank in ranks)
    invalid.raise_errors(input_format)

    group_values = {name: set().union(*(rank.group_values[name] for rank in ranks)) for name in input_format.groups}
    unsliced = unsliced_groups(group_values)
    sliced_values = {name: values for name, values in group_values.items() if name not in unsliced}

    multi_row = any(rank.multi_row for rank in ranks)
    all_batches_held = all(rank.held_bytes is not None for rank in ranks)
    samples_fit = plan.keeps_all_samples or sum(rank.held_bytes or 0 for rank in ranks) <= max_score_bytes
    return DatasetInfo(
        input_format=input_format,
        score_type=invalid.score_type(input_format),
        slice_keys=slice_keys(sliced_values),
        unsliced_groups=unsliced,
        num_scores=sum(rank.num_rows for rank in ranks) * input_format.task.num_ranked_classes,
        multi_row=multi_row,
        uses_histograms=any(rank.uses_histograms for rank in ranks),
        all_batches_held=all_batches_held,
        gathers_samples=all_batches_held and samples_fit and plan.needs_samples(multi_row),
    )


def check_first_rows(
    ranks: Sequence[DataSummary], plan: StatePlan, score_type: str, one_hot_matters: bool
) -> dict[str, str]:
    """The warnings for what the first rows of every rank suggest. Raises where a number would plainly be wrong."""
    one_hot = OneHotCheck.sum_on_cpu(rank.one_hot for rank in ranks)
    notes = one_hot.notes(ranks[0].input_format, one_hot_matters)
    probabilities_matter = score_type == "probabilities" and any(state.uses_probabilities for state in plan.states)
    if probabilities_matter and all(rank.not_normalised for rank in ranks):
        notes[codes.NOT_NORMALISED] = NOT_NORMALISED_TEXT
    return notes


def _comparable_parts(input_format: InputFormat) -> dict[str, Any]:
    return {
        "the task": str(input_format),
        "ignore_index": input_format.ignore_index,
        "scores": input_format.declared_score_type,
        "class_names": input_format.declared_class_names,
        "whether the scores are integers": input_format.integer_scores,
    }


def _check_equal(values_by_rank: dict[int, dict[str, Any]]) -> None:
    first_rank = min(values_by_rank, default=0)
    for rank, values in values_by_rank.items():
        expected = values_by_rank[first_rank]
        for name in expected | values:
            if values.get(name) != expected.get(name):
                raise ValueError(
                    f"The ranks disagree on {name}: rank {first_rank} has {expected.get(name)!s:.300}, but rank "
                    f"{rank} has {values.get(name)!s:.300}. Give every rank the same metrics and options, and "
                    "predictions of the same form."
                )
