"""From what a model returns to one checked batch: shapes, labels, masks and thresholds."""
