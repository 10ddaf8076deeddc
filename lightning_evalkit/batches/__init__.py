"""What a batch shows: its tensors, its masks, and which of its samples each row of a step came from."""
