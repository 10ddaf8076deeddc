"""The most confident mistakes. Each rank names its own, so no rank needs the others' scores."""

from collections.abc import Iterable

import numpy as np

from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.report import Mistake
from lightning_evalkit.states.keys import rank_keys, to_probabilities
from lightning_evalkit.states.tallies import ClassCounts

MOST_MISTAKES = 10


def most_confident(mistakes: Iterable[Mistake]) -> list[Mistake]:
    """At most one for each sample."""
    ranked = sorted(mistakes, key=lambda mistake: (-mistake.confidence, mistake.id, mistake.true, mistake.predicted))
    by_id: dict[int | str, Mistake] = {}
    for mistake in ranked:
        by_id.setdefault(mistake.id, mistake)
    return list(by_id.values())[:MOST_MISTAKES]


def with_mistakes(
    cuts: Thresholds | None, known: list[Mistake], batch: Batch, layout: Layout, kind: str
) -> list[Mistake]:
    return most_confident([*known, *_mistakes_in(batch, layout, kind, cuts)])


def _mistakes_in(batch: Batch, layout: Layout, kind: str, cuts: Thresholds | None) -> list[Mistake]:
    if batch.ids is None or batch.scores is None:
        return []
    multiclass = layout.task == "multiclass"
    predicted = ClassCounts(cuts).predictions(batch, layout, kind)
    wrong = predicted != batch.target
    rows, labels = np.nonzero((wrong if batch.valid is None else wrong & batch.valid).reshape(len(wrong), -1))
    if not len(rows):
        return []
    if multiclass:
        keys = rank_keys(Batch(batch.target[rows], batch.scores[rows], predicted[rows]), layout, kind)
        true, said = batch.target[rows], predicted[rows]
        confidence = to_probabilities(keys[np.arange(len(rows)), said], layout, kind)
    else:
        true, said = batch.target[rows, labels], predicted[rows, labels]
        positive = to_probabilities(batch.decision(kind)[rows, labels], layout, kind)
        confidence = np.where(said, positive, 1 - positive)
    ids, names = batch.ids[batch.sample_of_row()[rows]], layout.names()
    order = np.lexsort((ids, -confidence))
    firsts = np.sort(np.unique(ids[order], return_index=True)[1])

    def name(index: int, value: np.ndarray) -> str:
        if layout.task != "multilabel":
            return names[int(value[index])]
        return ("" if value[index] else "not ") + names[labels[index]]

    chosen = order[firsts[:MOST_MISTAKES]]
    return [Mistake(ids[i].item(), name(i, true), name(i, said), float(confidence[i])) for i in chosen]
