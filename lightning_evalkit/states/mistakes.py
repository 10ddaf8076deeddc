"""The most confident mistakes. Each rank finds its own, so no rank needs the others' scores."""

from collections.abc import Iterable

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.report import Mistake

MAX_MISTAKES = 10


def most_confident(mistakes: Iterable[Mistake]) -> list[Mistake]:
    """At most one for each sample."""
    ranked = sorted(mistakes, key=lambda mistake: (-mistake.confidence, mistake.id, mistake.true, mistake.predicted))
    by_id: dict[int | str, Mistake] = {}
    for mistake in ranked:
        by_id.setdefault(mistake.id, mistake)
    return list(by_id.values())[:MAX_MISTAKES]


def find_mistakes(
    batch: Batch, input_format: InputFormat, score_type: str, thresholds: Thresholds | None
) -> list[Mistake]:
    """The most confident ones of a batch. There are none without ids or without scores. This waits for the device."""
    if batch.ids is None or batch.scores is None:
        return []
    task = input_format.task
    predicted = task.predict(batch, thresholds, score_type)
    wrong = predicted != batch.target
    if batch.valid is not None:
        wrong &= batch.valid
    cells = arrays.library(wrong).where(wrong.reshape(batch.num_rows, -1))
    if not len(cells[0]):
        return []
    confidence = task.confidence(batch, predicted, cells, score_type)
    ids = arrays.to_numpy(batch.ids)[batch.sample_of_row()[arrays.to_numpy(cells[0])]]

    order = np.lexsort((ids, -confidence))
    _, first_of_each_id = np.unique(ids[order], return_index=True)
    chosen = order[np.sort(first_of_each_id)[:MAX_MISTAKES]]

    names = input_format.class_names()
    rows, columns = (positions[arrays.to_device_of(chosen, positions)] for positions in cells)
    true_labels = batch.target.reshape(batch.num_rows, -1)[rows, columns].tolist()
    predicted_labels = predicted.reshape(batch.num_rows, -1)[rows, columns].tolist()
    mistakes = []
    for index, column, true, wrong_label in zip(chosen, columns.tolist(), true_labels, predicted_labels, strict=True):
        true_name = task.label_name(names, column, int(true))
        predicted_name = task.label_name(names, column, int(wrong_label))
        mistakes.append(Mistake(ids[index].item(), true_name, predicted_name, float(confidence[index])))
    return mistakes
