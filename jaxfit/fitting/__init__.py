"""The front door: named parameters, checked input, NumPy results."""
