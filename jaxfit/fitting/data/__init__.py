"""The measurements: reading them, deciding which points count, and keeping them."""
