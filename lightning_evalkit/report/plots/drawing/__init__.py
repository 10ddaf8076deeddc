"""Draws the charts of `charts.py` with matplotlib. Nothing here knows reports."""
