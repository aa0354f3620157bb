"""Traced programs run on NumPy, which answers at once where XLA would compile for a second.

`translate` turns a jaxpr into straight-line Python. The other files give NumPy's form of each
family of operations, and `rules` says what such a rule looks like.
"""
