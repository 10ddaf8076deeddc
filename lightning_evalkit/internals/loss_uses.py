"""Follows an unreduced loss through the rest of the step, to see which of its values the step multiplies by zero.

Nothing here reads a value, so nothing waits for the device.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.internals.followed_tensors import Follower
from lightning_evalkit.internals.operations import Operation
from lightning_evalkit.internals.tensors import plain

# By `Operation.name`.
_PRODUCTS = {"mul", "rmul", "imul", "multiply"}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_REDUCTIONS = {"sum", "mean", "nansum", "nanmean"}
# These take all values out of torch, so all count.
_READS = {"tolist", "numpy", "array"}
_RANKINGS = {"sort", "argsort", "topk", "argmax", "max"}
_ELEMENTWISE = {
    *("div", "truediv", "itruediv", "rdiv", "true_divide", "neg", "exp", "expm1", "log", "log1p", "pow", "ipow"),
    *("sqrt", "square", "abs", "clamp", "clip", "clamp_min", "clamp_max", "sigmoid", "nan_to_num"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "clone", "detach", "contiguous"),
    *("gt", "ge", "lt", "le", "invert"),
}

# One term of the step's total loss: the positions in `LossUses.factors` of what it was multiplied by.
Term = frozenset[int]


class Factor(NamedTuple):
    """A tensor that the loss was multiplied by or selected with."""

    # Where it is not zero, in the shape that the step gave it.
    nonzero: Tensor
    # The same, for each value of the loss.
    kept: Tensor
    # The step's own tensor.
    values: Tensor
    # Whether it is one vector for all samples, as the weights of the labels are.
    is_shared: bool = False


class _Derived(NamedTuple):
    """What is known of a tensor that was computed from the loss."""

    uses: "LossUses"
    terms: frozenset[Term]
    # Brings a tensor of this one's shape to the shape of the loss.
    to_loss_shape: Callable[[Tensor], Tensor]


class LossUses:
    """What a step did with the values of one loss, which has this shape before its reduction."""

    def __init__(self, shape: torch.Size, was_lost: bool = False) -> None:
        self.shape = shape
        self.factors: list[Factor] = []
        # The terms that were reduced to a number. A value counts in a term if none of its factors is zero there.
        self.terms: set[Term] = set()
        # Whether the loss went through an operation that is not followed.
        self.was_lost = was_lost
        # Whether the step has ranked the values, after which an index picks hard examples.
        self.was_ranked = False
        self._start_id: int | None = None
        self._on_close = ExitStack()

    @classmethod
    def of_several(cls, parts: list["LossUses | None"]) -> "LossUses | None":
        """The uses of equal losses as those of one. None stands for a loss that was reduced at once."""
        followed = [part for part in parts if part is not None]
        if len(parts) == 1 or not followed:
            return parts[0]
        joined = cls(followed[0].shape, any(part.was_lost for part in followed))
        if len(followed) < len(parts):
            joined.terms.add(Term())
        for part in followed:
            joined.terms |= {Term(len(joined.factors) + position for position in term) for term in part.terms}
            joined.factors += part.factors
        return joined

    def follow(self, loss: Tensor, weight: Tensor | None) -> None:
        """Start at the result of the loss function, which has already multiplied it by `weight`."""
        start = _Derived(self, frozenset([Term()]), lambda values: values)
        if weight is not None:
            start = _times(start, weight, self.shape)
        if loss.shape != self.shape or not loss.ndim:
            self.terms |= start.terms
        elif _follower.follow(loss, start):
            self._start_id = id(loss)
            self._on_close.enter_context(_follower.watching())

    @staticmethod
    def starting_at(loss: Tensor) -> "LossUses | None":
        """Those of a loss that is followed already."""
        derived = _follower.get(loss)
        return derived.uses if derived is not None and derived.uses._start_id == id(loss) else None

    def close(self) -> None:
        """End the following."""
        if self._start_id is None:
            return
        self._start_id = None
        self._on_close.close()
        for kept in _follower.release_all(lambda derived: derived.uses is self):
            # What the step returns or stores is a result too. A tensor with a gradient may live on in the graph only.
            if kept.is_floating_point and not kept.requires_grad:
                self.was_lost |= not self.terms
                self.terms |= kept.note.terms


def _observe(operation: Operation) -> None:
    followed = [tensor for tensor in operation.tensors if tensor in _follower]
    if operation.is_hidden:
        for tensor in followed:
            _follower[tensor].uses.was_lost = True
        return
    derived = _derive(operation.name, operation.args, operation.kwargs, operation.result, followed)
    changed = operation.args[0] if operation.result is None else operation.result
    if derived is not None:
        _follower.follow(changed, derived)


_follower = Follower(_observe)


def _derive(name: str, args: Any, kwargs: Any, result: Any, followed: list[Tensor]) -> _Derived | None:
    """What is known of an operation's result, or None if it is not followed further."""
    if name == "setitem":
        result = args[0]
    if name in _READS:
        result = followed[0].new_empty(())
        name = "sum"
    if not isinstance(result, Tensor | tuple) or isinstance(result, torch.Size) or name.endswith("_like"):
        return None
    values = [tensor for tensor in followed if tensor.is_floating_point()]
    source = (values or followed)[0]
    derived: _Derived = _follower[source]
    arguments = [*args, *kwargs.values()]
    if isinstance(result, Tensor) and all(_follower[tensor].uses is derived.uses for tensor in followed):
        if name in _REDUCTIONS:
            return _reduce(derived, name, source, arguments, kwargs, result)
        if name in _RESHAPES:
            shape = source.shape
            return derived._replace(to_loss_shape=lambda mask: derived.to_loss_shape(mask.reshape(shape)))
        if name in ("getitem", "masked_select") and _is_mask(arguments[1]) and arguments[0] is source:
            selected = _times(derived, _with_trailing_axes(arguments[1], source), source.shape)
            derived.uses.terms |= selected.terms
            return None
        if name == "getitem" and arguments[0] is source and not derived.uses.was_ranked:
            chosen = torch.zeros_like(source, dtype=torch.bool)
            chosen[arguments[1]] = True
            derived.uses.terms |= _times(derived, chosen, source.shape).terms
        elif result.shape == source.shape and (combined := _combine(derived, name, source, arguments)):
            return combined
    for tensor in values:
        _follower[tensor].uses.was_lost = True
        _follower[tensor].uses.was_ranked |= name in _RANKINGS
    return None


