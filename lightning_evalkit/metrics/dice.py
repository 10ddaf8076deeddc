"""The Dice coefficient of each image."""

from lightning_evalkit.metrics.base import Metric


class Dice(Metric):
    name = "dice"
