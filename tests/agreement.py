"""What it means to agree with a peer."""

import numpy as np


def assert_agrees(result, values, errors, names=None):
    """Estimates within 0.02 standard errors, and errors within 2%."""
    names = names or result.names
    ours, stderr = (np.array([each[n] for n in names]) for each in (result.params, result.stderr))
    np.testing.assert_array_less(abs(ours - values), 0.02 * stderr)
    np.testing.assert_allclose(stderr, errors, 0.02)
