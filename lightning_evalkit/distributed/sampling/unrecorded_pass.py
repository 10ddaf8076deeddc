"""The batches of a pass that was not recorded: its sampler is torch's own, or an `Evaluator` came after it began."""

from itertools import islice
from typing import Any

from lightning_evalkit.distributed.sampling.forked_call import call_in_fork
from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan
from lightning_evalkit.distributed.sampling.recording import DrawnBatch, RecordedPass, as_indices

# Two shuffles of a few batches can agree by chance, so those are drawn more often.
_FEW_BATCHES = 12
_PASSES_OF_FEW_BATCHES = 25


def planned_batches(plan: LoaderPlan, may_draw_again: bool) -> list[DrawnBatch]:
    """Their sizes and their padding. Empty if those are unknown."""
    if may_draw_again and plan.any_rank_has_padding and not plan.is_sharded:
        return call_in_fork(lambda: _draw_again(plan)) or []
    sizes = plan.sizes or []
    batches = [DrawnBatch(size) for size in sizes]
    if plan.has_padding and sum(sizes) == plan.sampler_length:
        batches[-1].padding = sizes[-1] - 1
    return batches


def _draw_again(plan: LoaderPlan) -> list[DrawnBatch]:
    """Only a sampler that yields the same in each pass shows what it yielded before."""
    batch_sampler = plan.sampler if plan.prebatched else plan.batch_sampler

    def one_pass() -> list[list[Any]]:
        batches = islice(batch_sampler, plan.expected_samples)
        return [as_indices([keys] if plan.prebatched else keys).tolist() for keys in batches]

    batches = one_pass()
    num_passes = _PASSES_OF_FEW_BATCHES if len(batches) <= _FEW_BATCHES else 1
    if not plan.arrives_in_order or any(one_pass() != batches for _ in range(num_passes)):
        return []
    recorded = RecordedPass(plan, list(plan.sampler))
    for keys in batches:
        recorded.add(keys)
        recorded.deliver(-1, None, None)
    return recorded.batches
