"""The one layer from bytes to records, for corpora, task files and side files alike."""
