"""Labelled data for fine-tuning: its records, and the examples that are made of them."""
