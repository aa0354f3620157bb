import jax
import numpy as np
import pytest
from scipy.optimize import Bounds

import jaxfit as jf
from jaxfit.solve.arguments import start_and_bounds

INF = np.inf


@pytest.mark.parametrize(
    ("bounds", "lower", "upper"),
    [
        (Bounds([0, 2], [1, 10]), [0, 2], [1, 10]),
        (Bounds(0), [0, 0], [INF, INF]),
        (([0, 1], [2, 10]), [0, 1], [2, 10]),
        ((np.zeros(2), np.array([0, 1])), [0, 0], [0, 1]),
        (((0, 0), (1, 5)), [0, 0], [1, 5]),
        ([(0, 0), (1, 1)], [0, 0], [1, 1]),
        ([(0, 1), (0, 1)], [0, 0], [1, 1]),
        ([(0, None), (0, None)], [0, 0], [INF, INF]),
        ([(0, 10), (2, 3)], [0, 2], [10, 3]),
        ([(0, 1), (1, 2)], [0, 1], [1, 2]),
        ([(0, 1), (None, 2), (3, None)], [0, -INF, 3], [1, 2, INF]),
        (np.array([[0, 1], [2, 3], [4, 5]]), [0, 2, 4], [1, 3, 5]),
        ([(0, 1)], [0], [1]),
    ],
)
def test_each_form_has_one_reading(bounds, lower, upper):
    for start in np.ones(len(lower)), [1.0] * len(lower):
        np.testing.assert_array_equal(start_and_bounds(start, bounds)[1], [lower, upper])


@pytest.mark.parametrize(
    "bounds",
    [[(0, 1), (2, 10)], ((0, 1), (2, 10)), np.array([[0, 1], [2, 10]]), ((0, None), (0, None))],
)
def test_two_readings_are_refused(bounds):
    for solve in jf.minimize, jf.least_squares, jf.uncertainty.covariance:
        with pytest.raises(ValueError, match=r"could be .* scipy.optimize.Bounds"):
            solve(np.sum, np.ones(2), bounds=bounds)


def test_traced_pairs_are_read_unless_there_are_two():
    @jax.jit
    def upper(start, high):
        return start_and_bounds(start, [(0, high)] * len(start))[1][1]

    np.testing.assert_array_equal(upper(np.ones(3), 4.0), [4, 4, 4])
    with pytest.raises(ValueError, match="could be"):
        upper(np.ones(2), 4.0)


def test_flat_bounds_follow_the_order_of_a_pytree():
    start, bounds = {"a": np.ones(2), "b": 1.0}, Bounds([0, 2, 0], [1, 10, 1.25])
    end = jf.least_squares(lambda p: [p["a"] - 1.5, p["b"] - 1.5], start, bounds=bounds)
    assert end.success and [*end.x["a"], end.x["b"]] == [1, 2, 1.25]
    with pytest.raises(ValueError, match="2 entries, but x0 has 3"):
        start_and_bounds(start, Bounds([0, 0], [1, 1]))
