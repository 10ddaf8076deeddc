"""Evaluation on several processes: the collectives, the sync, and whether the ranks covered the dataset."""
