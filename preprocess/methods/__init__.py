"""The stages that belong to one family of methods."""
