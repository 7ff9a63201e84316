"""A file's tags or offsets, as entities."""