def _combine(derived: _Derived, name: str, source: Tensor, arguments: list[Any]) -> _Derived | None:
    """For an operation whose result has the shape of `source`."""
    others = [value for value in arguments if isinstance(value, Tensor) and value is not source]
    other = _follower.get(others[0]) if others else None
    if name in _PRODUCTS and other is not None:
        return derived._replace(terms=frozenset(ours | theirs for ours in derived.terms for theirs in other.terms))
    if name in _PRODUCTS and others:
        return _times(derived, others[0], source.shape)
    if name in _SUMS and other is not None:
        return derived._replace(terms=derived.terms | other.terms)
    if name in _PRODUCTS | _SUMS | _ELEMENTWISE:
        return derived
    if name in ("masked_fill", "setitem") and _is_mask(arguments[1]) and arguments[0] is source:
        mask = arguments[1] if name == "masked_fill" else _with_trailing_axes(arguments[1], source)
        return derived if arguments[1] in _follower else _times(derived, ~mask, source.shape)
    if name == "where" and len(arguments) == 3:
        # `torch.where(mask, a, b)` and `a.where(mask, b)`.
        mask, if_true = arguments[:2] if _is_mask(arguments[0]) else arguments[1::-1]
        choices = [_follower[value].terms for value in (if_true, arguments[2]) if value in _follower]
        if len(choices) != 1 or mask in _follower:
            return derived._replace(terms=derived.terms.union(*choices))
        return _times(derived, mask if if_true is source else ~mask, source.shape)
    return None


def _reduce(
    derived: _Derived, name: str, source: Tensor, arguments: list[Any], kwargs: Any, result: Tensor
) -> _Derived | None:
    if not source.is_floating_point():
        return None
    if name.startswith("nan"):
        derived = _times(derived, ~source.isnan(), source.shape)
    if not result.ndim:
        derived.uses.terms |= derived.terms
        return None
    axes = kwargs.get("dim", kwargs.get("axis", arguments[1]))
    axes = [axis % source.ndim for axis in ([axes] if isinstance(axes, int) else axes)]
    shape = source.shape
    kept_shape = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return derived._replace(to_loss_shape=lambda mask: derived.to_loss_shape(mask.reshape(kept_shape).expand(shape)))


def _times(derived: _Derived, factor: Tensor, shape: torch.Size) -> _Derived:
    """Record a factor of a tensor of this shape."""
    # What was computed from the loss itself picks hard examples, and does not say which labels are known.
    if factor in _follower or not factor.ndim:
        return derived
    factors = derived.uses.factors
    values = plain(factor)
    nonzero = values != 0
    kept = derived.to_loss_shape(nonzero.expand(shape))
    same_for_all_samples = nonzero.ndim < len(shape) or (len(kept) > 1 and kept.stride(0) == 0)
    is_vector = nonzero.numel() == max(nonzero.shape)
    factors.append(Factor(nonzero, kept, values, is_shared=same_for_all_samples and is_vector))
    return derived._replace(terms=frozenset(term | {len(factors) - 1} for term in derived.terms))


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool


def _with_trailing_axes(mask: Tensor, tensor: Tensor) -> Tensor:
    """An index lines up with the first axes, where a factor lines up with the last."""
    return mask if mask.ndim >= tensor.ndim else mask.reshape(*mask.shape, *[1] * (tensor.ndim - mask.ndim))
