"""A row of a batch is the fit of that row."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxfit as jf

X, DECAY, START = np.linspace(0.1, 4, 16), "a*exp(-k*x)", {"a": 2.0, "k": 1.0}
RNG = np.random.default_rng(0)
RATES = np.linspace(0.3, 0.9, 6).reshape(2, 3, 1)
Y = 3 * np.exp(-RATES * X) + RNG.normal(0, 0.02, (2, 3, 16))
SIGMA = RNG.uniform(0.01, 0.03, Y.shape)
thorough = pytest.mark.thorough


def at(value):
    """The part of an argument that belongs to the fit [1, 2]."""
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts = {key: at(item) for key, item in items}
        return parts if isinstance(value, dict) else tuple(parts.values())
    return value[1, 2] if np.shape(value)[:2] == (2, 3) else value


@pytest.mark.parametrize(
    "given",
    [
        {"x": X + RATES / 9, "y": np.ma.array(Y, mask=SIGMA > 0.028), "sigma": SIGMA},
        {"sigma": 0.02, "fixed": {"a": 3 + RATES[..., 0] / 99}},
        pytest.param({"priors": {"k": (RATES[..., 0], 0.01)}}, marks=thorough),
        pytest.param({"sigma": 0.02, "sigma_x": SIGMA}, marks=thorough),
        pytest.param({"noise": jf.noise.AR1()}, marks=thorough),
        pytest.param({"noise": jf.noise.Covariance(np.eye(16) / 2500 + 1e-4)}, marks=thorough),
        pytest.param({"y": np.rint(30 * Y), "loss": "poisson"}, marks=thorough),
        pytest.param({"model": f"(1 + 1j)*{DECAY}", "y": Y + 1j * (Y + SIGMA)}, marks=thorough),
        pytest.param({"model": lambda x, a, k: float(a) * np.exp(-float(k) * x)}, marks=thorough),
        pytest.param(
            {
                "model": lambda x, a, k: [a * np.exp(-k * x), 2 * a * np.exp(-k * x)],
                "y": np.stack([Y, 2 * Y + SIGMA], 2),
            },
            marks=thorough,
        ),
    ],
)
def test_a_row_is_the_fit_of_that_row(given):
    given = {"model": DECAY, "x": X, "y": Y, "p0": START} | given
    batch = jf.fit_batch(**given)
    alone = jf.fit(**at(given))
    for row in batch[1, 2], batch[-1][1:][1]:
        assert type(row) is jf.FitResult and row.status is jf.Status.CONVERGED
        assert row.params == pytest.approx(alone.params, rel=1e-5)
        assert (row.dof, row.origin) == (alone.dof, "given") and "Converged" in repr(row)
        for name in "covariance", "aic", "r_squared", "correlation":
            np.testing.assert_allclose(getattr(row, name), getattr(alone, name), 1e-3)
        np.testing.assert_allclose(row.residuals, alone.residuals, atol=1e-4)
    np.testing.assert_allclose(row.band([1.0, 2]), alone.band([1.0, 2]), 1e-4)
    np.testing.assert_allclose(batch.residuals[1, 2], row.residuals, atol=1e-9)
    if "fixed" not in given:
        ends = (each.confidence_intervals(method="profile")["k"] for each in (row, alone))
        np.testing.assert_allclose(*ends, 1e-4)


@pytest.fixture(scope="module")
def stack():
    coords = {"row": ["A", "B"], "depth": ("depth", [5.0, 6, 7], {"units": "m"}), "time": X}
    coords |= {"lat": (("row", "depth"), RATES[..., 0]), "run": 7}
    y = xr.DataArray(Y, coords, ("row", "depth", "time")).transpose("time", ...)
    return y, jf.fit_batch(DECAY, y["time"], y, START)


@pytest.mark.parametrize(
    "key", [1, np.s_[:, 1], np.s_[:, ::-2], RATES[..., 0] > 0.5, ([0, 1], [2, 0]), np.s_[:0]]
)
def test_a_batch_is_indexed_as_an_array_is(stack, key):
    _, batch = stack
    part = batch[key]
    np.testing.assert_array_equal(part.params["k"], batch.params["k"][key])
    np.testing.assert_array_equal(part.data.y, Y[key])
    np.testing.assert_array_equal(part.to_xarray()["lat"], RATES[..., 0][key])
    assert len(part) == len(Y[key]) and len(part.to_frame()) == part.success.size and repr(part)
    if len(part):
        np.testing.assert_allclose(part.predict(X), batch.predict(X)[key])


def test_a_stack_keeps_its_dimensions_and_coordinates(stack):
    y, batch = stack
    maps = pickle.loads(pickle.dumps(batch)).to_xarray()
    xr.testing.assert_identical(
        maps["k"], y.isel(time=0, drop=True).copy(data=batch.params["k"]).rename("k")
    )
    one = maps.sel(row="B", depth=7)
    assert one["covariance"].sel(parameter_i="k", parameter_j="k") == batch[1, 2].stderr["k"] ** 2
    xr.testing.assert_identical(batch[1, 2].to_xarray(), one)
    assert batch.to_frame().loc[("B", 7.0), "k"] == one["k"]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["A1", "A2", "B1"], name="well"),
        pd.date_range("2026-01-01", periods=3, tz="Asia/Tokyo"),
        pd.MultiIndex.from_arrays([[1, 1, 2], ["x", "y", "x"]], names=["plate", None]),
    ],
)
def test_a_frame_keeps_its_index(index):
    batch = jf.fit_batch(DECAY, X, pd.DataFrame(Y[0], index), START)
    pd.testing.assert_index_equal(batch.to_frame().index, index, check_freq=False)
    assert batch[[2, 0]].to_frame().index.equals(index[[2, 0]])
    assert batch.to_xarray()["k"].shape == (3,)


def test_a_row_of_a_global_fit_keeps_the_errors_of_the_whole():
    y = RATES[0] * 9 * np.exp(-X) + RNG.normal(0, 0.02, (3, 16))
    batch = jf.fit_batch(DECAY, X, y, START, shared="k")
    row, ends = batch[1], np.array(batch.confidence_intervals()["a"])
    np.testing.assert_allclose(row.confidence_intervals()["a"], ends[:, 1])
    np.testing.assert_allclose(row.band(X), np.array(batch.band(X))[:, 1])
    assert row.rss == pytest.approx(batch.row_rss[1]) and "Converged" in repr(row)
    with pytest.raises(ValueError, match="whole of a global fit"):
        batch[:2].confidence_intervals(method="profile")


def test_failed_rows_lost_data_and_bad_keys(tmp_path):
    y = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", float, (20000, 16))
    y[:], y[1] = Y[0, 0], np.nan
    with pytest.warns(jf.FitWarning):
        batch = jf.fit_batch("a*x", X, y, [1.0])
    np.testing.assert_array_equal(batch[-1].data.y, Y[0, 0])
    assert not batch[1].success and np.isnan(batch[1].params["a"]) and "NOT" in repr(batch[1])
    batch[:].save(tmp_path / "fits")
    np.testing.assert_array_equal(jf.load(tmp_path / "fits").data.y, y)
    row = pickle.loads(pickle.dumps(batch))[0]
    assert row and row.params == batch[0].params and [*map(type, batch[:2])] == [jf.FitResult] * 2
    for error, call in [
        (ValueError, lambda: row.residuals),
        (IndexError, lambda: batch[20000]),
        (TypeError, lambda: batch["a"]),
        (TypeError, lambda: row[0]),
    ]:
        with pytest.raises(error):
            call()


def test_a_labelled_mask_is_matched_by_its_labels():
    x, slopes = np.arange(4.0), np.array([[1, 2], [3, 4]])
    y = slopes[..., None] * x + [0.1, -0.1, 0, 0]
    batch = jf.fit_batch("a*x", x, pd.DataFrame(y.reshape(4, 4), [*"pqrs"]), [1])
    ranked = batch.to_frame().sort_values("a", ascending=False)
    assert list(batch[ranked["a"] > 3.5].to_frame().index) == ["s"]
    stack = xr.DataArray(y, {"u": [1, 2], "v": [5, 6], "x": x}, ("u", "v", "x"))
    batch = jf.fit_batch("a*x", x, stack, [1])
    turned = batch.to_xarray()["a"].T[::-1]
    assert batch[abs(turned - 2) < 0.5].params["a"] == pytest.approx([2], abs=0.05)
