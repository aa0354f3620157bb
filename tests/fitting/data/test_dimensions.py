"""Named dimensions against the same numbers in plain arrays."""

import itertools

import numpy as np
import pytest
import xarray as xr

import jaxfit as jf

T, MODEL = np.arange(8) / 2, "a*exp(-x/tau)"
RNG = np.random.default_rng(0)
TAU = xr.DataArray(RNG.uniform(1, 3, (8, 8)), dims=("row", "column"))
TIME = xr.DataArray(T, coords={"t": T})
SIGMA = xr.DataArray(RNG.uniform(1, 2, (8, 8)), dims=("t", "column"))
CUBE = 200 * np.exp(-TIME / TAU) + RNG.normal(size=(8, 8, 8))  # all axes have one length


@pytest.mark.parametrize("order", [*itertools.permutations(CUBE.dims)])
def test_any_order_of_dimensions_gives_the_same_maps(order):
    cube, batch = CUBE.transpose(*order), [name for name in order if name != "t"]
    found = jf.fit_batch(MODEL, cube.t, cube, {"a": 150, "tau": TAU}, sigma=SIGMA)
    y, sigma = (a.broadcast_like(cube).transpose(*batch, "t").values for a in (cube, SIGMA))
    expected = jf.fit_batch(MODEL, T, y, [150, 2], sigma=sigma)
    np.testing.assert_allclose(found.params["tau"], expected.params["tau"], 1e-6)
    np.testing.assert_allclose(found.stderr["tau"], expected.stderr["tau"], 1e-5)
    np.testing.assert_allclose(found.predict(cube.t), expected.predict(T), 1e-6)


def test_plain_values_of_a_coordinate_choose_its_axis():
    np.testing.assert_allclose(jf.fit_batch(MODEL, T, CUBE, [150, 2]).params["tau"], TAU, 0.05)


def test_one_fit_lines_its_variables_up_by_name():
    u, v = xr.DataArray(T, dims="u"), xr.DataArray(T**2, dims="v")
    result = jf.fit("a*u + b*v", {"u": u, "v": v}, (2 * u + 3 * v).transpose("v", "u"))
    assert result.params == pytest.approx({"a": 2, "b": 3})


def test_what_cannot_be_lined_up_is_refused():
    with pytest.raises(ValueError, match="different coordinates along 't'"):
        jf.fit_batch(MODEL, TIME[::-1], CUBE)
    with pytest.raises(ValueError, match="could run along any of"):
        jf.fit_batch("a*u + b*v", {"u": TAU.row, "v": CUBE.t}, CUBE)
