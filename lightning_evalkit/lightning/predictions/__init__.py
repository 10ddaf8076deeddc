"""Where a step's predictions come from: its result, its losses or its metrics. Start reading at `source.py`."""
