"""The model of contrastive training."""
