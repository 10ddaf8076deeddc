"""What a tensor was computed from, and which masks were applied on the way. Nothing here runs a kernel."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from lightning_evalkit.internals.operations import Operation, tensors_among

# By `Operation.name`.
_PRODUCTS = {"mul", "rmul", "imul", "multiply", "and", "rand", "iand", "logical_and", "bitwise_and"}
_DOT_PRODUCTS = {"dot", "vdot", "inner", "matmul", "einsum"}
_WEIGHTED_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_REDUCTIONS = {"sum", "mean", "nansum", "nanmean", "count_nonzero", "bincount", *_DOT_PRODUCTS}
# These use only the shape, dtype or device of their other tensors.
_OF_FIRST_ARGUMENT = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_SPLITS = {"unbind", "split", "chunk", "select", "narrow", "pack_padded_sequence"}
_MAX_TERMS = 32
_MAX_BYTES_HELD = 2**25


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor of the batch, or the output of one call of a layer."""

    shape: torch.Size
    # One of these is None. A layer is a module, the weight of a function such as `F.linear`, or a compiled function.
    path: str | None = None
    layer: Any = None


@dataclass(eq=False)
class Multiplier:
    """A tensor that no layer has computed, and that the step multiplied by or selected with."""

    # Gives its values, which broadcast to `shape`. They are zero where something is left out. None once they are freed.
    values: Callable[[], Tensor] | None
    num_bytes: int
    # Of the tensor that it was applied to.
    shape: torch.Size
    applied_to: frozenset[Source]
    # What it was computed from. Nothing, for a buffer of the module.
    sources: frozenset[Source]
    is_slice: bool
    selects: bool


# A value of the source counts in a term if none of these is zero at its place.
Multipliers = frozenset[Multiplier]


class Route(NamedTuple):
    """How a tensor depends on one source: as a sum of terms."""

    terms: frozenset[Multipliers] = frozenset([Multipliers()])
    # Whether it went through whole numbers or booleans, as an accuracy does and a loss does not.
    is_discrete: bool = False
    # Whether only a slice was taken, and whether the slice may have cut off samples or padding.
    is_slice: bool = False
    is_cut: bool = False


Routes = dict[Source, Route]


def multipliers_of(routes: Iterable[Route]) -> Multipliers:
    return Multipliers().union(*(term for route in routes for term in route.terms))


def is_reduction(operation: Operation) -> bool:
    """Whether it sums up values, as any loss does in the end."""
    result = operation.result
    is_number = isinstance(result, Tensor) and not result.ndim and result.is_floating_point()
    return is_number or operation.name in _REDUCTIONS


