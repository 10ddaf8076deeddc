"""Chooses between one binary task and a multilabel one, for a vector of scores whose target comes from a matrix.

All ranks choose together at the end of the pass, because any batch of any rank may be the first to show which it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.lightning.predictions.axes.labels_or_tokens import Cells
from lightning_evalkit.messages import counted

_SAY_WHERE = 'name the whole tensors: EvalCallback(preds="<submodule>", target={key}, mask="<key>")'
_VECTOR = "The step's scores are a vector, and its target seems to be taken from batch[{key}] of shape {shape}. "
_READ_AS_LABELS = (
    f'{_VECTOR}They are read as a multilabel task. If that is right, set task="multilabel". If each score is a '
    'separate prediction, as for a token, set task="binary".'
)
_READ_AS_TOKENS = (
    f'{_VECTOR}They are read as one binary task, as for tokens. If that is right, set task="binary". If each column '
    'is a label of its own, set task="multilabel".'
)
_NOT_RESTORED = (
    f"{_VECTOR}They are read as one binary task, because it is unclear which label each belongs to. If there is only "
    f'one, set task="binary". Otherwise {_SAY_WHERE}.'
)
_BATCHES_LEFT_OUT = (
    f"{_VECTOR}They are read as a multilabel task, but in {{share}} it is unclear which label each belongs to, and "
    f'those batches do not count. If they are the scores of tokens, set task="binary". Otherwise {_SAY_WHERE}.'
)
_MASK_UNCLEAR = (
    f"{_VECTOR}The batches leave it open which mask selects that target, so some scores may count for another label. "
    f'To be sure, {_SAY_WHERE}. If they are the scores of tokens, set task="binary".'
)


@dataclass
class TaskEvidence:
    """What one rank's batches have shown."""

    # Whether the user's options say that the task is multilabel.
    is_declared: bool = False
    # Where the batch has the matrix, and its shape. None if there is none.
    path: str | None = None
    shape: tuple[int, ...] = ()
    # As `meaning_of_cells` gives them. None if no batch has shown how the step takes the matrix's cells.
    cells: Cells | None = None
    is_clear: bool = True
    has_hidden_mask: bool = False
    mask_is_unclear: bool = False
    has_guessed_mask: bool = False
    # Of this pass: the batches with any score, and those of them whose matrix was restored.
    batches: int = 0
    restored_batches: int = 0
    # Of this pass's multilabel evaluation: its format, or None if it failed.
    input_format: InputFormat | None = None
    # Whether that evaluation is of the scores behind the step's predicted labels.
    uses_scores: bool = False

    def message(self, template: str, share: str = "") -> str:
        key = self.path if str(self.path).isdigit() else f'"{self.path}"'
        return template.format(key=key, shape=self.shape, share=share)


class TaskChoice(NamedTuple):
    # Whether the multilabel evaluation takes the place of the binary one.
    is_multilabel: bool = False
    warning: str | None = None
    leaves_out_batches: bool = False


def choose_task(ranks: Sequence[TaskEvidence], allows_scores: bool) -> TaskChoice:
    """Multilabel, if some rank has seen unknown labels and none has seen tokens. Any doubt gives a warning."""
    with_matrix = [rank for rank in ranks if rank.path is not None]
    if not with_matrix:
        return TaskChoice()
    first = with_matrix[0]
    batches = sum(rank.batches for rank in ranks)
    left_out = batches - sum(rank.restored_batches for rank in ranks)
    formats = {rank.input_format for rank in ranks if rank.restored_batches}
    with_tokens = [rank for rank in ranks if rank.cells is Cells.TOKENS]
    has_labels = any(rank.cells is Cells.LABELS for rank in ranks)
    has_labels |= all(rank.cells is Cells.ALL_KNOWN for rank in with_matrix)
    is_usable = len(formats) == 1 and None not in formats and 2 * left_out <= batches
    is_usable &= allows_scores or not any(rank.uses_scores for rank in ranks)
    is_multilabel = has_labels and is_usable and not with_tokens

    warning = None
    if is_multilabel or (first.is_declared and left_out < batches):
        if left_out:
            warning = first.message(_BATCHES_LEFT_OUT, f"{left_out:,} of {counted(batches, 'batch')}")
        elif any(rank.mask_is_unclear or rank.has_guessed_mask for rank in ranks):
            warning = first.message(_MASK_UNCLEAR)
        elif not first.is_declared and not all(rank.is_clear for rank in with_matrix):
            warning = first.message(_READ_AS_LABELS)
    elif left_out and not with_tokens and (has_labels or any(rank.has_hidden_mask for rank in ranks)):
        warning = first.message(_NOT_RESTORED)
    elif has_labels or not all(rank.is_clear for rank in with_tokens or with_matrix):
        warning = first.message(_READ_AS_TOKENS)
    return TaskChoice(is_multilabel, warning, is_multilabel and left_out > 0)
