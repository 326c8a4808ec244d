"""Models as folders that transformers loads, or as word vectors."""
