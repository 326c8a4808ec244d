"""The order of a run's stages, and the processes that carry them out."""
