"""Which attempts a fit gets, and in what order. Nothing here knows how they are run."""
