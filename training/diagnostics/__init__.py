"""Checks of the attention kernels and the devices."""
