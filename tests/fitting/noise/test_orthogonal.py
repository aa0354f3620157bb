import numpy as np
import odrpack
import pytest
from agreement import assert_agrees

import jaxfit as jf

# Pearson's points (1901), with York's weights (1966).
X = np.array([0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4])
Y = np.array([5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5])
WX = np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1])
WY = np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500])
TIGHT = {"sstol": 1e-14, "partol": 1e-14, "maxit": 500, "diff_scheme": "central"}


def test_pearson_and_york(each_mode):
    relative = jf.fit("a + b*x", X, Y, weights=WY, sigma_x=WX**-0.5)
    assert (relative.params["b"], relative.stderr["b"]) == pytest.approx((-0.48053, 0.07062), 1e-4)
    known = jf.fit("a + b*x", X, Y, sigma=WY**-0.5, sigma_x=WX**-0.5)
    assert (known.rss, known.stderr["b"]) == pytest.approx((11.8664, 0.05799), 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_bent_curve_agrees_with_odrpack(seed):
    rng, true = np.random.default_rng(seed), np.linspace(0.3, 6, 40)
    x, y = rng.normal(true, 0.15), rng.normal(3 * np.sin(1.2 * true), 0.1)
    result = jf.fit("a*sin(w*x)", x, y, sigma=0.1, sigma_x=0.15)
    peer = odrpack.odr_fit(
        lambda x, p: p[0] * np.sin(p[1] * x),
        x,
        y,
        [3, 1.2],
        weight_x=0.15**-2,
        weight_y=100,
        **TIGHT,
    )
    assert_agrees(result, peer.beta, np.sqrt(peer.cov_beta.diagonal()))
    assert result.rss == pytest.approx(peer.sum_square, 1e-6)


def test_one_of_two_variables_may_be_exact():
    rng = np.random.default_rng(0)
    u, v = rng.uniform(1, 3, (2, 30))
    x, y = {"u": rng.normal(u, 0.1), "v": v}, rng.normal(2 * u**2 - v, 0.2)
    result = jf.fit("a*u**2 + b*v", x, y, sigma=0.2, sigma_x={"u": 0.1})
    peer = odrpack.odr_fit(
        lambda u, p: p[0] * u**2 + p[1] * v, x["u"], y, [2, -1], weight_x=100, weight_y=25, **TIGHT
    )
    assert_agrees(result, peer.beta, np.sqrt(peer.cov_beta.diagonal()))


def test_exchanging_the_axes_gives_the_same_line():
    forward = jf.fit("a + b*x", X, Y, sigma=WY**-0.5, sigma_x=WX**-0.5)
    back = jf.fit("(x - a)/b", Y, X, sigma=WX**-0.5, sigma_x=WY**-0.5)
    assert back.params == pytest.approx(forward.params, 1e-6)
    assert back.stderr == pytest.approx(forward.stderr, 1e-4)


def test_without_errors_in_x_it_is_least_squares():
    plain = jf.fit("a + b*x", X, Y, sigma=0.3)
    assert jf.fit("a + b*x", X, Y, sigma=0.3, sigma_x=0).params == pytest.approx(plain.params)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"sigma": None}, "give sigma"),
        ({"sigma_x": -1}, "negative"),
        ({"sigma_x": [1, 2]}, "a value for each point"),
        ({"sigma_x": np.r_[np.nan, np.ones(9)]}, "sigma_x has NaN"),
        ({"model": lambda x, a: a * np.cumsum(x)}, "only on that point's x"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        jf.fit(**{"model": "a*x", "x": X, "y": Y, "sigma": 1, "sigma_x": 1, **change})


def test_a_frame_of_errors_goes_with_a_frame_of_variables():
    pandas = pytest.importorskip("pandas")
    x = pandas.DataFrame(np.random.default_rng(0).uniform(1, 2, (12, 2)), columns=["u", "v"])
    options = {"y": x.u + np.sin(x.v), "p0": [1, 1], "sigma": 0.1}
    framed = jf.fit("a*u + b*v", x, sigma_x=x / 10, **options)
    named = jf.fit("a*u + b*v", x, sigma_x={"u": x.u / 10, "v": x.v / 10}, **options)
    assert framed.stderr == named.stderr
