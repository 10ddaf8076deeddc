"""The score store that sorts in NumPy. It also takes the scores that a device cannot rank."""
