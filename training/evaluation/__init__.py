"""Scoring a model: held-out loss, task metrics and linear probes."""
