"""What accumulates during a pass. Ranks merge every state by a sum or by concatenation."""
