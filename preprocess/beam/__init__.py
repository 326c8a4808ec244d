"""The Beam graph, its runners, and the shuffle between tasks."""
