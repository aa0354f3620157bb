"""An accelerator's route gives the CPU's answers, and fetches a field only when it is read."""

import pickle

import numpy as np
import pytest

import jaxfit as jf
from jaxfit.fitting.estimates import Estimates, packed_columns
from jaxfit.fitting.execute import slices
from jaxfit.fitting.resident import Resident

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")

x = np.linspace(0, 5, 24)
COUNTS = np.random.default_rng(0).poisson(400 * np.exp(-x) + 50, (90, x.size)).astype(np.uint16)


def fit(y=COUNTS, model="a*exp(-k*x) + c", p0=(300, 1.2, 40), **options):
    return jf.fit_batch(model, x, y, p0, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "poisson", "dtype": np.float32, "y": COUNTS.astype(">u2")},
        {"loss": "huber", "y": np.where(np.arange(90)[:, None] == 7, np.nan, COUNTS)},
        pytest.param({"p0": None}, marks=pytest.mark.thorough),
        {"model": lambda x, a, k, c: a * np.exp(-float(k) * x) + c},
        pytest.param({"bounds": {"k": (1.01, 2)}, "dtype": np.float32}, marks=pytest.mark.thorough),
    ],
)
def test_the_answers_are_those_of_the_cpu(monkeypatch, take_accelerator_route, options):
    expected = fit(**options)
    take_accelerator_route()
    monkeypatch.setattr(slices, "_GPU_POINTS", 40 * x.size)
    result = fit(**options)
    assert isinstance(result._estimates, Resident)
    one, copy = result[41], pickle.loads(pickle.dumps(result))
    for found in result, copy:
        np.testing.assert_array_equal(found.status, expected.status)
        for name in expected.names:
            np.testing.assert_allclose(found.params[name], expected.params[name], 1e-4)
        np.testing.assert_allclose(found.covariance, expected.covariance, 1e-3, 1e-6)
    np.testing.assert_array_equal(one.covariance, result.covariance[41])


def test_a_field_stays_in_its_precision_until_it_is_read(take_accelerator_route):
    take_accelerator_route()
    result = fit(dtype=np.float32)
    found = result._estimates
    assert result.success.all() and (result.stderr["k"] < result.params["k"]).all()
    assert found.waiting.keys() >= {"correlation", "column_norms", "steps", "rounding", "rank"}
    assert {a.dtype for chunk in found.chunks.values() for a in chunk.values()} == {np.dtype("f4")}
    assert result.covariance.dtype == float and "correlation" not in found.waiting


@pytest.mark.parametrize("seed", range(20))
def test_any_edits_leave_what_they_would_on_the_host(seed):
    rng = np.random.default_rng(seed)

    def pair(count):
        plain, held = Estimates.zeros(count, 2), Resident.zeros(count, 2)
        plain.buffer[:] = rng.normal(size=plain.buffer.shape)
        held.store(
            slice(0, count),
            {n: plain.buffer[:, at].T.copy() for n, at in packed_columns(2).items()},
        )
        held.buffer[:, -5:] = plain.buffer[:, -5:]
        for name in rng.choice([*held.waiting], rng.integers(2)):
            setattr(plain, name, 7), setattr(held, name, 7)
        return plain, held

    plain, held = pair(20)
    for _ in range(12):
        rows = rng.permutation(20)[: rng.choice([1, 2, 9, 19])]
        new, new_held = pair(len(rows))
        match rng.choice(
            ["resident", "plain", "blank", "read", "move"], p=[0.3, 0.2, 0.2, 0.05, 0.25]
        ):
            case "resident":
                plain[rows], held[rows] = new, new_held
            case "plain":
                plain[rows], held[rows] = new, new
            case "blank":
                plain.blank(rows[:2]), held.blank(rows[:2])
            case "read":
                plain.correlation[3] = held.correlation[3] = 0.5
            case "move":
                plain[rows], held[rows] = plain[rows[::-1]], held[rows[::-1]]
        np.testing.assert_array_equal(held[rows].packed, plain[rows].packed)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(held)).buffer, plain.buffer)


def test_a_failed_row_does_not_fetch_the_correlations_of_the_others(take_accelerator_route):
    take_accelerator_route()
    result = fit(np.where(np.arange(90)[:, None] == 7, np.nan, COUNTS))
    assert result.success.sum() == 89 and "correlation" in result._estimates.waiting
