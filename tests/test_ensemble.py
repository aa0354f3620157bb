import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.cbook import boxplot_stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit as jf
from jaxfit.drivers import members
from jaxfit.ensemble import Ensemble, bias_variance, box

X = np.linspace(0, 1, 6)


def line(x):
    return 1 + 2 * x


def ensemble(count=37, seed=0, **options):
    return Ensemble(jax.random.key(seed), line, X, 0.5, count, **options)


def level(fit, x):
    return fit + 0 * x


def test_bias_and_variance_add_up_to_the_mean_squared_error():
    rng = np.random.default_rng(0)
    for offset, scale in (0, 1), (1e8, 1), (0, 1e-100):
        truth = offset + scale * rng.normal(size=6)
        predictions = truth + scale * rng.normal(0.3, 1, (40, 2, 6))
        split, y = bias_variance(predictions, truth, scale / 2), truth + scale
        error, rounding = (predictions - truth) ** 2, 1e-14 * (1 + offset)
        assert_allclose(split.pointwise_bias2 + split.pointwise_variance, error.mean(0), rounding)
        assert_allclose(split.bias2 + split.variance, error.mean((0, 2)), rounding)
        assert_allclose(split.pointwise_variance, predictions.var(0), 1e-12)
        assert_allclose(split.test_error, error.mean((0, 2)) + scale**2 / 4, rounding)
        assert_allclose(split.error_on(y), ((predictions - y) ** 2).mean((0, 2)), rounding)


def test_failed_rows_are_counted_and_left_out():
    predictions = np.random.default_rng(1).normal(size=(40, 2, 6))
    predictions[3, 0, 2], predictions[7, 0, 0], predictions[:, 1] = np.nan, np.inf, np.nan
    split = bias_variance(predictions, X)
    assert split.failed.tolist() == [2, 40] and "failed" in repr(split)
    assert_allclose(split.variance[0], np.delete(predictions[:, 0], [3, 7], 0).var(0).mean())
    assert np.isnan([split.bias2[1], split.variance[1], split.test_error[1]]).all()


def test_a_key_fixes_the_data_whatever_the_tiling(monkeypatch):
    sets = Ensemble(jax.random.key(0), line, lambda key: jax.random.uniform(key, (6,)), 0.5, 37)
    x, y = sets.data()
    assert len(np.unique(x)) == len(np.unique(y - line(x))) == 37 * 6
    monkeypatch.setattr(members, "share_count", lambda: 3)
    other = dataclasses.replace(sets, count=20, tile=1).data()
    assert_array_equal(other[0], np.asarray(x)[:20])
    assert_allclose(other[1], np.asarray(y)[:20], 0, 1e-15)


def test_running_sums_equal_the_kept_predictions_and_skip_failures():
    def shrunk(x, y, factor):
        return jnp.where(y[0] * factor > 1.3, jnp.nan, factor * y.mean())

    sets, factors = ensemble(tile=4), np.array([0.1, 1.0])
    y = np.asarray(sets.data()[1])
    bad = y[:, :1] * factors > 1.3
    expected = np.where(bad, np.nan, y.mean(1)[:, None] * factors)
    fits, split = sets.fit(shrunk, factors), sets.bias_variance(shrunk, X, level, factors)
    assert_allclose(fits.values, expected)
    assert fits.failed.tolist() == split.failed.tolist() == bad.sum(0).tolist() != [0, 0]
    assert_allclose(split.variance, np.nanvar(expected, 0), 1e-12)
    error = np.nanmean((expected[..., None] - line(X)) ** 2, (0, 2))
    assert_allclose(split.bias2 + split.variance, error, 1e-14)


def test_an_unconverged_result_fails_though_it_is_finite():
    def solve(x, y):
        status = jnp.where(y[0] > 1, jf.Status.MAX_STEPS, jf.Status.CONVERGED)
        return jf.Solution(y.mean(), y[0], status, status)

    sets = ensemble(tile=4)
    bad = np.asarray(sets.data()[1][:, 0] > 1)
    fits, split = (
        sets.fit(lambda x, y: [solve(x, y)]),
        sets.bias_variance(lambda *a: [solve(*a)], X, lambda f, x: jnp.nan_to_num(f[0].x) + 0 * x),
    )
    assert_array_equal(np.isnan(fits.values[0].x), bad)
    assert fits.failed == split.failed == bad.sum() > 0
    assert_allclose(split.mean, np.nanmean(fits.values[0].x))


@pytest.mark.thorough
def test_a_million_sets_match_theory_in_the_memory_of_a_thousand(monkeypatch):
    calls, compiled = [], members._compiled
    monkeypatch.setattr(members, "_compiled", lambda *a: calls.append(a) or compiled(*a))
    monkeypatch.setattr(members, "share_count", lambda: 2)

    def memory(count):
        split = ensemble(count).bias_variance(lambda x, y: y.mean(), X, level)
        (_, blank, advance), each = compiled(*calls[-1]), calls[-1][0].unflatten(calls[-1][1])
        each = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), each)
        stats = advance.lower(blank.eval_shape(each), each, 0, 1, 0, 1).compile().memory_analysis()
        return split, stats.temp_size_in_bytes + stats.output_size_in_bytes

    (_, few), (split, many) = memory(1000), memory(1_000_000)
    assert many < 1.1 * few
    assert_allclose(split.variance, 0.25 / 6, 5e-3)
    assert_allclose(split.bias2, line(X).var(), 1e-5)
    assert split.noise == 0.25 and split.failed == 0


