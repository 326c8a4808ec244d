"""`maskwright plan`."""
