import itertools
import os
import subprocess
import sys
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, signal, stats
from statsmodels import datasets
from statsmodels.tsa.arima.model import ARIMA
from statsmodels.tsa.arima_process import arma_acovf

import jaxfit as jf
from jaxfit.backend import compile
from jaxfit.timeseries import arima, select_order

LENGTH = 309  # of the sunspot record. Shorter series end in gaps, and so share its program
ORDERS = [(2, 0, 0), (0, 0, 2), (1, 0, 1), (2, 0, 1), (1, 0, 2), (2, 0, 2)]


def padded(y):
    return np.append(y, np.full(LENGTH - len(y), np.nan))


def with_statsmodels(y, order, constant=None, **options):
    """Its fit to the differenced series, whose likelihood is exact."""
    p, d, q = order
    with warnings.catch_warnings(action="ignore"):
        trend = "c" if (d == 0 if constant is None else constant) else "n"
        return ARIMA(np.diff(y, d), order=(p, 0, q), trend=trend).fit(**options)


def draw(seed, n, ar=(0.6, -0.3), ma=(0.4, 0.2), mean=10):
    noise = np.random.default_rng(seed).normal(size=n + 2000)
    return mean + signal.lfilter(np.append(1, ma), np.append(1, np.negative(ar)), noise)[-n:]


def random_series(seed, order):
    """Two in five are not of the order that is fitted, and half have a root near the circle."""
    rng, sides = np.random.default_rng(seed), []
    for size in order[::2] if rng.random() < 0.6 else rng.integers(0, 4, 2):
        partials, polynomial = rng.uniform(-0.9, 0.9, size), np.ones(1)
        if size and rng.random() < 0.3:
            partials[rng.integers(size)] = rng.choice([-1, 1]) * (1 - 10 ** rng.uniform(-3, -1.3))
        for partial in partials:
            polynomial = np.append(polynomial, 0) - partial * np.append(0, polynomial[::-1])
        sides.append(polynomial[1:])
    y = draw(seed, rng.choice([40, 100, 300]), -sides[0], sides[1], 3 * rng.normal())
    return y, 10.0 ** rng.integers(-100, 100)


def assert_stationary_and_invertible(fit):
    for polynomial in np.append(1, -fit.ar), np.append(1, fit.ma):
        assert np.all(np.abs(np.roots(polynomial)) < 1 + 1e-7)


def beside_the_largest(y, order):
    fits = select_order(y, [order, (2, 0, 2)]).fits
    return jax.tree.map(lambda a: np.asarray(a)[0], fits)


@pytest.mark.thorough
@pytest.mark.parametrize(("fitter", "seeds"), [(beside_the_largest, 12), (arima, 204)])
def test_random_models_reach_the_likelihood_of_statsmodels_at_any_scale(fitter, seeds):
    for seed, order in zip(range(seeds), itertools.cycle(ORDERS)):
        y, scale = random_series(seed, order)
        fit, peer = fitter(padded(y * scale), order), with_statsmodels(y, order, cov_type="none")
        found = fit.log_likelihood + len(y) * np.log(scale)
        assert fit.success and found > peer.llf - 1e-3, seed
        assert_stationary_and_invertible(fit)
        ar, ma = fit.ar[: order[0]], fit.ma[: order[2]]
        values = np.hstack([fit.mean / scale, ar, ma, fit.sigma2 / scale**2])
        assert found == pytest.approx(peer.model.loglike(values), abs=1e-4), seed


def real(name, column):
    return getattr(datasets, name).load_pandas().data[column].to_numpy(float)


@pytest.mark.parametrize(
    ("name", "column"),
    [pytest.param("sunspots", "SUNACTIVITY", marks=pytest.mark.thorough), ("nile", "volume")],
)
def test_each_candidate_order_on_real_series(name, column):
    y = real(name, column)
    choice = select_order(padded(y), ORDERS, criterion="aic")
    peers = [with_statsmodels(y, order, cov_type="none") for order in ORDERS]
    assert np.all(choice.fits.log_likelihood > np.array([peer.llf for peer in peers]) - 1e-3)
    assert choice.scores[0] == pytest.approx(peers[0].aic, abs=0.1)
    assert choice.fits.bic[0] - choice.scores[0] == pytest.approx(peers[0].bic - peers[0].aic)
    assert tuple(choice.order) == ORDERS[np.argmin([peer.aic for peer in peers])]
    assert choice.best.aic == np.min(choice.scores)
    assert not choice.fits.ma[0].any() and not choice.fits.ar[1].any()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "column", "order", "constant"),
    [
        ("sunspots", "SUNACTIVITY", (9, 0, 0), True),
        ("sunspots", "SUNACTIVITY", (3, 0, 3), True),
        ("nile", "volume", (0, 1, 1), False),
        ("macrodata", "realgdp", (2, 1, 2), True),
        ("macrodata", "cpi", (1, 0, 1), True),
        ("macrodata", "pop", (0, 2, 0), False),
    ],
)
def test_more_real_series(name, column, order, constant):
    y = real(name, column)
    fit = arima(y, order, constant=constant)
    assert (fit.ar.shape, fit.ma.shape) == (order[:1], order[2:])
    assert fit.log_likelihood > with_statsmodels(y, order, constant).llf - 1e-3
    assert_stationary_and_invertible(fit)


