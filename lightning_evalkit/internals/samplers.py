"""Lightning's wrapper that shards a custom sampler. It shows that sampler to a `DistributedSampler` as a dataset."""

from typing import Any


def wrapped_sampler(dataset: Any) -> Any:
    """The custom sampler, if this dataset is really one in Lightning's wrapper. Otherwise None."""
    return dataset._sampler if hasattr(dataset, "_sampler") and hasattr(dataset, "_sampler_list") else None


def wrapped_sampler_indices(dataset: Any) -> list[Any]:
    """What the wrapped sampler yielded for this pass. Empty for any other dataset."""
    return getattr(dataset, "_sampler_list", None) or []
