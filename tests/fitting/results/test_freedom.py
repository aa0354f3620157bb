import pickle

import numpy as np
import pytest
from scipy import stats

import jaxfit as jf


def test_separate_sets_keep_their_own_intervals_and_bands():
    rng, x = np.random.default_rng(0), np.arange(30.0)
    sets = [jf.Dataset("a + b*x", x[:n], rng.normal(x[:n], n), name=f"n{n}") for n in (5, 30)]
    joint, alone = jf.fit_joint(sets, separate=["a", "b"]), jf.fit("a + b*x", x[:5], sets[0].y)
    assert joint.confidence_intervals()["b_n5"] == pytest.approx(alone.confidence_intervals()["b"])
    for kind in "confidence", "prediction":
        np.testing.assert_allclose(joint["n5"].band(x, kind=kind), alone.band(x, kind=kind), 1e-5)


def test_a_difference_of_means_has_welchs_interval():
    rng = np.random.default_rng(1)
    first, second = rng.normal(0, 3, 4), rng.normal(1, 1, 12)
    sets = [jf.Dataset("a + 0*x", first, first), jf.Dataset("b + 0*x", second, second)]
    result = jf.fit_joint(sets, tied={"b": "a + gap"})
    peer = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    for method in "wald", "profile":
        assert result.confidence_intervals(method=method)["gap"] == pytest.approx(peer, rel=1e-3)


def test_intervals_outlast_the_model():
    x = np.arange(20.0)
    result = jf.fit(lambda x, a: a * x, x, x + np.sin(x), [1], noise=jf.noise.AR1())
    assert (
        pickle.loads(pickle.dumps(result)).confidence_intervals() == result.confidence_intervals()
    )


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["joint", "drift", "power"])
def test_intervals_cover_with_few_points(kind):
    rng, model, p0 = np.random.default_rng(0), "a*exp(-k*x) + c", {"a": 1, "k": 1, "c": 0.1}
    x = np.linspace(0, 4, {"joint": 5, "drift": 40, "power": 12}[kind])
    mean, noise = np.exp(-0.8 * x) + 0.1, rng.normal(size=(3000, len(x)))
    if kind == "joint":
        t = np.linspace(0, 4, 100)
        other = jf.Dataset("b*exp(-k*x)", t, rng.normal(np.exp(-0.8 * t), 0.1, (3000, 100)))
        result = jf.fit_joint([jf.Dataset(model, x, mean + 0.01 * noise), other], p0 | {"b": 1})
    elif kind == "drift":
        factor = np.linalg.cholesky(0.6 ** abs(np.subtract.outer(range(40), range(40))))
        result = jf.fit_batch(model, x, mean + 0.02 * noise @ factor.T, p0, noise=jf.noise.AR1())
    else:
        y = mean * (1 + 0.05 * noise)
        result = jf.fit_batch(model, x, y, p0, noise=jf.noise.Proportional(None))
    low, high = result.confidence_intervals()["k"]
    assert 0.93 <= np.mean((low < 0.8) & (high > 0.8)) <= 0.97