def test_estimates_errors_residuals_and_forecasts_agree_with_statsmodels():
    y = draw(0, LENGTH)
    y[[0, 7, 100, 101, -1]] = np.nan
    fit, theirs = arima(y, (2, 0, 2)), with_statsmodels(y, (2, 0, 2))
    values = np.hstack([fit.mean, fit.ar, fit.ma, fit.sigma2])
    np.testing.assert_allclose(values, theirs.params, atol=2e-3)
    with warnings.catch_warnings(action="ignore"):
        peer = theirs.model.smooth(values, cov_type="approx")
        ahead = peer.get_forecast(8)
    errors = np.hstack([fit.mean_stderr, fit.ar_stderr, fit.ma_stderr])
    np.testing.assert_allclose(errors, peer.bse[:-1], rtol=1e-3)
    slopes = np.array([1 - fit.ar.sum(), -fit.mean, -fit.mean, 0, 0, 0])
    assert fit.intercept == pytest.approx(float(fit.mean * (1 - fit.ar.sum())))
    assert fit.intercept_stderr**2 == pytest.approx(slopes @ peer.cov_params() @ slopes, rel=1e-3)
    np.testing.assert_allclose(fit.residuals, peer.resid, atol=1e-7)
    np.testing.assert_allclose(fit.forecast(8), ahead.predicted_mean)
    np.testing.assert_allclose(fit.forecast_stderr(8), ahead.se_mean)
    np.testing.assert_allclose(fit.forecast_interval(8, 0.8), ahead.conf_int(alpha=0.2).T)
    with pytest.raises(ValueError, match="level must lie between 0 and 1"):
        fit.forecast_interval(8, 95)
    with pytest.raises(ValueError, match="h must be an integer of at least 1"):
        fit.forecast(0)


def test_a_large_offset_or_new_data_change_nothing_else(compilations):
    y = draw(1, LENGTH)
    fit, before = arima(y, (2, 0, 2)), len(compilations)
    moved = arima(y + 1e9, (2, 0, 2))
    assert len(compilations) == before
    np.testing.assert_allclose(moved.ar, fit.ar, atol=1e-4)
    np.testing.assert_allclose(moved.log_likelihood, fit.log_likelihood, atol=1e-4)


