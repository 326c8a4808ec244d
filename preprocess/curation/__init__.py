"""Repairing, filtering and deduplicating documents, each by a setting and each counted."""
