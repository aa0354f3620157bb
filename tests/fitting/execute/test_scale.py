"""float32, data in files and on devices, slices, and lowering for CUDA."""

import io
import pickle
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend import devices
from jaxfit.drivers import progress
from jaxfit.fitting import columns
from jaxfit.fitting.execute import float32, rows, slices

DECAY, START = "a*exp(-k*x) + c", [1.0, 1.0, 1.0]
X = np.linspace(0, 6, 30)


def decays(shape, noise=0.02):
    rng = np.random.default_rng(0)
    a, k, c = rng.uniform(0.5, 2, (3, *shape, 1))
    return a * np.exp(-k * X) + c + noise * rng.standard_normal((*shape, 30))


def assert_same(found, expected, errors=1e-5):
    np.testing.assert_array_equal(found.status, expected.status)
    for name in expected.names:
        gap = abs(found.params[name] - expected.params[name])
        assert not np.any(gap > errors * expected.stderr[name])
        np.testing.assert_allclose(found.stderr[name], expected.stderr[name], rtol=errors)
    np.testing.assert_allclose(found.log_likelihood, expected.log_likelihood, atol=5 * errors)


@pytest.fixture
def passes(monkeypatch):
    """The dtype and number of rows of each pass."""
    seen, solve_with = [], rows.RowExecutor.solve_with

    def recorded(executor, build, options, chosen, starts):
        seen.append((np.dtype(executor.dtype).name, len(chosen)))
        return solve_with(executor, build, options, chosen, starts)

    monkeypatch.setattr(rows.RowExecutor, "solve_with", recorded)
    return seen


def test_float32_does_the_work_and_keeps_exact_bounds(passes):
    y, bounds = decays((500,)), {"k": (0.1, 1.7)}
    short = jf.fit_batch(DECAY, X, y, START, bounds=bounds, dtype=np.float32)
    assert passes[0] == ("float32", 500) and sum(count for _, count in passes[1:]) < 10
    assert_same(short, jf.fit_batch(DECAY, X, y, START, bounds=bounds), 0.02)
    assert set(short.params["k"][short.at_bound["k"]]) == {1.7}


@pytest.mark.parametrize(
    ("x", "y", "start"),
    [
        (X, decays((40,), noise=1e-7), START),
        (X, decays((40,)) + 1e6, [1, 1, 1e6]),
        (X, decays((40,)) * 1e-30, [1e-30, 1, 1e-30]),
        (X, decays((40,)) * 1e40, [1e40, 1, 1e40]),
        (X / 1e50, decays((40,)), [1, 1e50, 1]),
    ],
)
def test_what_float32_cannot_do_is_done_in_float64(x, y, start):
    options = {"p0": start, "bounds": {"k": (0, None)}}
    found = jf.fit_batch(DECAY, x, y, dtype="float32", **options)
    assert_same(found, jf.fit_batch(DECAY, x, y, **options), 0.02)


@pytest.mark.parametrize("options", [{"bounds": {"m": (1e6 + 3.47, 1e6 + 3.53)}}, {"sigma": 1e-7}])
def test_float32_yields_to_a_bound_that_it_rounds_and_to_tiny_stated_errors(options):
    rng, x = np.random.default_rng(0), np.arange(30) / 4
    y = np.exp(-((x - rng.uniform(3, 4, (40, 1))) ** 2) / 2) + rng.normal(0, 0.02, (40, 30))
    offset = 1e6 * ("bounds" in options)
    found, expected = (
        jf.fit_batch("a*exp(-(x-m)^2/2)", x + offset, y, [1, offset + 3.5], dtype=dtype, **options)
        for dtype in (np.float32, np.float64)
    )
    assert_same(found, expected, 0.02)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        (X / 3000, 1, {}),  # cancellation
        (X + 2**20, 1, {}),
        (X, 12345.6789, {}),
        pytest.param(X / 3000, 1, {"loss": "poisson"}, marks=pytest.mark.thorough),
    ],
)
def test_float32_is_not_used_where_it_blurs_the_model(x, w, options):
    shape = 1 - np.cos(w * x)
    y = np.random.default_rng(0).poisson(1e6 * shape / shape.max(), (40, 30))
    options = {"p0": {"a": 1e6 / shape.max()}, "fixed": {"w": w}, **options}
    found = jf.fit_batch("a*(1 - cos(w*x))", x, y, dtype="float32", **options)
    exact = y.sum(1) / shape.sum() if "loss" in options else y @ shape / (shape @ shape)
    assert (abs(found.params["a"] - exact) < 1e-3 * found.stderr["a"]).all()


