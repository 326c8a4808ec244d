"""Paths, object storage, the cache, and files that are written atomically."""
