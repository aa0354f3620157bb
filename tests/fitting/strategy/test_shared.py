import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jaxfit as jf

DECAY, NAMES = "a*exp(-k*x) + c", ("a", "k", "c")
X, ROWS = np.linspace(0, 5, 24), 6
START = {"a": 20.0, "k": 0.5, "c": 3.0}


def decay(a, k, c, x=X):
    return a * np.exp(-k * x) + c


def simulate(seed=0, rows=ROWS):
    rng = np.random.default_rng(seed)
    truth = decay(rng.uniform(10, 60, (rows, 1)), 0.9, rng.uniform(2, 4, (rows, 1)))
    return truth + rng.normal(0, 0.5, truth.shape)


def dense(y, shared=("k",), roots=1.0, held=(), known=False, poisson=False, x=X):
    """SciPy on one vector of all parameters. `held` has values by name, NaN for a free one."""
    values = np.array([np.broadcast_to(dict(held).get(n, np.nan), len(y)) for n in NAMES]).T
    moving, places = np.isnan(values), np.arange(values.size).reshape(values.shape)
    places = np.where(np.isin(NAMES, shared), places[0], places)
    unique, index = np.unique(places[moving], return_inverse=True)

    def unpack(p):
        full = values.astype(p.dtype)
        full[moving] = p[index]
        return full

    def curves(p):
        return decay(*unpack(p).T[..., None], x)

    def slopes(p):
        return np.transpose([(roots * curves(p + h)).imag.ravel() for h in 1e-30j * np.eye(p.size)])

    def residual(p):
        rate = curves(p)
        if poisson:
            loss = stats.poisson.logpmf(y, y) - stats.poisson.logpmf(y, rate)
            return (np.sign(rate - y) * np.sqrt(2 * abs(loss))).ravel()
        return (roots * (rate - y)).ravel()

    start = np.array(list(START.values()))[unique % 3]
    found = optimize.least_squares(residual, start, "3-point", xtol=1e-14, ftol=1e-14, gtol=1e-14)
    jacobian = slopes(found.x) * 1e30 / (np.sqrt(curves(found.x)).reshape(-1, 1) if poisson else 1)
    dof = np.count_nonzero(roots * np.ones(y.shape)) - start.size
    joint = np.linalg.inv(jacobian.T @ jacobian) * (1 if known or poisson else 2 * found.cost / dof)
    place = np.full(values.shape, -1)
    place[moving] = index
    blocks = np.pad(joint, (0, 1))[place[..., None], place[:, None]]
    return unpack(found.x), blocks, 2 * found.cost, dof


def check(result, reference, rows=...):
    values, blocks, rss, dof = reference
    errors = np.sqrt(np.einsum("...ii->...i", blocks)) + 1e-12
    found = np.stack(list(result.params.values()), -1)[rows]
    np.testing.assert_allclose((found - values) / errors, 0, atol=1e-4)
    difference = np.nan_to_num(result.covariance[rows]) - blocks
    np.testing.assert_allclose(difference / errors[..., None] / errors[:, None], 0, atol=1e-4)
    assert result.rss == pytest.approx(rss, rel=1e-9) and result.dof == dof


@pytest.mark.parametrize(
    "p0", [START, None, pytest.param(START | {"k": 1e4}, marks=pytest.mark.thorough)]
)
def test_it_is_the_dense_joint_fit(p0):
    y = simulate()
    result = jf.fit_batch(DECAY, X, y, p0, shared=("k",))
    check(result, dense(y))
    assert result.shared == ("k",) and np.ptp(result.params["k"]) == 0
    np.testing.assert_allclose(result.row_rss, np.sum((result.predict(X) - y) ** 2, 1))


def test_each_row_is_checked():
    y = simulate()
    y[2] += 4 * np.sin(2.5 * X)
    scores = jf.fit_batch(DECAY, X, y, START, shared="k")._estimates.structure
    assert np.argmax(scores) == 2 and scores.all()


def test_its_criteria_are_those_of_one_fit_to_all_the_data():
    y = simulate()
    result = jf.fit_batch(DECAY, X, y.reshape(2, 3, -1), START, shared=NAMES)
    single = jf.fit(DECAY, np.tile(X, ROWS), y.ravel(), START)
    for field in "rss dof points estimated log_likelihood aic aicc bic fingerprint".split():
        assert getattr(result, field) == pytest.approx(getattr(single, field), rel=1e-10), field
    np.testing.assert_allclose(result.covariance[1, 2], single.covariance, rtol=1e-5)
    freer = jf.fit_batch(DECAY, X, y, START, shared="k")
    assert freer.fingerprint == single.fingerprint and freer.estimated == 2 * ROWS + 2
    likelihood = stats.norm.logpdf(y, freer.predict(X), np.sqrt(freer.rss / y.size)).sum()
    assert freer.log_likelihood == pytest.approx(likelihood)


@pytest.mark.parametrize("kind", ["sigma", "weights"])
def test_spreads_masks_bounds_and_bad_rows(kind):
    y, sigma = simulate(1), np.random.default_rng(1).uniform(0.3, 1, (ROWS, X.size))
    mask = np.zeros(y.shape, bool)
    mask[0, ::3] = mask[1, 2:] = True  # the second row can fix only its own parameters
    y[4, 5], good = np.nan, np.arange(ROWS) != 4
    floor = np.array([0, -99, 5, 0, 0, 0.0])
    options = {kind: sigma if kind == "sigma" else sigma**-2.0, "shared": ["k"]}

    def fit(**bounds):
        with pytest.warns(jf.FitWarning, match="1 of 6"):
            start = START | {"c": 6.0}
            return jf.fit_batch(
                DECAY, X, np.ma.array(y, mask=mask), start, bounds=bounds, **options
            )

    def reference(**held):
        return dense(y[good], roots=(~mask / sigma)[good], held=held, known=kind == "sigma")

    result, held = fit(c=(floor, None)), np.where(floor == 5, 5, np.nan)[good]
    check(result, reference(c=held), good)
    assert result.status[4] == jf.Status.BAD_DATA and np.isnan(result.params["k"][4])
    assert result.at_bound["c"].tolist() == (floor == 5).tolist()
    assert result.points == np.sum(~mask[good])
    capped = fit(c=(floor, None), k=(0, 0.88))
    check(capped, reference(c=held, k=0.88), good)
    assert capped.at_bound["k"].tolist() == good.tolist()
    assert capped.estimated == result.estimated == 11 + (kind == "weights")


