"""The Evaluation tab of TensorBoard. Nothing here imports torch, Lightning or matplotlib."""
