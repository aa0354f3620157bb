import numpy as np
import pytest
from scipy import stats

import jaxfit as jf

RNG = np.random.default_rng(0)
X = np.arange(10.0)
Y = 5 - 2 * X + RNG.normal(0, 1, (2, 10))
DOSE = np.r_[0, np.geomspace(0.01, 1000, 11)].repeat(2)
HILL = "top*x^n/(k^n + x^n)"


def fieller(y, reading, level, replicates=1):
    """The roots of (reading − ȳ − b·d)² = t²s²(1/m + 1/n + d²/Sxx), where d = x − x̄."""
    (b, _), (rss,), *_ = np.polyfit(X, y, 1, full=True)
    q, gap = stats.t.ppf((1 + level) / 2, 8) ** 2 * rss / 8, reading - y.mean()
    terms = [b**2 - q / (10 * X.var()), -2 * b * gap, gap**2 - q * (1 / replicates + 0.1)]
    return X.mean() + np.r_[gap / b, np.sort(np.roots(terms))]


def test_a_line_has_the_exact_interval_within_and_beyond_its_standards():
    result, readings = jf.fit("a*x + b", X, Y[0]), [-3.0, 40, -100]
    expected = np.transpose([fieller(Y[0], each, 0.9) for each in readings])
    np.testing.assert_allclose(result.invert(readings, 0.9), expected, 1e-8)
    assert result.invert(-3, weights=3) == pytest.approx(fieller(Y[0], -3, 0.95, 3))
    batch = jf.fit_batch("a*x + b", X, Y)
    np.testing.assert_allclose(batch.invert(1.0), np.transpose([fieller(y, 1, 0.95) for y in Y]))
    assert batch.invert([[1.0], [2]]).low[1, 0] == pytest.approx(fieller(Y[1], 2, 0.95)[1])


def test_a_plateau_opens_a_side_and_a_blank_reaches_zero():
    y = 2 * DOSE**1.3 / (1 + DOSE**1.3) + RNG.normal(0, 0.03, DOSE.size)
    result = jf.fit(HILL, DOSE, y, {"top": 2, "k": 1, "n": 1})
    readings = np.array([0.02, 1, result.params["top"] - 0.02, 3, np.nan])
    with pytest.warns(jf.FitWarning, match="no one x for 1 of"):
        x, low, high = result.invert(readings)
    np.testing.assert_allclose(result.predict(x[:3]), readings[:3])
    assert low[0] == pytest.approx(0, abs=1e-9) and high[2] == np.inf and np.isnan(x[3:]).all()
    edges = result.band([low[1], high[1]], kind="prediction")
    assert (edges[1][0], edges[0][1]) == pytest.approx((1, 1))


@pytest.mark.thorough
def test_the_interval_covers_the_unknown():
    y = 2 * DOSE / (1 + DOSE) + RNG.normal(0, 0.05, (2000, DOSE.size))
    batch = jf.fit_batch(HILL, DOSE, y, {"top": 2, "k": 1, "n": 1})
    _, low, high = batch.invert(1.5 + RNG.normal(0, 0.05, (2000, 1)))
    assert 0.935 < np.mean((low < 3) & (high > 3)) < 0.965


def test_what_cannot_be_inverted_is_refused():
    with pytest.raises(ValueError, match="more than one x"):
        jf.fit("a*(x - 4)^2", X, (X - 4) ** 2 + Y[0] / 99).invert(4)
    with pytest.raises(ValueError, match="one x"):
        jf.fit("a*u + b*v", {"u": X, "v": X**2}, Y[0]).invert(4)
    with pytest.raises(ValueError, match="give sigma"):
        jf.fit("a*x + b", X, Y[0], sigma=1 + X).invert(0)
