"""The Evaluation tab of TensorBoard: its record in the event files, and the plugin that serves it.

The view itself is in `report/view/`. Nothing here imports torch, Lightning or matplotlib.
"""
