"""The command line, the order of stages, and the processes that run them."""
