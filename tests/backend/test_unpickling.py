"""Results that the released commit pickled with JAX's float64 arrays, opened with the mode off."""

import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend import unpickling

FOLDER = Path(__file__).parent / "released"
MAKE = runpy.run_path(str(FOLDER / "make.py"))
STORED, THEN = pickle.loads((FOLDER / "c0c5749.pickle").read_bytes())


@pytest.fixture(autouse=True)
def mode_off():
    with jax.enable_x64(False):
        yield


@pytest.mark.parametrize("name", THEN)
def test_a_result_opens_in_float64(name):
    found = MAKE["readings"](name, pickle.loads(STORED)[1][name])
    for now, then in zip(found, THEN[name], strict=True):
        assert isinstance(now, np.ndarray | np.generic) and now.dtype == then.dtype
        np.testing.assert_allclose(now, then, rtol=1e-12)


def test_a_users_own_arrays_open_as_jax_makes_them_and_nothing_is_kept():
    before, _, after = pickle.loads(STORED)
    assert all(isinstance(a, jax.Array) and a.dtype == np.float32 for a in (before, after))
    assert not unpickling._notes


def test_jax_arrays_stay_where_nothing_is_rounded():
    narrow = pickle.loads(pickle.dumps(jf.ensemble.box(jnp.arange(5.0)))).mean
    with jax.enable_x64(True):
        wide = pickle.loads(STORED)[1]["solution"].value
    assert isinstance(narrow, jax.Array) and narrow.dtype == np.float32
    assert isinstance(wide, jax.Array) and wide.dtype == np.float64


@pytest.mark.thorough
def test_the_load_may_be_what_imports_jaxfit():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[1]['solution'].x['a'].dtype)"
    run = subprocess.run(
        [sys.executable, "-c", code], input=STORED, capture_output=True, check=True
    )
    assert run.stdout.strip() == b"float64"
