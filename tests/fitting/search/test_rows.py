"""An accelerator searches as the host does, and nothing crosses for each point but the data."""

import collections

import jax
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend import tiering
from jaxfit.backend.tiering import Tiered
from jaxfit.backend.tracing.roles import Role
from jaxfit.fitting import chunks, columns, resident
from jaxfit.fitting.search import conventions, search, table
from jaxfit.fitting.search.candidates import Axis, Drawing, Draws, Form, Hints, Scales
from jaxfit.fitting.search.emptiness import is_empty
from jaxfit.fitting.search.starts import find_starts
from jaxfit.fitting.strategy import doubt, steps

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")

PEAK = "a*exp(-(x - m)^2/(2*s^2)) + c"
PLACE, RATE = Role(np.array([1.0, 0]), 1, True, False), Role(np.array([-1.0, 0]), 0.5, False, True)


def peaks(rows, points, own_x=False):
    """x, counts of which every fifth row holds only noise, and the true parameters."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (rows, points)) if own_x else np.linspace(0, 10, points)
    a, m, s, c = truth = rng.uniform([200, 2, 0.5, 20], [400, 8, 1, 40], (rows, 4)).T[..., None]
    a[::5] = 0
    counts = rng.poisson(a * np.exp(-((x - m) ** 2) / (2 * s**2)) + c).astype(np.uint16)
    return x, counts, truth[..., 0].T


@pytest.fixture
def reduce_on_device(monkeypatch, take_accelerator_route):
    """Once this is called, even a small table is resident, and is reduced in several chunks."""

    def take():
        take_accelerator_route()
        monkeypatch.setattr(table, "_LEAST_RESIDENT", 2)
        monkeypatch.setattr(table, "_REDUCED_POINTS", 1 << 9)

    return take


@pytest.mark.parametrize("own_x", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_each_reduction_gives_what_the_host_does(monkeypatch, reduce_on_device, own_x):
    x, y, truth = peaks(21, 96, own_x)
    jitter = np.random.default_rng(1).random(y.shape)  # or the largest residuals could be equal
    y = np.ma.array(y + jitter, mask=jitter < 0.1) if own_x else y + jitter
    rows, answers = np.arange(20, 0, -1), []
    values, forms = truth[rows], (Form.of(PLACE), Form.of(RATE))

    @np.errstate(all="ignore")
    def reductions(executor, *_):
        ((_, own, _),) = table.SearchTable.over(executor, np.arange(21))
        signal, flipped = own.signal(rows, values), values * [2, 1, -1, 3]
        found = [
            own.magnitude(rows),
            own.reduce(search._extents, np.arange(21)),
            own.reduce(search._whiteness, rows, signal, np.ones(20), tonal=True),
            own.reduce(search._strongest, rows[rows % 5 > 0], values[rows % 5 > 0], variable=0),
            jax.tree.map(np.sort, own.reduce(search._hints, rows, signal, forms=forms)),
            own.reduce(conventions._compared, rows, values, flipped, linear=(0, 3)),
            is_empty(own, rows, signal),
        ]
        np.testing.assert_allclose(found[-2][0], values * [1, 1, -1, 1], atol=1e-9)
        np.testing.assert_array_equal(found[-1], rows % 5 == 0)
        answers.append((own.resident, jax.tree.leaves(found)))
        raise InterruptedError

    monkeypatch.setattr(steps, "find_starts", reductions)
    for change_route in list, reduce_on_device:
        change_route()
        with pytest.raises(InterruptedError):
            jf.fit_batch(PEAK, x, y, loss="poisson")
    assert [is_resident for is_resident, _ in answers] == [False, True]
    for expected, found in zip(*(leaves for _, leaves in answers), strict=True):
        np.testing.assert_allclose(found, expected, 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize("capacity", [2, 8])
def test_compiled_code_draws_the_hosts_candidates(each_mode, capacity):
    rng = np.random.default_rng(0)
    hints = Hints([rng.uniform(0, 9, (5, 8))], [rng.uniform(1, 3, (5, 8))])
    bounds = np.array([[[-np.inf, 0, 1, 0], [5, np.inf, 2, 1]]])
    scales = Scales([Axis.of(rng.uniform(0, 9, (5, 30)))], rng.uniform(1, 2, (5, 2)), hints, bounds)
    roles = {0: PLACE, 1: RATE, 2: Role(None, 1, False, False)}
    is_new, base = rng.random((4, 4)) < 0.7, rng.random((5, 4))
    drawing = Drawing(roles, Draws(0, 4, 16, 4), is_new, scales, base)
    with jax.enable_x64(), np.errstate(all="ignore"):
        drawn = np.concatenate([drawing.chunk(first, capacity) for first in range(0, 20, capacity)])
        np.testing.assert_allclose(drawn[:20], drawing.candidates(), 1e-12, 1e-13)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["counts", "own x", "robust", "on the device"])
def test_a_search_ends_where_it_does_on_the_cpu(monkeypatch, reduce_on_device, kind):
    x, y, truth = peaks(60, 32, kind == "own x")
    options = {"loss": "huber" if kind == "robust" else "poisson", "bounds": {"c": (1, None)}}
    expected, real = jf.fit_batch(PEAK, x, y, **options), truth[:, 0] > 0
    reduce_on_device()
    monkeypatch.setattr(search, "_MOST_ON_HOST", 1)
    monkeypatch.setattr(search, "_JOBS_FOR_ALL", 1)
    monkeypatch.setattr(doubt, "_BLOCK", 16)
    monkeypatch.setattr(columns, "_on_accelerator", lambda _: True)
    result = jf.fit_batch(PEAK, x, jax.device_put(y) if kind == "on the device" else y, **options)
    assert result.success[real].all()
    for name in result.names:
        gap = abs(result.params[name] - expected.params[name]) / expected.stderr[name]
        assert gap[real].max() < 0.01


@pytest.mark.thorough
def test_only_the_counts_cross_for_each_point_and_no_candidate_does(monkeypatch, reduce_on_device):
    (x, y, truth), crossed = peaks(64, 48), collections.Counter()

    def counting(function, way, kind):
        def call(*arguments):
            for array in jax.tree.leaves(arguments):
                if isinstance(array, kind) and array.ndim > 1:
                    crossed[way, array.shape[1:]] += array.nbytes
            return function(*arguments)

        return call

    def counted_search(executor, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "device_put", counting(jax.device_put, "up", np.ndarray))
            patch.setattr(Tiered, "_compiled", counting(Tiered._compiled, "up", np.ndarray))
            for module in chunks, resident, table:
                patch.setattr(module, "fetched", counting(module.fetched, "down", jax.Array))
            found = find_starts(executor, *arguments)
        assert crossed["up", (length := executor.length,)] == 2 * len(y) * length
        assert crossed["down", (5,)] and not crossed["down", (length,)] + crossed["up", (64, 4)]
        return found

    reduce_on_device()
    monkeypatch.setattr(search, "_MOST_ON_HOST", 0)
    monkeypatch.setattr(search, "_JOBS_FOR_ALL", 1)
    monkeypatch.setattr(steps, "find_starts", counted_search)
    with tiering.mode("compile"):
        assert jf.fit_batch(PEAK, x, y).success[truth[:, 0] > 0].all() and crossed
