"""Models as folders that transformers loads."""