def test_similar_lengths_compile_nothing_and_end_where_they_should(compilations):
    y, counts = draw(1, LENGTH + 1), []
    for n in LENGTH, LENGTH - 20, LENGTH + 1:
        fit, best = arima(y[:n], (2, 0, 2)), select_order(y[:n], [(2, 0, 2), (0, 0, 0)]).best
        ahead, bic = np.asarray(best.forecast(8)), float(fit.bic)
        counts.append(len(compilations))
        assert fit.residuals.shape == best.residuals.shape == (n,)
        fit = jax.device_get(fit)
        assert bic == pytest.approx(6 * np.log(n) - 2 * fit.log_likelihood, abs=1e-10)
        with warnings.catch_warnings(action="ignore"):
            peer = ARIMA(y[:n], order=(2, 0, 2))
            peer = peer.filter(np.hstack([fit.mean, fit.ar, fit.ma, fit.sigma2]), cov_type="none")
            np.testing.assert_allclose(ahead, peer.forecast(8))
    assert counts[0] == counts[-1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the hints are for a CPU")
def test_an_untested_jax_gets_no_hints_for_its_compiler(monkeypatch):
    def hinted():
        return (
            "small_call" in jax.jit(lambda x: compile.fused(lambda a: -a, x)).lower(1.0).as_text()
        )

    for version, expected in ((99, 0), True), ((0, 0), False):
        monkeypatch.setattr(compile, "_FIRST_UNTESTED", version)
        assert hinted() == expected


@pytest.mark.thorough
def test_a_series_without_noise_is_no_success():
    fit = arima(np.sin(np.arange(LENGTH)), (2, 0, 2))
    assert not fit.success and np.isnan(fit.ar).all() and np.isnan(fit.forecast(8)).all()


def dense(y, fit, d, h):
    """The likelihood and forecasts, from the covariance of everything at once."""
    times, seen = np.arange(len(y) + h), np.flatnonzero(~np.isnan(y))
    lags = arma_acovf(np.append(1, -fit.ar), np.append(1, fit.ma), len(times), float(fit.sigma2))
    # Taking out the polynomial through the first d observations removes the unknown start.
    contrasts, powers = np.eye(len(times)), np.vander(times, d)
    contrasts[:, seen[:d]] -= powers @ np.linalg.inv(powers[seen[:d]])
    sums = contrasts @ np.linalg.matrix_power(np.tri(len(times)), d)
    mean, covariance = sums.sum(1) * float(fit.mean), sums @ linalg.toeplitz(lags) @ sums.T
    mean += (np.eye(len(times)) - contrasts)[:, seen] @ y[seen]
    past, future = seen[d:], times[-h:]
    known, cross = covariance[np.ix_(past, past)], covariance[np.ix_(past, future)]
    weights = np.linalg.solve(known, cross).T
    factor = stats.Covariance.from_cholesky(np.linalg.cholesky(known))
    return (
        stats.multivariate_normal(mean[past], factor).logpdf(y[past]),
        mean[future] + weights @ (y - mean[:-h])[past],
        np.sqrt(np.diag(covariance[np.ix_(future, future)] - weights @ cross)),
    )


@pytest.mark.thorough
@pytest.mark.parametrize("d", [2, *(pytest.param(d, marks=pytest.mark.thorough) for d in (1, 3))])
def test_integrated_series_keep_the_neighbours_of_gaps_under_jit_and_vmap(d):
    y = draw(2, 40, [0.5], [0.4], mean=0.3)
    for _ in range(d):
        y = 5 + y.cumsum()
    rows = np.tile(y, (5, 1))
    rows[1, [5, 20, 21, 39]] = rows[2, [0, 1, 3, 4, 6]] = rows[3, 1::2] = np.nan
    rows[4] = 0.1 * np.arange(40) ** d
    fits = jax.jit(jax.vmap(lambda y: arima(y, (1, d, 1), constant=True)))(rows)
    assert fits.status.tolist() == [0, 0, 0, 0, jf.Status.BAD_DATA]
    assert fits.points[:4].tolist() == [40 - d, 36 - d, 35 - d, 20 - d]
    forecasts, errors = np.asarray(fits.forecast(3)), np.asarray(fits.forecast_stderr(3))
    fits = jax.device_get(fits)
    assert fits.log_likelihood[0] > with_statsmodels(y, (1, d, 1), True).llf - 1e-3
    assert fits.fingerprint[0] != jf.criteria.fingerprint(y)
    for i in range(4):
        likelihood, forecast, error = dense(rows[i], jax.tree.map(lambda a, i=i: a[i], fits), d, 3)
        assert fits.log_likelihood[i] == pytest.approx(likelihood, abs=1e-5)
        np.testing.assert_allclose(forecasts[i], forecast)
        np.testing.assert_allclose(errors[i], error, rtol=1e-5)


@pytest.mark.thorough
def test_a_large_batch_finds_its_order_and_bad_series_fail_alone():
    y = np.array([draw(seed, 100, [0.2, 0.5], [], -4 / 0.3) for seed in range(140)], np.float32)
    y[0], y[1], y[2, 3], y[3, 3:] = 0.1, np.nan, np.inf, np.nan
    choice = select_order(y.reshape(2, 70, 100), [(p, 0, 0) for p in (1, 2, 3)])
    assert choice.scores.shape == (2, 70, 3) and choice.best.ar.dtype == np.float32
    choice = jax.device_get(choice)
    assert choice.status.ravel().tolist() == [jf.Status.BAD_DATA] * 4 + [0] * 136
    assert np.all(choice.order[0, :4] == -1) and np.isnan(choice.best.mean[0, :4]).all()
    assert np.mean(choice.order[..., 0] == 2) > 0.85
    assert choice.fits.estimated[1, 0].tolist() == [3, 4, 5]
    for row, p in (4, 1), (70, 2), (139, 3):
        peer = with_statsmodels(y[row].astype(float), (p, 0, 0))
        assert choice.scores.reshape(140, 3)[row, p - 1] == pytest.approx(peer.bic, abs=1e-3)


@pytest.mark.thorough
def test_derivatives_follow_the_maximum():
    def summary(y):
        fit = arima(y, (1, 1, 1), constant=True)
        return fit.ar[0] + fit.ma[0] + fit.mean + fit.forecast(2)[1] + fit.log_likelihood

    y, direction = draw(3, 60, [0.5], [0.4], 1).cumsum(), np.random.default_rng(0).normal(size=60)
    y[9] = np.nan
    change = float(summary(y + 1e-3 * direction) - summary(y - 1e-3 * direction)) / 2e-3
    assert jax.grad(summary)(y) @ direction == pytest.approx(change, rel=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: arima(y[:5], (2, 0, 1)), r"too short for order \(2, 0, 1\): that needs 6"),
        (lambda y: arima(y[:, None], (1, 0, 0)), "last axis, which is time"),
        (lambda y: arima(pd.DataFrame(y.reshape(5, 10)), (1, 0, 0)), "y is a table"),
        (lambda y: arima(y, (1, 1)), r"must be \(p, d, q\)"),
        (lambda y: arima(y, (1, -1, 0)), "d must be an integer"),
        (lambda y: arima(y, (1.5, 0, 0)), "p must be an integer"),
        (lambda y: arima(y, (30, 0, 1)), "limits are"),
        (lambda y: select_order(y, (1, 0, 1)), r"must be \(p, d, q\)"),
        (lambda y: select_order(y, [(1, 0, 0), (1, 1, 0)]), "not comparable"),
        (lambda y: select_order(y, [(1, 0, 0)], criterion="mse"), "criterion must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.arange(50.0))


def test_residual_checks_and_reports():
    y = np.array(jf.timeseries.simulate(jax.random.key(0), 200, ar=[0.6, -0.3], ma=[0.4, 0.2]))
    fit = arima(y, jax.numpy.array([2, 0, 2]))
    z = stats.zscore(np.asarray(fit.residuals / fit.residual_stderr))
    statistic = 200 * 202 * sum((z[k:] @ z[:-k] / 200) ** 2 / (200 - k) for k in range(1, 11))
    np.testing.assert_allclose(fit.ljung_box(10), stats.chi2.sf(statistic, 6))
    assert np.isnan(fit.ljung_box(4)) and f"ar1  {fit.ar[0]:12.6g} ±" in str(fit)
    y[50:55] = np.nan
    fit = arima(y, (2, 0, 2))
    with warnings.catch_warnings(action="ignore"):
        peer = ARIMA(y, order=(2, 0, 2)).filter(np.r_[fit.mean, fit.ar, fit.ma, fit.sigma2])
    spread = np.where(np.isnan(y), np.nan, peer.forecasts_error_cov[0, 0] ** 0.5)
    np.testing.assert_allclose(fit.residual_stderr, spread, 1e-6)


def test_dates_must_be_even_steps():
    values = np.random.default_rng(0).normal(size=200)
    weekdays = pd.DatetimeIndex(pd.bdate_range("2024-01-01", periods=200).to_numpy())
    for index in weekdays, pd.period_range("2024-01", periods=200, freq="M"):
        series = pd.Series(values, index)
        assert arima(series, (2, 0, 2)).points == 200
        for bad, remedy in (series[::-1], "sort_index"), (series.drop(index[7]), "asfreq"):
            with pytest.raises(ValueError, match=remedy):
                arima(bad, (2, 0, 2))


def test_one_kernel_may_have_a_result_large_enough_to_divide_among_threads():
    def kernel(x):
        return jax.lax.fori_loop(0, 3, lambda i, pair: (pair[1] + i, pair[0] / 2), (x, 2 * x))

    x = np.arange(1e5)
    found = jax.jit(lambda x: compile.fused(kernel, x))(x)
    np.testing.assert_allclose(found, kernel(x))


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_a_compiled_fit_runs_on_one_core():
    program = """import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np, jaxfit as jf
y = np.random.default_rng(0).normal(size=100)
print(jf.timeseries.select_order(y, [(p, 0, 0) for p in (1, 2, 3)]).fits.success.all())"""
    environment = os.environ | {"JAXFIT_MODE": "compile"}
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment
    )
    assert done.stdout.strip() == "True", done.stderr