class RouteFinder:
    """`routes_of` gives the routes of an argument, which are empty unless it is a followed tensor."""

    def __init__(self, routes_of: Callable[[Any], Routes]) -> None:
        self._routes_of = routes_of
        self._held: WeakSet[Multiplier] = WeakSet()

    def limit_memory(self, spares_those_of_layers: bool) -> None:
        """Call this between layers. A residual connection would keep the multipliers of all its blocks alive."""
        if sum(multiplier.num_bytes for multiplier in self._held) <= _MAX_BYTES_HELD:
            return
        for multiplier in self._held:
            if not (spares_those_of_layers and any(source.layer is not None for source in multiplier.applied_to)):
                multiplier.values = None
        self._held.clear()

    def of_result(self, operation: Operation) -> Routes:
        name = operation.name
        tensors = operation.tensors
        arguments = operation.arguments
        if name.endswith("_like") or name.startswith("new"):
            return {}
        if name in _OF_FIRST_ARGUMENT:
            return self._routes_of(tensors[0])
        if len(tensors) == 2 and (name in _PRODUCTS or _is_dot_product(name, *tensors)):
            return self._product(*tensors)
        if name == "where" and len(arguments) == 3:
            # `torch.where(mask, a, b)` and `a.where(mask, b)`.
            mask, if_true = arguments[:2] if _is_boolean(arguments[0]) else arguments[1::-1]
            return self._choice(mask, if_true, arguments[2], operation.result.shape)
        if name == "masked_fill":
            return self._choice(arguments[1], arguments[2], arguments[0], operation.result.shape)
        if name == "setitem" and _is_boolean(arguments[1]):
            mask = arguments[1]
            return self._choice(mask, arguments[2], arguments[0], arguments[0].shape, is_index=True)
        if name in ("getitem", "masked_select", "index_select"):
            return self._selection(name, arguments, operation.result)
        routes = _sum(map(self._routes_of, tensors))
        weight = operation.kwargs.get("weight")
        if name in _WEIGHTED_LOSSES and weight is not None:
            return self._times(routes, [weight], lambda: weight, tensors[0].shape)
        if name in _SPLITS:
            return {source: route._replace(is_slice=True, is_cut=True) for source, route in routes.items()}
        return routes

    def _product(self, first: Tensor, second: Tensor) -> Routes:
        shape = _broadcast(first.shape, second.shape)
        of_first = self._routes_of(first)
        of_second = self._routes_of(second)
        # Aliases, because a followed tensor that is still alive at the end counts as a result of the step.
        first_values, second_values = first.detach(), second.detach()
        routes = self._times(of_first, [second], lambda: second_values, shape)
        routes |= self._times(of_second, [first], lambda: first_values, shape)
        for source in of_first.keys() & of_second.keys():
            terms = {ours | theirs for ours in of_first[source].terms for theirs in of_second[source].terms}
            routes[source] = _joined([of_first[source], of_second[source]], terms)
        return routes

    def _choice(self, mask: Tensor, if_true: Any, if_false: Any, shape: torch.Size, is_index: bool = False) -> Routes:
        def values() -> Tensor:
            return _with_trailing_axes(mask, shape) if is_index else mask

        of_true = self._routes_of(if_true)
        of_false = self._routes_of(if_false)
        routes = self._times(of_true, [mask], values, shape)
        routes |= self._times(of_false, [mask], lambda: ~values(), shape)
        for source in of_true.keys() & of_false.keys():
            routes[source] = _joined([of_true[source], of_false[source]])
        return self._routes_of(mask) | routes

    def _selection(self, name: str, arguments: list[Any], result: Tensor) -> Routes:
        tensor, index = arguments[0], arguments[-1]
        shape = tensor.shape
        if name == "index_select":
            index = (*[slice(None)] * (arguments[1] % tensor.ndim), index)
        routes = self._routes_of(tensor)
        indices = [part for part in tensors_among(index) if part.ndim]
        if not indices:
            if result.numel() == tensor.numel():
                return routes
            is_cut = _may_cut_off_rows(index)
            return {
                source: route._replace(is_slice=True, is_cut=route.is_cut or is_cut) for source, route in routes.items()
            }
        device = tensor.device

        def chosen() -> Tensor:
            if _is_boolean(index):
                return index if name == "masked_select" else _with_trailing_axes(index, shape)
            is_chosen = torch.zeros(shape, dtype=torch.bool, device=device)
            is_chosen[index] = is_chosen.new_ones(())
            return is_chosen

        return _sum(map(self._routes_of, indices)) | self._times(routes, indices, chosen, shape, selects=True)

    def _times(
        self,
        routes: Routes,
        tensors: list[Tensor],
        values: Callable[[], Tensor],
        shape: torch.Size,
        selects: bool = False,
    ) -> Routes:
        """`routes` with a further multiplier, whose `values` are made from `tensors`."""
        own = _sum(map(self._routes_of, tensors))
        is_learned = any(source.layer is not None for source in own) or any(part.requires_grad for part in tensors)
        if is_learned or not routes or not tensors[0].ndim:
            return dict(routes)
        is_slice = any(route.is_slice for route in own.values())
        num_bytes = sum(part.nbytes for part in tensors)
        multiplier = Multiplier(values, num_bytes, shape, frozenset(routes), frozenset(own), is_slice, selects)
        self._held.add(multiplier)
        return {
            source: route._replace(terms=frozenset(term | {multiplier} for term in route.terms))
            for source, route in routes.items()
        }


def _sum(parts: Iterable[Routes]) -> Routes:
    routes: Routes = {}
    for part in parts:
        for source, route in part.items():
            routes[source] = _joined([routes[source], route]) if source in routes else route
    return routes


def _joined(routes: list[Route], terms: set[Multipliers] | None = None) -> Route:
    terms = terms or {term for route in routes for term in route.terms}
    if len(terms) > _MAX_TERMS:
        terms = {Multipliers.intersection(*terms)}
    return Route(
        frozenset(terms),
        is_discrete=all(route.is_discrete for route in routes),
        is_slice=all(route.is_slice for route in routes),
        is_cut=all(route.is_cut for route in routes),
    )


def _is_dot_product(name: str, first: Tensor, second: Tensor) -> bool:
    return name in _DOT_PRODUCTS and first.shape == second.shape and (name != "matmul" or first.ndim == 1)


def _may_cut_off_rows(index: Any) -> bool:
    """As `losses[i]` and `losses[:, :length]` may, and `scores[:, 1:]` does not."""
    parts = index if isinstance(index, tuple) else (index,)
    ends = [part.stop for part in parts if isinstance(part, slice) and part.stop is not None]
    return isinstance(parts[0], int | Tensor) or any(isinstance(end, Tensor) or end > 0 for end in ends)


def _broadcast(first: torch.Size, second: torch.Size) -> torch.Size:
    """`torch.broadcast_shapes` is slow, and imports much on its first call."""
    padded = [(1,) * (len(other) - len(shape)) + tuple(shape) for shape, other in ((first, second), (second, first))]
    return torch.Size(map(max, *padded))


def _is_boolean(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool


def _with_trailing_axes(mask: Tensor, shape: torch.Size) -> Tensor:
    """An index lines up with the first axes, where a factor lines up with the last."""
    return mask.reshape(*mask.shape, *[1] * (len(shape) - mask.ndim))
