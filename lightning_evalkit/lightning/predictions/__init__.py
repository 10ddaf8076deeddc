"""Where a step's predictions come from: `extract`, what it returned, or its loss. Start reading at `source.py`."""
