"""Nineteen textbook experiments. `docs/gallery.md` shows them.

Each script has `run(figure, rng)`, which draws on the figure and returns its finding and its
figures of merit. One that fits an ensemble also takes the number of `datasets`.
"""
