"""Commands. Only this layer touches files."""
