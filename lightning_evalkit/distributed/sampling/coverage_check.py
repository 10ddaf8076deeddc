"""Decides from the ranks' records whether they covered the whole dataset, a part of it, or some samples twice."""

from collections.abc import Mapping, Sequence

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.sampling.overlap import GIVE_IDS, check_overlap, outputs_were_gathered
from lightning_evalkit.distributed.sampling.rank_record import RankRecord
from lightning_evalkit.messages import counted
from lightning_evalkit.report import codes

STOPPED_EARLY = (
    "limit_val_batches or a similar option, fast_dev_run, a resumed run, or a CombinedLoader that ends early"
)
_GATHERED = (
    "every rank gave the predictions of all ranks, as after all_gather. Give only the predictions and targets of "
    "the rank itself, because the ranks' results are combined for you"
)


def check_coverage(records: Sequence[RankRecord], distinct_ids: int | None, strict: bool) -> CoverageResult:
    """`records` are in rank order. With `strict`, samples that may count twice are an error and not a note."""
    active = {rank: record for rank, record in enumerate(records) if record.seen.batches}
    if not active:
        return CoverageResult()
    flattened = any(record.seen.flattened for record in active.values())
    prebatched = any(record.prebatched for record in active.values())
    has_ids = any(record.seen.has_ids for record in active.values())
    ranks, expected, warning = _ranks_that_count(active, len(records), has_ids, strict)
    counting = [active[rank] for rank in ranks]

    missing = 0 if flattened else sum(record.seen.missing for record in counting)
    seen = sum(record.seen.samples for record in counting) - missing
    if distinct_ids is not None and flattened:
        _check_one_id_per_row(counting, distinct_ids)
    elif distinct_ids is not None and not prebatched:
        seen = distinct_ids
    is_short = expected is not None and seen < expected

    causes = _recorded_causes(counting, may_be_short=is_short or expected is None)
    if warning:
        causes.append(warning)
    if missing:
        causes.append(
            f"the batches gave {counted(missing, 'row')} of predictions fewer than they had samples (a collate_fn "
            "may drop samples, or the step or its loss may use only a part of the batch)"
        )
    if is_short and not causes:
        causes.append("the loader leaves the others out, by drop_last or through its sampler")
        if has_ids:
            causes.append("or several samples have the same id")
    notes = {}
    if causes:
        unit = "item" if prebatched else "sample"
        count = f"{seen:,} of {counted(expected or 0, unit)}" if is_short else counted(seen, unit)
        notes[codes.COVERAGE] = f"The metrics cover {count}: {'; '.join(causes)}."

    unshuffled = all(record.shard and record.shard.seed is None and record.in_order for record in counting)
    return CoverageResult(
        ranks=None if len(ranks) == len(active) else frozenset(ranks),
        interleaved=unshuffled and not (flattened or prebatched or missing),
        notes=notes,
        flattened=flattened,
    )


def _ranks_that_count(
    active: Mapping[int, RankRecord], world_size: int, has_ids: bool, strict: bool
) -> tuple[list[int], int | None, str | None]:
    """The ranks whose samples count, how many samples they should have, and a warning."""
    ranks, expected, warning, error = check_overlap(active, world_size)
    if outputs_were_gathered(active):
        if strict:
            raise ValueError(f"Each sample would count once per rank: {_GATHERED}.")
        error = _GATHERED
    if has_ids:  # Each id counts once, whichever ranks have it.
        return list(active), expected, None
    if error and strict:
        raise ValueError(f"Samples could be counted twice: {error}. Another fix works with any loader: {GIVE_IDS}.")
    if error:
        warning = f"samples may repeat, because {error}"
    return ranks, expected, warning


def _recorded_causes(records: list[RankRecord], may_be_short: bool) -> list[str]:
    """Why samples are missing or repeated, as far as the ranks noticed during the pass."""
    causes = list(dict.fromkeys(record.seen.cause for record in records if record.seen.cause))
    batches = sum(record.seen.batches for record in records)
    planned = sum(record.batches or record.seen.batches for record in records)
    if may_be_short and batches < planned:
        causes.append(f"the pass ended after {batches:,} of {counted(planned, 'batch')} ({STOPPED_EARLY})")
    return causes


def _check_one_id_per_row(records: list[RankRecord], distinct_ids: int) -> None:
    """Flattened tokens that carry their sample's id would count as one token."""
    rows = sum(record.seen.rows for record in records)
    samples = sum(record.seen.samples for record in records)
    if distinct_ids <= samples and rows >= 2 * samples:
        raise ValueError(
            f"{counted(samples, 'sample')} gave {counted(rows, 'row')} of predictions with "
            f"{counted(distinct_ids, 'distinct id')}. Each id counts once, so most rows would be lost. Keep the "
            "sample axis, as in [batch, tokens] with one id per sample, or give each row a different id."
        )
