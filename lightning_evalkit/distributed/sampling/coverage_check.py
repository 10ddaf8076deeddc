"""Decides from the ranks' records whether they covered the whole dataset, a part of it, or some samples twice."""

from collections.abc import Sequence

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.sampling import coverage_warnings
from lightning_evalkit.distributed.sampling.indices_as_ids import IndexIds, find_index_ids
from lightning_evalkit.distributed.sampling.overlap import OverlapResult, check_overlap, outputs_were_gathered
from lightning_evalkit.distributed.sampling.padding_check import check_dropped_sample
from lightning_evalkit.distributed.sampling.rank_record import RankRecord
from lightning_evalkit.messages import counted
from lightning_evalkit.report import codes


def check_coverage(records: Sequence[RankRecord], distinct_ids: int | None, can_drop: bool) -> CoverageResult:
    """`records` are in rank order. `can_drop`: every rank still holds its batches, so repeats can be dropped."""
    active = {rank: record for rank, record in enumerate(records) if record.counts.batches}
    if not active:
        return CoverageResult()
    has_ids = any(record.counts.has_ids for record in active.values())
    if outputs_were_gathered(active):
        return CoverageResult() if has_ids else _count_one_rank(active)

    overlap = check_overlap(active)
    if has_ids:  # Each id counts once, whichever ranks have it.
        overlap = overlap._replace(ranks=list(active), repeat_warning=None)
    counting = [active[rank] for rank in overlap.ranks]
    flattened = any(record.counts.flattened for record in active.values())
    prebatched = any(record.prebatched for record in active.values())
    missing_rows = 0 if flattened else sum(record.counts.missing_rows for record in counting)
    num_counted = sum(record.counts.samples for record in counting) - missing_rows
    if distinct_ids is not None and flattened:
        _check_one_id_per_row(counting, distinct_ids)
    elif distinct_ids is not None and not prebatched:
        num_counted = distinct_ids

    recorded = None
    if overlap.shares_dataset and not flattened:
        recorded = find_index_ids({rank: active[rank] for rank in overlap.ranks})
    index_ids = recorded if can_drop else None
    if index_ids is not None:
        num_counted -= index_ids.num_repeats
        overlap = _after_dropping_repeats(overlap, index_ids)

    is_short = overlap.expected is not None and num_counted < overlap.expected
    causes = _causes(counting, overlap, is_short, missing_rows, has_ids)
    if not (causes or has_ids) and overlap.expected is not None and num_counted > overlap.expected:
        causes = [coverage_warnings.TOO_MANY]
    notes = {}
    if causes:
        count = _describe_count(num_counted, overlap.expected, "item" if prebatched else "sample")
        notes[codes.COVERAGE] = f"The metrics cover {count}: {'; '.join(causes)}."
    in_dataset_order = all(record.samples.in_dataset_order for record in counting)
    has_other_rows = flattened or prebatched or missing_rows or (index_ids is not None and index_ids.num_repeats)
    return CoverageResult(
        ranks=None if len(overlap.ranks) == len(active) else frozenset(overlap.ranks),
        interleaved=in_dataset_order and not has_other_rows,
        notes=notes,
        flattened=flattened,
        is_first=None if index_ids is None else index_ids.is_first,
        ids=None if index_ids is None else index_ids.ids,
        recorded_ids={} if recorded is None else recorded.ids or {},
    )


def _count_one_rank(active: dict[int, RankRecord]) -> CoverageResult:
    """Each rank has the rows of all."""
    rank = min(active)
    counts = active[rank].counts
    num_samples = sum(record.counts.samples + record.counts.padding_dropped for record in active.values())
    text = f"The metrics cover {counted(counts.rows, 'row')}: {coverage_warnings.GATHERED}."
    return CoverageResult(frozenset([rank]), notes={codes.COVERAGE: text}, flattened=counts.rows > num_samples)


def _after_dropping_repeats(overlap: OverlapResult, index_ids: IndexIds) -> OverlapResult:
    if index_ids.has_repeats_left:
        return overlap
    sampler_repeats = overlap.repeat_warning == coverage_warnings.SAMPLER_REPEATS
    return overlap._replace(repeat_warning=coverage_warnings.REPEATS_DROPPED if sampler_repeats else None)


def _causes(
    records: list[RankRecord], overlap: OverlapResult, is_short: bool, missing_rows: int, has_ids: bool
) -> list[str]:
    """Why samples are missing or repeated, each with its fix."""
    all_counts = [record.counts for record in records]
    causes = [counts.warning for counts in all_counts]
    if is_short or overlap.expected is None:
        batches = sum(counts.batches for counts in all_counts)
        planned = sum(record.planned_batches or record.counts.batches for record in records)
        if batches < planned:
            causes.append(coverage_warnings.ended_early(batches, planned))
        elif any(record.counts.reached_limit and record.planned_batches is None for record in records):
            causes.append(coverage_warnings.REACHED_LIMIT)
    if is_short or not has_ids:
        causes.append(overlap.loss_warning)
    if not has_ids:
        # Padding that counts is also an overlap of the ranks, and says more about it.
        padding_warnings = [warning for record in records if (warning := _padding_warning(record, records))]
        causes += padding_warnings
        if not padding_warnings or overlap.repeat_warning == coverage_warnings.SAMPLER_REPEATS:
            causes.append(overlap.repeat_warning)
    if missing_rows:
        causes.append(coverage_warnings.rows_missing(missing_rows))
    if is_short and not any(causes):
        causes.append(coverage_warnings.LEFT_OUT)
        if has_ids:
            causes.append(coverage_warnings.SHARED_IDS)
    return [cause for cause in dict.fromkeys(causes) if cause]


def _padding_warning(record: RankRecord, records: list[RankRecord]) -> str | None:
    """Why a rank's padding may count, after the other ranks have confirmed what they can."""
    others = [other.padding for other in records if other is not record]
    if not record.counts.padding_warning and (warning := check_dropped_sample(record.padding, others)):
        return warning
    if record.is_late and record.counts.padding_may_count and len(records) > 1:
        return coverage_warnings.PADDING_MISSED
    return record.counts.padding_warning


def _describe_count(num_counted: int, expected: int | None, noun: str) -> str:
    if expected is None or num_counted == expected:
        return counted(num_counted, noun)
    if num_counted < expected:
        return f"{num_counted:,} of {counted(expected, noun)}"
    return f"{counted(num_counted, noun)} instead of {expected:,}"


def _check_one_id_per_row(records: list[RankRecord], distinct_ids: int) -> None:
    """Flattened tokens that carry their sample's id would count as one token."""
    rows = sum(record.counts.rows for record in records)
    samples = sum(record.counts.samples for record in records)
    if distinct_ids <= samples and rows >= 2 * samples:
        raise ValueError(
            f"{counted(samples, 'sample')} gave {counted(rows, 'row')} of predictions with "
            f"{counted(distinct_ids, 'distinct id')}. Each id counts once, so most rows would be lost. Keep the "
            "sample axis, as in [batch, tokens] with one id per sample, or give each row a different id."
        )
