"""Counting words and their co-occurrences."""
