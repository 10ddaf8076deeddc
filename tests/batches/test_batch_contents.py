"""The tensors and masks that a batch shows."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

from lightning_evalkit.batches.contents import named_tensors
from lightning_evalkit.batches.masks import masks_in

X = torch.zeros(2, 3)
Y = torch.ones(2)
NAN = float("nan")


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Graph:
    """Keeps its tensors as torch_geometric's Batch does."""

    def __init__(self):
        self._store = UserDict(x=X, y=Y)
        self._slice_dict = {"x": torch.arange(3), "y": torch.arange(3)}

    def __getattr__(self, name):
        if name not in self._store:
            raise AttributeError(name)
        return self._store[name]


@pytest.mark.parametrize(
    ("batch", "paths"),
    [
        ([X, Y, ["a", "b"]], ["0", "1"]),
        (UserDict(x=X, more={"y": Y}), ["x", "more.y"]),
        (namedtuple("Named", "x y")(X, Y), ["x", "y"]),
        (Pair(X, Y), ["x", "y"]),
        (Graph(), ["x", "y"]),
        ({"graph": Graph(), "model": torch.nn.Linear(1, 1), "sparse": X.to_sparse()}, ["graph.x", "graph.y"]),
    ],
)
def test_tensors_have_the_path_that_a_user_would_write(batch, paths):
    found = dict(named_tensors(batch))
    assert list(found) == paths
    assert found[paths[0]] is X
    assert found[paths[1]] is Y


KNOWN = torch.tensor([[True, True, False], [True, False, False]])


@pytest.mark.parametrize(
    ("tensor", "description"),
    [
        (KNOWN, '"m"'),
        (KNOWN.float()[:, None], '"m"'),
        (~KNOWN, 'the negation of "m"'),
        (torch.tensor([[0, 1, NAN], [1, NAN, NAN]]), '"m" where it is not NaN'),
        (torch.tensor([[0, 1, -1], [1, -2, -1]]), '"m" >= 0'),
        (torch.tensor([[0, 1, 255], [1, 255, 255]], dtype=torch.uint8), '"m" != 255'),
        (torch.tensor([2, 1]), 'the lengths in "m"'),
    ],
)
def test_masks(tensor, description):
    masks = dict(masks_in({"x": torch.randn(2, 4), "m": tensor}, (2, 3)))
    assert torch.equal(masks[description], KNOWN)
    assert all(mask.shape == (2, 3) and mask.dtype == torch.bool for mask in masks.values())
