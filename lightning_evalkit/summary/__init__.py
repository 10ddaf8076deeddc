"""The results table of several models, each with one report, several seeds or k folds."""

from lightning_evalkit.summary.build import summarize
from lightning_evalkit.summary.result import Summary

__all__ = ["Summary", "summarize"]
