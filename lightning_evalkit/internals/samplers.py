"""Lightning's wrapper that shards a custom sampler. It shows that sampler to a `DistributedSampler` as a dataset."""

from typing import Any


def is_wrapped_sampler(dataset: Any) -> bool:
    """Whether this dataset is really a custom sampler in Lightning's wrapper."""
    return hasattr(dataset, "_sampler") and hasattr(dataset, "_sampler_list")


def wrapped_sampler_indices(dataset: Any) -> list[Any]:
    """What the wrapped sampler yielded for this pass. Empty for any other dataset."""
    return getattr(dataset, "_sampler_list", None) or []
