"""Checkpoints by parameter name, in fp32, which any number of processes and any ZeRO stage can load."""
