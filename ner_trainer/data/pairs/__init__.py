"""Reading pairs of texts."""