@pytest.mark.thorough
def test_outliers_do_not_excuse_float32():
    y = decays((40,), noise=1e-6) + 100 * (np.arange(30) == 5)
    found = jf.fit_batch(DECAY, X, y, START, loss="huber", dtype="float32")
    assert_same(found, jf.fit_batch(DECAY, X, y, START, loss="huber"), 0.02)


@pytest.mark.parametrize("terms", [2, 10])
def test_float32_programs_lower_for_cuda_without_tf32(monkeypatch, terms):
    lowered = []

    def lower(function, work):
        def call(*arguments):
            program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
            lowered.append(program.as_text())
            raise InterruptedError

        return call

    def model(x, *p):
        waves = jnp.cos(jnp.arange(terms, dtype=x.dtype)[:, None] * x)
        return jnp.stack(p) @ waves + jax.lax.map(lambda w: jnp.stack(p) @ w, waves.T)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(rows, "compiled", lower)
    for module in rows, float32:
        monkeypatch.setattr(module, "_solver", module._solver.__wrapped__)
    for dtype in np.float64, np.float32:
        with pytest.raises(InterruptedError):
            jf.fit_batch(model, X, decays((4,)), np.ones(terms), dtype=dtype)
    products = re.findall(r"dot_general.*f32>", lowered[1])
    assert products and all("HIGHEST, HIGHEST" in line for line in products)
    assert "x30xf32" not in lowered[0] and "x30xf32" in lowered[1]


