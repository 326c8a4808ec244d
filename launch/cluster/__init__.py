"""Schedulers, nodes, and the supervision of processes on them."""
