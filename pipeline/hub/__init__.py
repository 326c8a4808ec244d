"""Finding and reading transformers checkpoints, without torch."""
