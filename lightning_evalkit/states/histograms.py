"""Ranking scores in a bounded number of bins.

A bin holds the scores that share their leading bits. So no range has to be known, and a coarser histogram's bins are
unions of a finer one's: any two add up. Each class drops as few bits as its limit of bins allows, so the result does
not depend on the order of the scores, nor on the device. Only bins that hold a score take up room.
"""

from __future__ import annotations

from typing import NamedTuple

from lightning_evalkit.arrays import Array

# The code of a place that holds no bin or score. It sorts after all others.
NO_SCORE = (2**31 - 1) << 32


def bins_per_class(num_classes: int) -> int:
    return min(max(2**22 // num_classes, 256), 2**15)


class Histograms(NamedTuple):
    """One for each class, in NumPy or on a device. They are never changed, only replaced."""

    # `[classes, bins]`: the ascending lower edges as codes (see `sorted_scores.to_codes`), and then `NO_SCORE`.
    edges: Array
    # `[2, classes, bins]`: the weight of the negatives, and that of the positives.
    weights: Array
    # `[classes]`: in how many last bits the codes of a bin can differ.
    dropped_bits: Array

    def of_classes(self, classes: slice) -> Histograms:
        return Histograms(self.edges[classes], self.weights[:, classes], self.dropped_bits[classes])
