"""Why the metrics may not cover each sample once, and the fix. Each text follows "The metrics cover 96 samples: "."""

from lightning_evalkit.messages import counted

GIVE_IDS = 'give each sample an id (return "ids" from the step, or pass ids= to update)'
_USE_SUBSET = "To evaluate a part of a dataset, use Subset(dataset, indices) and no sampler"
_CREATE_EARLIER = "Put evaluator = Evaluator(..., loader=loader) before the loop over the loader"
_PADDING = "the sample that DistributedSampler repeats to even out the ranks"
_STOPPED_EARLY = (
    "The cause is limit_val_batches or a similar option, fast_dev_run, a resumed run, or a CombinedLoader that ends "
    "early. Remove it to evaluate all samples"
)

# Samples are missing.
SKIPPED = "the step gave no predictions for some batches. Return predictions for every batch"
REACHED_LIMIT = f"a limit ended the pass. {_STOPPED_EARLY}"
LEFT_OUT = (
    "the loader leaves the others out, by drop_last or through its sampler, or a limit ended the pass. Set "
    "drop_last=False, and let the sampler yield every sample"
)
SHARED_IDS = "or several samples have the same id. Give each its own"
SAMPLER_SPLIT_TWICE = (
    "the loader's sampler gives each rank other samples, and a DistributedSampler splits those again. "
    f"If the sampler splits the data by itself, set use_distributed_sampler=False. {_USE_SUBSET}"
)
DATASET_SPLIT_TWICE = (
    "the ranks hold different datasets, and a DistributedSampler splits each again. Give a random split the same "
    "seed on every rank. If each rank already has its part, set use_distributed_sampler=False"
)

# The padding.
ROWS_UNMATCHED = (
    f"{_PADDING} counts twice, because its rows could not be told from the others. Keep the samples on the first "
    f"axis and in the batch's order, put the step's mask into the batch, or {GIVE_IDS}"
)
ORDER_UNCONFIRMED = (
    f"{_PADDING} was left out at the position where the sampler put it, but the batches do not confirm that "
    f"the dataset, collate_fn and the step keep the order. If they do, the metrics are exact. To be sure, {GIVE_IDS}"
)
ROWS_MOVED = (
    f"{_PADDING} counts twice, and another sample was left out in its place. The predictions show that the step or "
    f"the collate_fn reorders the batch. Return the predictions in the batch's order, or {GIVE_IDS}"
)
NOT_PADDING = (
    "a rank's last sample was left out as padding, but the subclass of DistributedSampler repeats another one, "
    f"which counts twice. Let it put the repeated sample last, or {GIVE_IDS}"
)
NOT_RECORDED = (
    f"{_PADDING} counts twice, because the batch sampler hides its position. Use a DataLoader and torch's "
    f"DistributedSampler, or {GIVE_IDS}"
)
PADDING_MISSED = (
    f"{_PADDING} counts twice, because it was drawn before the Evaluator was made, and the batches do not come in "
    f"one order. {_CREATE_EARLIER}, or {GIVE_IDS}"
)
REDRAW_UNCONFIRMED = (
    f"{_PADDING} was drawn before the Evaluator was made. It was left out where a copy of the sampler puts it, but "
    "no other rank has the prediction that was left out. If the sampler has the same order in every pass, the "
    f"metrics are exact. {_CREATE_EARLIER}, or {GIVE_IDS}"
)

# Samples repeat.
SAMPLER_REPEATS = (
    "the sampler repeats samples, and each repetition counts. Use a sampler that yields each sample once, or "
    f"{GIVE_IDS}"
)
REPEATS_DROPPED = (
    "the sampler repeats samples, and only the first prediction for each counts. Use a sampler that yields each "
    "sample once"
)
TOO_MANY = f"some samples count twice, and the loader does not show which. To count each once, {GIVE_IDS}"
DRAWS_UNKNOWN = (
    "the pass began before the Evaluator was made, and its sampler draws at random or cannot be copied, so some "
    f"samples may count twice and others not at all. {_CREATE_EARLIER}, or {GIVE_IDS}"
)
WORKERS_REPEAT = (
    "the first two batches are equal, so each worker seems to yield the whole IterableDataset, and every sample "
    f"counts once per worker. Split the data by torch.utils.data.get_worker_info(), or {GIVE_IDS}"
)
DIFFERENT_ORDERS = (
    "the loader's sampler gives each rank another order, so the ranks' parts overlap and leave samples out. Seed "
    f"it alike on all ranks. {_USE_SUBSET}"
)
DIFFERENT_SEEDS = (
    "the ranks' DistributedSamplers differ in seed, epoch or num_replicas, so some samples may count twice and "
    "others not at all. Make them equal"
)
DIFFERENT_LOADERS = (
    "only some ranks have a DistributedSampler, so samples may count twice. Build the same loader on every rank"
)
SAME_OR_SEPARATE = (
    "no sampler shards the loader, and it is unclear whether the ranks read the same samples, so all were counted. "
    f"If they are the same, use a DistributedSampler or {GIVE_IDS}"
)
SAME_STREAM = (
    "every rank read the same samples, so only those of the first rank are counted. To save time, let the dataset "
    "give each rank its own part"
)
GATHERED = (
    "every rank gave the predictions of all ranks, as after all_gather, so only those of the first rank are counted, "
    "with any samples that DistributedSampler repeats. Give only the predictions and targets of the rank itself, "
    "because the ranks' results are combined for you"
)


def ended_early(batches: int, planned: int) -> str:
    return f"the pass ended after {batches:,} of {counted(planned, 'batch')}. {_STOPPED_EARLY}"


def rows_missing(count: int) -> str:
    return (
        f"the batches gave {counted(count, 'row')} of predictions fewer than they had samples. A collate_fn may drop "
        "samples, or the step or its loss may use only a part of the batch. Return a prediction for every sample, "
        "and mark those that should not count with ignore_index"
    )


def padding_not_found(cause: str) -> str:
    return f"{cause}, so {_PADDING} counts twice. Evaluate one batch at a time, or {GIVE_IDS}"


def parts_overlap(count: int) -> str:
    return (
        f"the ranks' parts of the dataset overlap in {counted(count, 'sample')}, and each repetition counts. Use a "
        f"DistributedSampler and let any batch sampler take its indices from it, or {GIVE_IDS}"
    )


def longer_than_dataset(length: int) -> str:
    return f"the dataset's len() is only {length:,}, so some may repeat. Correct its __len__, or {GIVE_IDS}"


def parts_unknown(sample_counts: list[int]) -> str:
    shown = " + ".join(f"{count:,}" for count in sample_counts[:8])
    if len(sample_counts) > 8:
        shown += " + ..."
    return (
        f"the loader has no sampler to show that the ranks' parts ({shown} samples) do not overlap. "
        f"To be sure, {GIVE_IDS}"
    )
