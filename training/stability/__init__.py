"""Loss spikes, and rolling back from a divergence."""
