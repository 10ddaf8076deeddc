"""Shapes for which the CPU has a quicker way give what the plain NumPy call gives."""

import numpy as np
import pytest

from lightning_evalkit import arrays
from lightning_evalkit.states.cpu_store import blocks


@pytest.mark.parametrize("columns", [1, 2, 19, 31])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_argmax_of_many_narrow_rows(columns, order):
    values = np.array([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], np.float32)
    shares = [0.4, 0.3, 0.1, 0.1, 0.05, 0.03, 0.02]
    scores = np.random.default_rng(0).choice(values, (9000, columns), p=shares).copy(order)
    np.testing.assert_array_equal(arrays.argmax(scores), scores.argmax(1), strict=True)


def test_rows_whose_length_is_a_multiple_of_a_kibibyte():
    scores = np.random.default_rng(0).random((300, 768), np.float32)
    transposed = np.zeros((768, 300), np.float32)
    blocks._transpose(scores, out=transposed)
    np.testing.assert_array_equal(transposed, scores.T)
