"""The most confident mistakes, by margin. Each rank finds its own, so no rank needs the others' scores."""

from collections.abc import Iterable

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.report import Mistake

MAX_MISTAKES = 100


def most_confident(mistakes: Iterable[Mistake], limit: int = MAX_MISTAKES) -> list[Mistake]:
    """Those with the lowest margins, and at most one for each sample."""
    by_id: dict[int | str, Mistake] = {}
    for mistake in sorted(mistakes, key=mistake_order):
        by_id.setdefault(mistake.id, mistake)
    return list(by_id.values())[:limit]


def find_mistakes(
    batch: Batch, input_format: InputFormat, score_type: str, thresholds: Thresholds | None, limit: int = MAX_MISTAKES
) -> list[Mistake]:
    """The most confident ones of a batch. There are none without ids or without scores. This waits for the device."""
    if batch.ids is None or batch.scores is None:
        return []
    task = input_format.task
    predicted = task.predict(batch, thresholds, score_type)
    cells = arrays.library(predicted).where(wrong_cells(batch, predicted))
    if not len(cells[0]):
        return []
    confidence, margin = task.confidence_and_margin(batch, predicted, cells, score_type)
    samples = batch.sample_of_row()[arrays.to_numpy(cells[0])]

    near = np.flatnonzero(margin <= _highest_listed_margin(margin, samples, limit))
    ids = arrays.to_numpy(batch.ids)[samples[near]]
    order = np.lexsort((ids, -confidence[near], margin[near]))
    _, first_of_each_id = np.unique(ids[order], return_index=True)
    order = order[np.sort(first_of_each_id)[:limit]]
    chosen = near[order]

    names = input_format.class_names()
    rows, columns = (positions[arrays.to_device_of(chosen, positions)] for positions in cells)
    true_labels = batch.target.reshape(batch.num_rows, -1)[rows, columns].tolist()
    predicted_labels = predicted.reshape(batch.num_rows, -1)[rows, columns].tolist()
    mistakes = []
    for sample_id, index, column, true, wrong_label in zip(
        ids[order].tolist(), chosen, columns.tolist(), true_labels, predicted_labels, strict=True
    ):
        true_name = task.label_name(names, column, int(true))
        predicted_name = task.label_name(names, column, int(wrong_label))
        mistakes.append(Mistake(sample_id, true_name, predicted_name, float(confidence[index]), float(margin[index])))
    return mistakes


def wrong_cells(batch: Batch, predicted: arrays.Array) -> arrays.Array:
    """`[rows, labels per row]`: True for each wrong prediction that counts."""
    wrong = predicted != batch.target
    if batch.valid is not None:
        wrong &= batch.valid
    return wrong.reshape(batch.num_rows, -1)


def _highest_listed_margin(margin: np.ndarray, samples: np.ndarray, limit: int) -> float:
    """No cell above it can be among the first `limit` samples, so only the others need sorting."""
    starts = np.flatnonzero(np.diff(samples, prepend=-1))
    if len(starts) <= limit:
        return np.inf
    by_sample = np.minimum.reduceat(margin, starts)
    return float(np.partition(by_sample, limit - 1)[limit - 1])


def mistake_order(mistake: Mistake) -> tuple[float, float, bool, int | str, str, str]:
    """The key that sorts the most confident first."""
    # A fold that an earlier release evaluated has no margins. With two classes this is the margin.
    margin = 1 - 2 * mistake.confidence if mistake.margin is None else mistake.margin
    return margin, -mistake.confidence, isinstance(mistake.id, str), mistake.id, mistake.true, mistake.predicted
