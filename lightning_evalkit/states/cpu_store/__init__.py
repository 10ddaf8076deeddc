"""The score store that sorts in NumPy. It also serves other devices, by copying their scores to the CPU."""
