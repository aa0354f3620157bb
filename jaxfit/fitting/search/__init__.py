"""Finding starting values."""
