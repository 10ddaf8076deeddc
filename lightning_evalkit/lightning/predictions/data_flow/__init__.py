"""Follows a step from its batch and its layers to the numbers that it computes. Start reading at `step_flow.py`."""
