"""For a step that has both predictions and a loss. Start reading at `returned_and_loss.py`."""
