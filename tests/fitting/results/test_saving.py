"""A saved result comes back whole, and a file that is not one is refused."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxfit as jf
from jaxfit.fitting.results import saving

X, DECAY, START = np.linspace(0.1, 4, 16), "a*exp(-k*x)", {"a": 2.0, "k": 1.0}
WAVE = np.cos(50 * X) / 50
Y = 3 * np.exp(-0.5 * X) + WAVE
ROWS = np.array([Y, 2 * Y - WAVE, Y / 2 + WAVE])
SAMPLES = Path(__file__).parent / "saved"


def decay(x, a, k):
    return a * np.exp(-k * x)


class Gamma(jf.noise.Noise):
    def variance(self, mean):
        return mean**2

    def deviance(self, y, mean):
        return 2 * (y / mean - 1 - jnp.log(y / mean))


def one(model=DECAY, x=X, y=Y, p0=START, **options):
    return lambda: jf.fit(model, x, y, p0, **options)


def many(y=ROWS, **options):
    return lambda: jf.fit_batch(DECAY, X, y, START, **options)


def failure():
    with pytest.raises(jf.FitError) as caught:
        jf.fit(DECAY, X, Y, [20, 9], max_steps=1, search=False)
    return caught.value.result


def joint(model=DECAY):
    first = jf.Dataset(model, X, Y, name="signal")
    second = jf.Dataset(DECAY, X, np.rint(30 * Y), loss="poisson", name="counts")
    return jf.fit_joint([first, second], START, separate="a")


STACK = xr.DataArray(
    ROWS, {"well": ["A", "B", "$"], "x": X, "day": np.datetime64("2026-01-02")}, ("well", "x")
)
KINDS = {
    "plain": one(y=np.ma.array(Y, mask=X > 3.9), sigma=0.02, bounds={"k": (0, None)}),
    "library": one(jf.models.exponential("s_") + "c", p0=None, tied={"c": "s_rate/99"}),
    "frame": many(pd.DataFrame(ROWS, pd.date_range("2026-03-28", periods=3, tz="Europe/Berlin"))),
    "stack": many(STACK, priors={"k": (0.5, 0.01)}),
    "global": many(shared="k"),
    "row": lambda: many(shared="k")()[1],
    "failure": failure,
    "named": one("a*exp(-k*t)", {"t": X}, weights=1 + X, fixed={"a": 3}),
    "complex": one(f"(1 + 1j)*{DECAY}", y=Y + 1j * (Y - 2 * WAVE)),
    "orthogonal": one(sigma=0.02, sigma_x=0.01),
    "robust": one(loss="huber"),
    "l1": one(loss="l1"),
    "poisson": one(y=np.rint(30 * Y), loss="poisson"),
    "binomial": one(f"{DECAY}/4", y=np.rint(5 * Y), noise=jf.noise.Binomial(20)),
    "power": one(noise=jf.noise.Proportional(None)),
    "drift": many(noise=jf.noise.AR1()),
    "covariance": one(noise=jf.noise.Covariance(np.eye(16) / 2500 + 1e-4)),
    "ode": lambda: one(jf.models.ode({"A": "-k*A"}, {"A": "a"}))(),
    "joint": joint,
    "member": lambda: joint()["counts"],
    "density": lambda: jf.fit_density("exp(-x/tau)", Y, range=(0, np.inf)),
}
QUICK = "joint", "plain", "library", "frame", "global", "failure"


def assert_whole(opened, result, rtol=1e-12):
    assert type(opened) is type(result) and opened.tied == result.tied
    pd.testing.assert_frame_equal(opened.to_frame(), result.to_frame(), rtol=rtol)
    if result.loss == "events":
        np.testing.assert_allclose(opened.band(X), result.band(X), rtol)
        return
    np.testing.assert_allclose(opened.residuals, result.residuals, rtol, rtol)
    if result.datasets:
        opened, result = opened["signal"], result["signal"]
    if np.all(result.success) and result.loss != "l1":
        x = result.data.x
        np.testing.assert_allclose(opened.band(x), result.band(x), rtol)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[] if k in QUICK else pytest.mark.thorough) for k in KINDS]
)
def test_every_kind_of_result_comes_back_whole(tmp_path, kind):
    (result := KINDS[kind]()).save(path := tmp_path / "fit")
    jf.load(path).save(path)
    assert_whole(opened := jf.load(path), result)
    assert (
        repr(opened) == repr(result)
        and opened.model.components.keys() == result.model.components.keys()
    )
    xr.testing.assert_identical(opened.to_xarray(), result.to_xarray())
    if np.all(result.success) and not result.shared:
        options = {"method": "bootstrap", "count": 40}
        np.testing.assert_equal(*(r.confidence_intervals(**options) for r in (opened, result)))


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.jaxfit")), ids=lambda path: path.stem)
def test_a_sample_of_each_version_opens(path):
    """The samples were made by `KINDS[kind]().save(...)`, and must never be made again."""
    opened, fresh = jf.load(path), KINDS[path.stem.partition("-")[2]]()
    for name in "covariance", "aic", "residuals":
        np.testing.assert_allclose(getattr(opened, name), getattr(fresh, name), 1e-4, 1e-7)
    assert opened.table() == fresh.table()
    if fresh.datasets:
        opened, fresh = opened["counts"], fresh["counts"]
    np.testing.assert_allclose(opened.band(X), fresh.band(X), 1e-5)


def test_the_present_version_has_a_sample():
    assert (SAMPLES / f"{saving.VERSION}-plain.jaxfit").exists()


@pytest.mark.parametrize("function", [decay, lambda x, a, k: decay(x, float(a), float(k))])
def test_a_function_is_passed_again_and_checked(tmp_path, function):
    (result := jf.fit_batch(function, X, ROWS, START)).save(path := tmp_path / "fit")
    bare = jf.load(path)
    assert bare.table() == result.table() and repr(bare) == repr(result)
    with pytest.raises(ValueError, match=r"jf\.load\(path, model\)"):
        bare.predict(X)
    assert_whole(jf.load(path, function), result, 1e-7)
    with pytest.raises(ValueError, match="not the model that was fitted"):
        jf.load(path, lambda x, a, k: 1.000001 * function(x, a, k))
    with pytest.raises(ValueError, match="the fit had a, k"):
        jf.load(path, lambda x, k, a: function(x, a, k))


@pytest.mark.thorough
def test_so_are_those_of_a_joint_fit_and_a_density(tmp_path):
    (result := joint(decay)).save(path := tmp_path / "fit")
    assert jf.load(path).table() == result.table()
    assert_whole(jf.load(path, [decay, DECAY]), result, 1e-7)
    with pytest.raises(ValueError, match="not the model"):
        jf.load(path, [lambda x, a, k: decay(x, a, 2 * k), DECAY])
    (result := jf.fit_density(decay, Y, range=(0, 9), fixed={"a": 1})).save(path)
    assert_whole(jf.load(path, decay), result, 1e-7)


def test_one_data_set_of_a_joint_fit_opens_without_the_functions(tmp_path):
    (result := joint(decay)["signal"]).save(path := tmp_path / "fit")
    jf.load(path).save(path)
    bare = jf.load(path)
    assert repr(bare) == repr(result) and bare.to_dict() == result.to_dict()
    assert bare.confidence_intervals() == result.confidence_intervals()
    with pytest.raises(ValueError, match=r"jf\.load\(path, model\)"):
        bare.predict(X)


def test_a_model_that_is_passed_needlessly_is_checked_too(saved):
    assert jf.load(saved, decay).params == jf.load(saved).params
    with pytest.raises(ValueError, match="not the model that was fitted"):
        jf.load(saved, f"{DECAY} + 1e-6")


def test_so_is_a_noise_model_of_ones_own(tmp_path):
    (result := one(noise=Gamma())()).save(path := tmp_path / "fit")
    assert repr(jf.load(path)) == repr(result)
    with pytest.raises(ValueError, match=r"noise=Gamma\(\)"):
        jf.load(path).confidence_intervals(method="profile")
    assert_whole(jf.load(path, noise=Gamma()), result)


@pytest.fixture
def saved(tmp_path):
    one()().save(path := tmp_path / "fit.jaxfit")
    return path


def rewritten(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for each, content in members.items():
            archive.writestr(each, change(content) if each == name else content)
    return path


def test_the_numbers_can_be_read_without_jaxfit(saved):
    index = json.loads(np.load(saved)["result.json"])
    assert index["summary"]["params"] == jf.load(saved).params and index["version"] == 1


def test_a_damaged_file_never_opens_with_other_numbers(saved):
    original, expected = saved.read_bytes(), jf.load(saved)
    for place in np.random.default_rng(0).integers(len(original), size=60):
        flipped = original[:place] + bytes([original[place] ^ 4]) + original[place + 1 :]
        saved.write_bytes(original[:place])
        with pytest.raises(ValueError, match="damaged"):
            jf.load(saved)
        saved.write_bytes(flipped)
        try:
            opened = jf.load(saved)
        except ValueError as error:
            assert "damaged" in str(error)
        else:  # the byte was a date or the like
            assert opened.to_dict() == expected.to_dict() and (opened.data.y == Y).all()


def test_a_newer_file_a_pickle_and_an_unknown_type_are_refused(saved):
    original, objects = saved.read_bytes(), io.BytesIO()
    np.save(objects, np.array([None]))
    for name, change, message in [
        ("result.json", lambda s: s.replace(b'"version": 1', b'"version": 99'), "99.*upgrade"),
        ("result.json", lambda s: s.replace(b'"Formula"', b'"Function"'), "damaged"),
        ("arrays/0.npy", lambda s: objects.getvalue(), "damaged.*allow_pickle"),
    ]:
        saved.write_bytes(original)
        with pytest.raises(ValueError, match=message):
            jf.load(rewritten(saved, name, change))
    saved.write_bytes(pickle.dumps(one()()))
    with pytest.raises(ValueError, match="no saved result"):
        jf.load(saved)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def full(*args, **options):
        raise OSError("the disk is full")

    original = saved.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="full"):
        many()().save(saved)
    assert saved.read_bytes() == original and [*saved.parent.iterdir()] == [saved]
