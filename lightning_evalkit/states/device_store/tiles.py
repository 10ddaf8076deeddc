"""Cuts the stored batches into tiles of a bounded size, and gives each tile's ranking scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import LikelyScoreType


class Tile(NamedTuple):
    """Some rows of all classes."""

    # The first three are `[rows, classes]`. An ignored cell is neither positive nor negative, and can hold anything.
    scores: Tensor
    is_positive: Tensor
    is_negative: Tensor
    # `[rows]`, in float64.
    weights: Tensor | None
    # As in a `Batch`.
    target: Tensor


def make_tiles(
    batches: Sequence[Batch], input_format: InputFormat, score_type: LikelyScoreType, tile_size: int
) -> Iterator[Tile]:
    """Each has at most `tile_size` scores, or one row."""
    max_rows = max(1, tile_size // input_format.score_columns)
    for parts in _parts_to_join(batches, max_rows):
        yield _tile_of(_join(parts), input_format, score_type)


def _parts_to_join(batches: Sequence[Batch], max_rows: int) -> Iterator[list[Batch]]:
    parts: list[Batch] = []
    room = max_rows
    for batch in batches:
        start = 0
        while start < batch.num_rows:
            if parts and (not room or _form(batch) != _form(parts[0])):
                yield parts
                parts = []
                room = max_rows
            parts.append(batch.row_range(slice(start, start + room)))
            start += parts[-1].num_rows
            room -= parts[-1].num_rows
    if parts:
        yield parts


def _form(batch: Batch) -> list[Any]:
    return [None if part is None else part.dtype for part in (batch.scores, batch.valid, batch.weights)]


def _join(parts: Sequence[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    names = [name for name in ("target", "scores", "valid", "weights") if getattr(parts[0], name) is not None]
    return Batch(**{name: torch.cat([getattr(part, name) for part in parts]) for name in names})  # type: ignore[arg-type]


def _tile_of(rows: Batch, input_format: InputFormat, score_type: LikelyScoreType) -> Tile:
    task = input_format.task
    rows = replace(rows, predicted=task.top_classes(rows.scores))
    if isinstance(score_type, str):
        scores = task.ranking_scores(rows, score_type)
    elif input_format.ranking_depends_on_score_type:
        scores = torch.where(
            score_type, task.ranking_scores(rows, "logits"), task.ranking_scores(rows, "probabilities")
        )
    else:
        scores = task.ranking_scores(rows, "logits")

    is_positive = task.positive_mask(rows.target)
    is_negative = ~is_positive
    if rows.valid is not None:
        valid = rows.valid.reshape(rows.num_rows, -1)
        is_positive = is_positive & valid
        is_negative &= valid
    return Tile(scores, is_positive, is_negative, None if rows.weights is None else rows.weights.double(), rows.target)
