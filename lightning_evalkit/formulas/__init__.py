"""Pure NumPy functions from merged states to numbers. Leading axes are thresholds or bootstrap replicates.

0/0 gives NaN here; the caller silences NumPy's warning and decides what it means.
"""
