"""The score store that ranks on the scores' own device, in torch. Only positives and counts go to the host."""
