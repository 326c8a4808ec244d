"""The run folder, with its journal, metrics and events."""
