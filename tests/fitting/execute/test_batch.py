"""`fit_batch` gives each row the answer that `fit` would."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf

DECAY = "a*exp(-k*x) + c"
X = np.linspace(0, 6, 30)


def decays(shape, seed=0, x=X):
    rng = np.random.default_rng(seed)
    a, k, c = rng.uniform(0.5, 2, (3, *shape, 1))
    return a * np.exp(-k * x) + c + rng.normal(0, 0.02, (*shape, 30))


def assert_row(batch, index, single):
    for name in single.names:
        assert batch.params[name][index] == pytest.approx(single.params[name], rel=1e-7)
        assert batch.at_bound[name][index] == single.at_bound[name]
    np.testing.assert_allclose(batch.covariance[index], single.covariance, rtol=1e-5)
    for field in "rss", "dof", "log_likelihood", "aic", "bic":
        assert getattr(batch, field)[index] == pytest.approx(getattr(single, field))


@pytest.mark.parametrize("shape", [(1,), (7,), (2, 3, 4), (9001,)])
def test_any_leading_shape(shape):
    y = decays(shape, len(shape))
    batch = jf.fit_batch(DECAY, X, y)
    assert batch.success.all() and batch.covariance.shape == (*shape, 3, 3)
    assert batch.predict(X[:5]).shape == (*shape, 5)
    for flat in np.linspace(0, batch.success.size - 1, 12).astype(int):
        index = np.unravel_index(flat, shape)
        single = jf.fit(DECAY, X, y[index])
        assert_row(batch, index, single)
        np.testing.assert_allclose(batch.predict(X)[index], single.predict(X))


def test_an_empty_batch():
    batch = jf.fit_batch(DECAY, X, np.zeros((0, 30)))
    assert batch.params["k"].shape == (0,) and "0 of 0" in str(batch)


def test_everything_per_fit():
    rng, shape = np.random.default_rng(1), (3, 4)
    x = X * rng.uniform(0.8, 1.2, (*shape, 1))
    y, sigma = decays(shape, x=x), rng.uniform(0.01, 0.03, (*shape, 30))
    y = np.ma.array(y, mask=rng.random(y.shape) < 0.1)
    start, most, level = rng.uniform(0.5, 1, shape), rng.uniform(1, 2, shape), y[..., -1].data
    batch = jf.fit_batch(
        DECAY, x, y, {"k": start}, sigma=sigma, bounds={"k": (0, most)}, fixed={"c": level}
    )
    assert 0 < batch.at_bound["k"].sum() < 12 and "at bound" in str(batch)
    for i in np.ndindex(shape):
        options = {"sigma": sigma[i], "bounds": {"k": (0, most[i])}, "fixed": {"c": level[i]}}
        single = jf.fit(DECAY, x[i], y[i], {"k": start[i]}, **options)
        assert_row(batch, i, single)
        np.testing.assert_allclose(batch.predict(x)[i], single.predict(x[i]))


@pytest.mark.parametrize("weights", [2.0, np.linspace(1, 2, 30), np.linspace(1, 2, 5)[:, None]])
def test_weights_of_each_shape(weights):
    y = decays((5,))
    single = jf.fit(DECAY, X, y[3], weights=np.broadcast_to(weights, y.shape)[3])
    assert_row(jf.fit_batch(DECAY, X, y, {"k": 1}, weights=weights), 3, single)


def test_bad_rows_fail_alone_with_one_warning():
    y, sigma, start = decays((8,)), np.full((8, 30), 0.02), np.ones(8)
    clean = jf.fit_batch(DECAY, X, y, {"k": start}, sigma=sigma)
    y[1, 4], y[2, 0], sigma[3, 7], start[4], start[5] = np.nan, np.inf, 0, np.nan, -1000
    with pytest.warns(jf.FitWarning, match="4 of 8") as caught:
        batch = jf.fit_batch(DECAY, X, y, {"k": start}, sigma=sigma)
    assert len(caught) == 1
    assert batch.status.tolist() == [0, *[jf.Status.BAD_DATA] * 4, 0, 0, 0]
    assert "rescued 1 " in str(batch)
    for values in batch.params["k"], batch.stderr["k"], batch.rss, batch.aic:
        np.testing.assert_array_equal(np.isnan(values), ~batch.success)
    np.testing.assert_array_equal(batch.params["k"][[0, 6, 7]], clean.params["k"][[0, 6, 7]])
    assert batch.params["k"][5] == pytest.approx(clean.params["k"][5])


def test_omitting_nans_per_row():
    y = decays((4,))
    y[1, ::3], y[2, 2:] = np.nan, np.nan
    with pytest.warns(jf.FitWarning, match="1 of 4"):
        batch = jf.fit_batch(DECAY, X, y, nan_policy="omit")
    assert batch.success.tolist() == [True, True, False, True]
    assert_row(batch, 1, jf.fit(DECAY, X, y[1], nan_policy="omit"))


def test_rows_that_need_the_careful_setting():
    t, y = np.arange(30) + np.array([[0], [1_750_000_000], [5]]), decays((3,))
    batch = jf.fit_batch("a + b*x", t, y)
    np.testing.assert_allclose(batch.params["b"], np.polyfit(np.arange(30), y.T, 1)[0], rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("start", [[1, 1, 1], None])
def test_every_success_on_pure_noise_is_stationary(start):
    y = np.random.default_rng(0).normal(size=(60, 30))
    with pytest.warns(jf.FitWarning):
        batch = jf.fit_batch(DECAY, X, y, start)
    assert batch.success.sum() > 20
    for i in np.flatnonzero(batch.success):
        a, k, c = (values[i] for values in batch.params.values())
        shape = np.exp(-k * X)
        residual = a * shape + c - y[i]
        shape /= shape.max()
        for column in shape, X * shape, np.ones(30):
            assert abs(column @ residual) < 1e-6 * np.linalg.norm(column) * np.linalg.norm(residual)


@pytest.mark.x64
def test_a_model_that_is_not_pointwise():
    def model(x, a, k):
        return a * jnp.cumsum(jnp.exp(-k * (x - x.mean())))

    y = np.array([model(X, 2.0, k) for k in (0.5, 0.8)])
    np.testing.assert_allclose(jf.fit_batch(model, X, y, [1, 1]).params["k"], [0.5, 0.8])


def test_a_new_batch_size_compiles_nothing(compilations):
    jf.fit_batch(DECAY, X, decays((100,)), [1, 1, 1])
    before = len(compilations)
    for size in 3, 101, 250:
        jf.fit_batch(DECAY, X, decays((size,)), [1, 1.1, 1])
    assert len(compilations) == before


def test_calls_from_several_threads():
    data = [decays((700,), seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda y: jf.fit_batch(DECAY, X, y), data))
    for y, result in zip(data, results, strict=True):
        np.testing.assert_array_equal(result.rss, jf.fit_batch(DECAY, X, y).rss)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": X}, "use fit"),
        ({"x": X[:, None]}, "x has shape"),
        ({"x": X[:-1]}, "shape"),
        ({"x": np.where(X > 5, np.nan, X)}, r"x has NaN.*index 25"),
        ({"sigma": X}, r"sigma has zero.*index 0"),
        ({"sigma": np.ones(5)}, "last axis of 1"),
        ({"p0": {"k": np.ones(30)}}, r"batch's shape \(5,\)"),
        ({"x": X[:2], "y": np.ones((5, 2))}, "fewer than"),
    ],
)
def test_bad_shared_input_raises(change, message):
    with pytest.raises(ValueError, match=message):
        jf.fit_batch(**{"model": DECAY, "x": X, "y": decays((5,)), **change})
