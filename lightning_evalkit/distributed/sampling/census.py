"""Decides, from what every rank saw, whether the value is the whole dataset's, a part's, or not to be had."""

from collections.abc import Sequence

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.sampling.overlap import GIVE_IDS, examine, gathered
from lightning_evalkit.distributed.sampling.share import Share
from lightning_evalkit.messages import counted

STOPPED_EARLY = "limit_val_batches and its like, fast_dev_run, a resumed run or a CombinedLoader that ends early"
_GATHERED = (
    "every rank gave the predictions of all ranks, as after all_gather; give only the rank's own "
    "predictions and targets, since the ranks are joined for you"
)


def judge(shares: Sequence[Share], distinct_ids: int | None, strict: bool) -> CoverageResult:
    active = {rank: share for rank, share in enumerate(shares) if share.seen.batches}
    if not active:
        return CoverageResult()
    flattened = any(share.seen.flattened for share in active.values())
    prebatched = any(share.prebatched for share in active.values())
    has_ids = any(share.seen.has_ids for share in active.values())
    ranks, expected, remark, danger = examine(active, len(shares))
    if gathered(active):
        if strict:
            raise ValueError(f"Samples would count once per rank: {_GATHERED}.")
        danger = _GATHERED
    if has_ids:
        ranks, remark = list(active), None
    elif danger and strict:
        raise ValueError(f"Samples could be counted twice: {danger}. For any loader, {GIVE_IDS}.")
    elif danger:
        remark = f"samples may repeat, since {danger}"
    counting = [active[rank] for rank in ranks]
    missing = 0 if flattened else sum(share.seen.missing for share in counting)
    seen = sum(share.seen.samples for share in counting) - missing
    if distinct_ids is not None and flattened:
        _check_that_ids_name_rows(counting, distinct_ids)
    elif distinct_ids is not None and not prebatched:
        seen = distinct_ids
    short = expected is not None and seen < expected
    causes = _causes(counting, short or expected is None) + [remark] * bool(remark)
    if missing:
        causes.append(
            f"the batches gave {counted(missing, 'row')} of predictions fewer than they had samples (a collate_fn "
            "that drops samples, or a step or loss that covers a part of its batch)"
        )
    if short and not causes:
        causes = ["the loader leaves the others out, by drop_last or through its sampler"]
        causes += ["or several samples have the same id"] * has_ids
    unit = "item" if prebatched else "sample"
    count = f"{seen:,} of {counted(expected or 0, unit)}" if short else counted(seen, unit)
    dealt_in_order = all(share.deal and share.deal.seed is None and share.in_order for share in counting)
    return CoverageResult(
        ranks=None if len(ranks) == len(active) else frozenset(ranks),
        interleaved=dealt_in_order and not (flattened or prebatched or missing),
        notes={"coverage": f"The metrics cover {count}: {'; '.join(map(str, causes))}."} if causes else {},
        flattened=flattened,
    )


def _causes(shares: list[Share], may_be_short: bool) -> list[str | None]:
    causes: list[str | None] = list(dict.fromkeys(share.seen.cause for share in shares if share.seen.cause))
    batches = sum(share.seen.batches for share in shares)
    planned = sum(share.batches or share.seen.batches for share in shares)
    if may_be_short and batches < planned:
        causes.append(f"the pass ended after {batches:,} of {counted(planned, 'batch')} ({STOPPED_EARLY})")
    return causes


def _check_that_ids_name_rows(shares: list[Share], distinct_ids: int) -> None:
    rows, samples = sum(share.seen.rows for share in shares), sum(share.seen.samples for share in shares)
    if distinct_ids <= samples and rows >= 2 * samples:
        raise ValueError(
            f"{counted(samples, 'sample')} gave {counted(rows, 'row')} of predictions with "
            f"{counted(distinct_ids, 'distinct id')}, and an id counts once. Keep the sample axis, as in "
            "[batch, tokens] with one id per sample, or give each row its own id."
        )
