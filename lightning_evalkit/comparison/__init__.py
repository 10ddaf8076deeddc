"""What is done with saved predictions: pooling them, and comparing two models."""
