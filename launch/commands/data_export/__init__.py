"""`maskwright export --data`: filled-in examples as Parquet, for other trainers."""
