"""Figures of reports for a paper, drawn with matplotlib. Start at `figures.py`.

`kinds/` works out what each kind of figure shows, as plain data, and `drawing/` draws that data.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        "Plots need matplotlib, which could not be imported. Install it with: pip install 'lightning-evalkit[plot]'"
    ) from error
