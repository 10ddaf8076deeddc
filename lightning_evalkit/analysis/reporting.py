"""From a collection's states to its report."""

from typing import Any

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.report import Report


def compute_report(
    collection: MetricCollection, ranks: Ranks, tracker: Any = None
) -> tuple[Report | None, Thresholds | None]:
    return collection.compute(ranks, tracker), collection.tuned