def test_counts_with_a_fixed_value_for_each_row():
    rng = np.random.default_rng(2)
    floor = rng.uniform(0.2, 2, ROWS)
    y = rng.poisson(decay(rng.uniform(10, 60, (ROWS, 1)), 0.9, floor[:, None]))
    result = jf.fit_batch(DECAY, X, y, START, fixed={"c": floor}, loss="poisson", shared=["k"])
    check(result, dense(y, held={"c": floor}, poisson=True))
    assert result.log_likelihood == pytest.approx(stats.poisson.logpmf(y, result.predict(X)).sum())


def test_exact_data_and_many_rows_compile_nothing_new(compilations):
    jf.fit_batch(DECAY, X, simulate(), START, shared=["k"])
    before, heights = len(compilations), np.linspace(1, 9, 5000)[:, None]
    result = jf.fit_batch(DECAY, X, decay(heights, 0.9, 2.0), START, shared=["k"])
    np.testing.assert_allclose(result.params["k"], 0.9, rtol=1e-12)
    assert len(compilations) == before or jax.default_backend() != "cpu"  # its tile grows


@pytest.mark.thorough
def test_a_shared_value_that_the_rows_absorb_is_undetermined():
    y = simulate()
    result = jf.fit_batch("a*g*exp(-k*x) + c", X, y, START | {"g": 2}, shared=["g", "k"])
    assert {name for name, flags in result.undetermined.items() if flags.any()} == {"a", "g"}
    _, blocks, _, dof = dense(y)
    np.testing.assert_allclose(result.covariance[:, 2:, 2:], blocks[:, 1:, 1:], rtol=1e-4)
    assert result.dof == dof


@pytest.mark.thorough
def test_a_shared_value_that_runs_off_to_a_plateau_is_no_success():
    y = np.random.default_rng(0).normal(0, 0.1, (ROWS, X.size)) + 50 * (X == 0)
    y[:, 1] -= 1  # any decay that reaches the second point makes the fit worse
    with pytest.warns(jf.FitWarning, match="6 of 6"):
        assert not jf.fit_batch(DECAY, X, y, START, shared=["k"]).success.any()


@pytest.mark.thorough
def test_peaks_anywhere_share_a_width_with_no_start():
    rng, x = np.random.default_rng(0), np.linspace(0, 1e-6, 64) + 5e-5
    centres, model = rng.uniform(x[8], x[-8], (40, 1)), jf.models.gaussian() + jf.models.constant()
    y = model(x, rng.uniform(1e3, 5e3, (40, 1)), centres, 4e-8, 300) + rng.normal(0, 100, (40, 64))
    result = jf.fit_batch(model, x, y, shared=["sigma", "offset"])
    for name, truth in ("sigma", 4e-8), ("offset", 300), ("centre", centres[:, 0]):
        assert np.all(abs(result.params[name] - truth) < 4 * result.stderr[name]), name


@pytest.mark.thorough
def test_rows_that_show_too_little_alone_need_no_start():
    rng, model = np.random.default_rng(0), jf.models.gaussian() + jf.models.constant()
    x = np.arange(64.0)
    faint = jf.fit_batch(
        model, x, rng.normal(model(x, 1, 40, 2, 10), 1, (300, 64)), shared=["centre", "sigma"]
    )
    assert abs(faint.params["centre"][0] - 40) < 4 * faint.stderr["centre"][0] < 1
    x = rng.uniform(0, 3e6, (30, 2))
    y = decay(rng.uniform(5, 9, (30, 1)), 9e-7, 1, x) + rng.normal(0, 0.02, x.shape)
    short = jf.fit_batch(DECAY, x, y, shared=["k", "c"])
    assert abs(short.params["k"][0] - 9e-7) < 4 * short.stderr["k"][0] < 2e-7


@pytest.mark.thorough
def test_a_fit_that_does_not_converge_fails_in_every_row():
    with pytest.warns(jf.FitWarning, match="6 of 6"):
        result = jf.fit_batch(DECAY, X, simulate(), START, shared=["k"], max_steps=1)
    assert np.isnan([*result.params["k"], result.rss, result.aic]).all()


@pytest.mark.thorough
@pytest.mark.parametrize("shared", [("c",), ("k", "c"), ("a", "c")])
@pytest.mark.parametrize("seed", range(3))
def test_any_choice_of_shared_parameters_with_an_x_for_each_row(shared, seed):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, 5, (ROWS, X.size)))
    y = decay(30, 0.9, 3, x) + rng.normal(0, 0.5, x.shape)
    check(jf.fit_batch(DECAY, x, y, shared=shared), dense(y, shared, x=x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": ["K"]}, "shared names 'K'"),
        ({"fixed": {"k": 1}}, "both shared and fixed"),
        ({"loss": "l1"}, "not 'l1'"),
        ({"bounds": {"k": (0, np.arange(1, 7))}}, "same for every fit"),
        ({"sigma": -np.ones(X.size)}, "sigma has negative"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jf.fit_batch(DECAY, X, simulate(), START, **{"shared": ["k"], **options})
