"""Twenty textbook experiments. `docs/gallery.md` shows them.

Each script has `run(figure, rng)`, which draws on the figure and returns its finding and its
figures of merit. Its keyword-only arguments are its settings, such as the noise, the sizes and the
penalties, and each becomes an option of the command line.
"""
