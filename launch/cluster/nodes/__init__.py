"""The machines of a running job, and how the launcher starts processes on them."""
