"""The most confident mistakes. Each rank finds its own, so no rank needs the others' scores."""

from collections.abc import Iterable

import numpy as np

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
    """The most confident ones of a batch on the CPU. There are none without ids or without scores."""
    if batch.ids is None or batch.scores is None:
        return []
    task = input_format.task
    predicted = task.predict(batch, thresholds, score_type)
    wrong = (predicted != batch.target) & batch.valid_mask()
    cells = np.nonzero(wrong.reshape(batch.num_rows, -1))
    rows, columns = cells
    if not len(rows):
        return []
    confidence = task.confidence(batch, predicted, (rows, columns), score_type)
    ids = batch.ids[batch.sample_of_row()[rows]]

    order = np.lexsort((ids, -confidence))
    _, first_of_each_id = np.unique(ids[order], return_index=True)
    chosen = order[np.sort(first_of_each_id)[:MAX_MISTAKES]]

    names = input_format.class_names()
    true_labels = batch.target.reshape(batch.num_rows, -1)[cells]
    predicted_labels = predicted.reshape(batch.num_rows, -1)[cells]
    mistakes = []
    for index in chosen:
        true_name = task.label_name(names, columns[index], int(true_labels[index]))
        predicted_name = task.label_name(names, columns[index], int(predicted_labels[index]))
        mistakes.append(Mistake(ids[index].item(), true_name, predicted_name, float(confidence[index])))
    return mistakes
