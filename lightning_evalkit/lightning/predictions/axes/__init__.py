"""Gives predictions back the axes that a step removed. Start reading at `restore_batch_dim.py`."""
