"""What `verify` checks: that the shards are as the manifest lists them, and their examples as the recipe says."""
