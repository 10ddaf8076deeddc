"""Precision, recall and F1 of whole entities."""

from lightning_evalkit.metrics.base import Metric


class EntityPrecision(Metric):
    name = "entity_precision"


class EntityRecall(Metric):
    name = "entity_recall"


class EntityF1(Metric):
    name = "entity_f1"
