"""What training would cost, worked out without doing it."""
