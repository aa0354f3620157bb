"""Loops that run any solver. They know the protocol and no particular method."""
