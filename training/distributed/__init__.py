"""Process groups, the parallel layout, and DeepSpeed's ZeRO."""
