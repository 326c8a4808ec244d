"""From text to tokens and their marks, and the training of tokenizers."""
