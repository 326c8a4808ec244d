"""Loading a trained model, and getting vectors, predictions and text from it."""
