"""Numerical derivatives against exact ones, in any units and with any noise."""

import numpy as np
import pytest

from jaxfit.backend.tracing.differences import EPSILON, Slope, jacobian, roughness, slope

X, OPEN = np.linspace(-3, 3, 30), (np.inf, np.inf)


@pytest.mark.parametrize("seed", range(20))
def test_the_position_of_a_peak_of_any_width_anywhere(seed):
    rng = np.random.default_rng(seed)
    width = 10 ** rng.uniform(-9, 9)
    centre = width * rng.choice([0, 1, -1]) * 10 ** rng.uniform(-1, 6)
    x = centre + width * X

    def line(offset):
        return np.exp(-(((x - (centre + offset)) / width) ** 2) / 2)

    exact = (x - centre) / width**2 * line(0)
    found = slope(line, line(0), centre, OPEN, EPSILON).values
    np.testing.assert_allclose(found, exact, atol=1e-6 / width)


@pytest.mark.parametrize("level", [1e-12, 1e-9, 1e-6])
def test_noise_is_measured_and_sets_the_step(level):
    rng = np.random.default_rng(0)

    def line(offset):
        return np.exp((1 + offset) * X) * (1 + rng.normal(0, level, X.size))

    noise = roughness(line, line(0)).local
    found, exact = slope(line, line(0), 1.0, OPEN, noise), X * np.exp(X)
    error = np.linalg.norm(found.values - exact) / np.linalg.norm(exact)
    assert level / 3 < noise < 3 * level and error < 3 * found.error < 30 * level ** (2 / 3)


def test_one_side_serves_at_a_bound_or_the_edge_of_the_domain():
    def line(offset):
        return np.exp((1 + offset) * X) if offset >= 0 else X * np.nan

    for room in (0, np.inf), OPEN:
        found = slope(line, line(0), 1.0, room, EPSILON).values
        np.testing.assert_allclose(found, X * np.exp(X), rtol=1e-8)


def test_only_what_is_within_the_errors_is_made_dependent():
    rows = np.array([X, 1e6 * (X + 1e-7 * np.cos(9 * X)), np.ones(30)])
    kept, merged = (jacobian([Slope(row, error) for row in rows]) for error in (1e-10, 1e-7))
    np.testing.assert_array_equal(kept, rows)
    np.testing.assert_allclose(merged[1], 1e6 * merged[0], rtol=1e-7)
    assert np.linalg.matrix_rank(merged / [[1], [1e6], [1]]) == 2
    np.testing.assert_allclose(merged[2], 1)