def test_new_lambdas_and_values_neither_compile_nor_go_stale(compilations):
    offset, counts = np.zeros(6), []
    for seed, factor in enumerate([1.5, 2.5, 3.5]):
        offset += 1
        sets = Ensemble(jax.random.PRNGKey(seed), lambda x: x + offset, X, 0.0, 8)  # noqa: B023
        fits = sets.fit(lambda x, y: factor * y)  # noqa: B023
        assert_allclose(np.asarray(fits.values)[-1], factor * (X + seed + 1))
        counts.append(len(compilations))
    assert counts[0] == counts[-1]


@pytest.mark.thorough
def test_the_decomposition_has_derivatives():
    def variance(noise):
        sets = Ensemble(jax.random.key(0), line, X, lambda x: noise * (1 + x), 8)
        return sets.bias_variance(lambda x, y: y.mean(), X, level).variance

    value, slope = jax.jit(jax.value_and_grad(variance))(0.5)
    assert_allclose(slope, 2 * value / 0.5)


def test_boxes_are_matplotlibs():
    values = np.random.default_rng(2).standard_t(2, (30, 40))
    values[:4, 0], values[4, 0], values[:, 1] = np.nan, np.inf, 7.0
    ours = jax.tree.map(np.asarray, box(values))
    assert ours.failed.tolist() == [5] + [0] * 39
    for j, column in enumerate(values.T):
        (theirs,) = boxplot_stats(column[np.isfinite(column)])
        expected = [theirs[name] for name in ("mean", "med", "q1", "q3", "whislo", "whishi")]
        assert_allclose([field[j] for field in ours[1:7]], expected, 1e-12)
        assert_array_equal(np.sort(column[ours.outliers[:, j]]), np.sort(theirs["fliers"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ensemble(0), "count must be"),
        (lambda: Ensemble(jax.random.key(0), line, X, -1.0), "noise must be"),
        (lambda: ensemble(tile=0).data(), "tile must be"),
        (lambda: ensemble().fit(level, []), "grid must be"),
        (lambda: ensemble().bias_variance(lambda x, y: y, X), "no predict method"),
        (lambda: ensemble().bias_variance(lambda x, y: y, X, lambda y, x: y[:, None]), "must end"),
        (lambda: Ensemble(jax.random.key(0), line, X, np.ones((6, 1))).data(), "noise has shape"),
        (lambda: bias_variance(X, X), "must end"),
        (lambda: box(1.0), "values must have"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.thorough
def test_the_sweep_of_bishop_equals_a_numpy_loop():
    def bumps(x):
        return jf.basis.gaussian(x, np.linspace(0, 1, 24), 0.1, constant=True)

    def truth(x):
        return jnp.sin(2 * jnp.pi * x)

    sets = Ensemble(jax.random.key(0), truth, lambda key: jax.random.uniform(key, (25,)), 0.3)
    lams, points = np.exp([2.6, -0.31, -2.4]), np.linspace(0, 1, 1000)
    designs, ys = np.asarray(jax.vmap(bumps)(sets.data()[0])), np.asarray(sets.data()[1])
    coef = [
        [np.linalg.solve(A.T @ A + lam * np.eye(25), y @ A) for lam in lams]
        for A, y in zip(designs, ys, strict=True)
    ]
    predictions = np.array(coef) @ np.asarray(bumps(points)).T
    for estimator, grid in [
        (lambda x, y: jf.linear.ridge_path(bumps(x), y, lams), None),
        (lambda x, y, lam: jf.linear.ridge(bumps(x), y, lam), lams),
    ]:
        split = sets.bias_variance(estimator, points, lambda fit, x: fit.predict(bumps(x)), grid)
        assert_allclose(split.pointwise_variance, predictions.var(0), 1e-9)
        assert_allclose(split.mean, predictions.mean(0), 0, 1e-10)
        assert_allclose(split.error_on(sets.observe(points)), split.test_error, 0.15)


@pytest.mark.thorough
def test_nonlinear_solves_and_orders_run_in_an_ensemble():
    sets = ensemble()
    x, y = map(np.asarray, sets.data())
    fits = sets.fit(lambda x, y: jf.least_squares(lambda p: p[0] * x + p[1] - y, np.ones(2)))
    assert_allclose(fits.values.x, np.polyfit(X, y.T, 1).T, 1e-7)
    split = sets.bias_variance(jf.linear.polyfit, X, grid=range(2))
    assert_allclose(split.mean[1], np.polyval(np.polyfit(x[0], y.mean(0), 1), X))


def test_an_interruption_stops_the_workers(monkeypatch):
    reports, workers = [], []

    @contextlib.contextmanager
    def progress(total):
        def report(done):
            reports.append(done)
            if len(reports) == 3:
                raise KeyboardInterrupt

        yield report

    def on_all_hosts(work, items):
        with pytest.raises(KeyboardInterrupt):
            work(items[0])
        workers.append(work)
        raise KeyboardInterrupt

    monkeypatch.setattr(members, "progress", progress)
    monkeypatch.setattr(members, "on_all_hosts", on_all_hosts)
    with pytest.raises(KeyboardInterrupt):
        ensemble(10**9).bias_variance(lambda x, y: y.mean(), X, level)
    workers[0](0)  # one that was still running
    assert len(reports) == 3 and 0 < sum(reports) < 10**7
