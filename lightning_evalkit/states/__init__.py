"""What accumulates during an epoch. Every state merges by sum or by concatenation."""