@pytest.mark.parametrize(
    "program",
    [
        lambda y: jf.least_squares(lambda p: p[0] * jnp.exp(p[1] * y[0]) - y[1], y[0, :2]).x,
        lambda y: jf.linear.lasso(y[1:].T, y[0], 0.1).coef,
        lambda y: jf.timeseries.arima(y[0], (1, 0, 1)).ar,
    ],
)
def test_the_core_lowers_for_cuda_without_tf32(monkeypatch, program):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    traced = jax.jit(jax.vmap(program)).trace(np.ones((2, 3, 30), np.float32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "lapack" not in text
    assert all("HIGHEST" in line for line in re.findall(r"dot_general.*f32>", text))


@pytest.mark.parametrize("seed", range(20))
def test_any_rows_of_any_shape(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 5, rng.integers(1, 4)).tolist())
    values = rng.random((*shape, 3))
    first, end = sorted(rng.integers(0, np.prod(shape) + 1, 2).tolist())
    found = columns.as_rows(columns.Column("y", values), shape, slice(first, end)).values
    np.testing.assert_array_equal(found, values.reshape(-1, 3)[first:end])


class Watched:
    def __init__(self, array):
        self.array, self.shape, self.dtype, self.most = array, array.shape, array.dtype, 0

    def __getitem__(self, index):
        self.most = max(self.most, (piece := self.array[index]).size)
        return piece


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(slices, "_CPU_POINTS", 60_000 // devices.core_count())
    monkeypatch.setattr(slices, "_GPU_POINTS", 60_000)


def test_files_are_read_a_slice_at_a_time(tmp_path, request):
    y = decays((3, 7, 431)).astype(np.float32)
    y[1, 2, 3, 4], start = np.nan, {"k": np.linspace(0.5, 2, 431) * np.ones((3, 7, 1))}
    options = {"p0": start, "nan_policy": "omit"}
    expected = jf.fit_batch(DECAY, X, y, sigma=abs(y) / 50, **options)
    request.getfixturevalue("small_slices")
    np.save(tmp_path / "y.npy", y)
    with pytest.importorskip("h5py").File(tmp_path / "y.h5", "w") as file:
        file["y"], file["sigma"] = y, abs(y) / 50
        for source in np.load(tmp_path / "y.npy", "r"), file["y"], (watched := Watched(y)):
            found = jf.fit_batch(DECAY, X, source, sigma=file["sigma"], **options)
            assert_same(found, expected)
    assert 0 < watched.most <= 60_000
    restored = pickle.loads(pickle.dumps(found))
    assert_same(restored, expected)
    with pytest.raises(ValueError, match="not pickled"):
        restored.data  # noqa: B018


class Variable(Watched):
    """As in netCDF4, whose arrays come with masks."""

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize("kind", [Watched, Variable])
def test_a_small_stored_array_keeps_its_mask(kind):
    y = np.ma.masked_greater(decays((40,)) + 99 * (np.arange(30) == 5), 50)
    found = jf.fit_batch(DECAY, X, kind(y), START)
    assert_same(found, jf.fit_batch(DECAY, X, y.filled(np.nan), START, nan_policy="omit"))


def test_nanosecond_stamps_in_a_file_are_refused_as_in_memory():
    x = np.tile(1_700_000_000_000_000_000 + 20 * np.arange(30), (9000, 1))
    with pytest.raises(ValueError, match="subtract its first value"):
        jf.fit_batch("a*x", Watched(x), np.ones(x.shape), [1])


def test_a_result_outlives_its_file(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "y.h5", "w") as file:
        file["y"] = y = decays((9000,))
        found = jf.fit_batch(DECAY, X, file["y"], START)
        np.testing.assert_array_equal(found.data.y, y)
    assert_same(pickle.loads(pickle.dumps(found)), found)
    with pytest.raises(ValueError, match="keep their file open"):
        found.data  # noqa: B018


def test_threads_keep_the_callers_precision():
    with jax.enable_x64(False):
        assert devices.on_all_cores(lambda _: jnp.result_type(float), "ab") == [np.float32] * 2


@pytest.mark.parametrize("loss", ["l2", "poisson"])
def test_data_on_a_device_are_checked_there(monkeypatch, take_accelerator_route, loss):
    y = np.random.default_rng(0).poisson(300 * decays((300,), 0)).astype(float)
    y[1, 4], y[2, 5], y[3] = np.nan, np.inf, np.nan
    options = {"p0": [300, 1, 300], "loss": loss, "nan_policy": "omit"}

    def fit(xp):
        sigma = None if loss == "poisson" else xp.asarray(np.sqrt(y + 1))
        with pytest.warns(jf.FitWarning, match="2 of 300"):
            return jf.fit_batch(DECAY, X.astype(">f8"), xp.asarray(y), sigma=sigma, **options)

    expected = fit(np)
    monkeypatch.setattr(columns, "_on_accelerator", lambda array: True)
    take_accelerator_route()
    assert_same(fit(jnp), expected)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, small_slices, terminal):
    screen, y = io.StringIO(), decays((9000,))
    screen.isatty, y[5] = lambda: terminal, np.nan
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_BAR", {**progress._BAR, "delay": 0, "mininterval": 0})
    with pytest.warns(jf.FitWarning):
        jf.fit_batch(DECAY, X, y, START)
    shown = screen.getvalue()
    assert "fits/s, 1 failed" in shown if terminal else not shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "tpu"}, "JAX has only"),
        ({"devices": [0]}, "some of jax.devices"),
        ({"devices": []}, "one or more"),
        ({"dtype": np.float16}, "float64 or float32"),
    ],
)
def test_bad_choices(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.fit_batch(DECAY, X, decays((4,)), START, **options)
