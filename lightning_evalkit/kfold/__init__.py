"""k-fold cross-validation: splitting, running, resuming and pooling."""
