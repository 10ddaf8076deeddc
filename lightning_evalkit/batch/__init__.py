"""From what a model returns to one checked shape."""
