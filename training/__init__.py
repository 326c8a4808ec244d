"""Batches, models, the DeepSpeed loop, checkpoints and export."""
