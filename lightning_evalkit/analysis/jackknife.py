"""The jackknife: a metric's values without one block of samples at a time. It serves tasks with many classes.

There a bootstrap is slow, as it evaluates each class 1,000 times. And it has little to add: an average over that
many classes is close to normal, so its variance is enough.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from lightning_evalkit.analysis.clusters import Blocks
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.metrics.auroc import AUROC
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.progress import progress
from lightning_evalkit.states.counts import ClassCounts, ConfusionCounts

MAX_BOOTSTRAP_CLASSES = 256
_MAX_BLOCKS = 500
# A confusion matrix is written out as rows up to here. With more, drawing its cells costs little beside the evaluation.
_MAX_ROWS_OF_MATRIX = 2**22
_CLASSES_AT_ONCE = 2**15


def uses_jackknife(metric: Metric, input_format: InputFormat) -> bool:
    """Whether the jackknife takes the bootstrap's place."""
    if input_format.task.num_classes <= MAX_BOOTSTRAP_CLASSES or input_format.has_units:
        return False
    if type(metric) is AUROC:
        return metric.max_fpr is None and metric.multi_class == "ovr" and metric.options.labels is None
    states = metric.required_states(input_format)
    return isinstance(metric, CountMetric) and len(states) == 1 and isinstance(states[0], ClassCounts)


def matrix_has_jackknife(metric: Metric, merged: MergedState) -> bool:
    """For a metric that needs only the confusion matrix, whether `jackknife_matrix` serves it."""
    return uses_jackknife(metric, merged.input_format) and merged.num_rows <= _MAX_ROWS_OF_MATRIX


def jackknife_matrix(metrics: Mapping[str, Metric], merged: MergedState, seed: int) -> dict[str, np.ndarray]:
    """Like `jackknife_counts`, from the confusion matrix alone."""
    if not metrics:
        return {}
    matrix = merged.states[ConfusionCounts()]
    cells = np.flatnonzero(matrix != 0)
    true, predicted = np.divmod(np.repeat(cells, matrix.ravel()[cells]), len(matrix))
    labels = Batch(target=true, predicted=predicted)
    return jackknife_counts(metrics, labels, np.arange(labels.num_samples), merged.input_format, seed)


def jackknife_counts(
    metrics: Mapping[str, Metric], labels: Batch, order: np.ndarray, input_format: InputFormat, seed: int
) -> dict[str, np.ndarray]:
    """Each count metric's value without each block. `labels` has the predicted labels that they all use.

    The samples at the positions `order` are split into the blocks at random.
    """
    if not metrics:
        return {}
    shuffled = Blocks.of_samples(order, _MAX_BLOCKS, np.random.default_rng(seed))
    blocks = np.split(shuffled.samples, shuffled.bounds[1:-1])
    state = ClassCounts()

    def block_totals() -> Iterator[np.ndarray]:
        for positions in blocks:
            block = labels.take(positions)
            total = np.zeros(state.shape(input_format))
            input_format.task.add_counts(total, block, block.predicted)
            yield total

    # The blocks are counted twice, as the totals of all of them could take gigabytes.
    whole = np.asarray(sum(block_totals()))
    totals = progress(block_totals(), len(blocks), "Jackknife")
    values = {name: np.empty(len(blocks)) for name in metrics}
    blocks_at_once = max(1, _CLASSES_AT_ONCE // input_format.task.num_classes)
    for start in range(0, len(blocks), blocks_at_once):
        chunk = slice(start, start + blocks_at_once)
        rest = whole - np.array([next(totals) for _ in blocks[chunk]])
        counts = state.read(rest, input_format)
        for name, metric in metrics.items():
            values[name][chunk] = metric.from_states(input_format, counts).value
    return values
