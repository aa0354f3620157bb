import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import jaxfit as jf

X = np.linspace(0, 5, 40)
NOISE = np.random.default_rng(0).normal(0, 0.3, (12, X.size))
HEIGHTS = np.linspace(2, 4, 12)[:, None]
pytestmark = pytest.mark.mode("interpret")


def stacked(formula, y, *start, **options):
    """The same problem as one fit, with a for each row written as a0, a1, ..."""
    rows = len(y)
    heights = " + ".join(f"a{i}*(row == {i})" for i in range(rows))
    x = {"x": np.tile(X, rows), "row": np.arange(rows).repeat(X.size)}
    return jf.fit(formula.replace("a*", f"({heights})*"), x, y.ravel(), *start, **options)


@pytest.mark.parametrize(
    ("rows", "tolerance"), [(2, 1e-3), pytest.param(12, 0.02, marks=pytest.mark.thorough)]
)
def test_profile_intervals_are_those_of_the_stacked_problem(rows, tolerance):
    y = (HEIGHTS * np.exp(-2 * X) + NOISE)[:rows]
    result = jf.fit_batch("a*exp(-k*x)", X, y, [3, 1], shared="k")
    whole = stacked("a*exp(-k*x)", y, [3] * rows + [1])
    ours, theirs = (r.confidence_intervals(method="profile") for r in (result, whole))
    assert np.all(abs(np.array(ours["k"])[:, 1] - theirs["k"]) < 1e-3 * whole.stderr["k"])
    assert np.all(abs(np.array(ours["a"])[:, 1] - theirs["a1"]) < tolerance * whole.stderr["a1"])


def test_a_tied_parameter_has_the_profile_of_the_one_that_it_follows():
    y = (HEIGHTS * np.exp(-2 * X) + NOISE)[:2]
    result = jf.fit_batch("a*exp(-k*x)", X, y, {"a": 3, "t": 1}, shared="t", tied={"k": "1/t"})
    ends = result.confidence_intervals(method="profile")
    np.testing.assert_allclose(ends["k"], 1 / np.array(ends["t"][::-1]))


def test_quantities_across_rows():
    y = (HEIGHTS * np.exp(-2 * X) + NOISE)[:3]
    result = jf.fit_batch("a*exp(-k*x)", X, y, [3, 1], shared="k")
    whole = stacked("a*exp(-k*x)", y, [3, 3, 3, 1])
    np.testing.assert_allclose(result.derived("a[0]/a[-1]"), whole.derived("a0/a2"), 1e-4)
    np.testing.assert_allclose(
        result.derived(lambda a: a[1] - a[0]), whole.derived("a1 - a0"), 1e-4
    )
    mean = result.derived(lambda a, k: jnp.mean(a / k), across=True)
    np.testing.assert_allclose(mean, whole.derived("(a0 + a1 + a2)/3/k"), 1e-4)
    with pytest.raises(IndexError):
        result.derived("a[3]")


@pytest.mark.parametrize(
    ("loss", "norm"),
    [
        ("huber", sm.robust.norms.HuberT()),
        pytest.param("bisquare", sm.robust.norms.TukeyBiweight(), marks=pytest.mark.thorough),
    ],
)
def test_a_robust_global_line_is_statsmodels(loss, norm):
    y = (2 * X + HEIGHTS + NOISE)[:4]
    y[:, 5::11] += 30
    result = jf.fit_batch("a*x + b", X, y, shared="a", loss=loss)
    design = np.c_[np.tile(X, 4), np.eye(4).repeat(X.size, 0)]
    theirs = sm.RLM(y.ravel(), design, norm).fit()
    values, errors = (np.r_[f["a"][0], f["b"]] for f in (result.params, result.stderr))
    assert np.all(abs(values - theirs.params) < 0.02 * theirs.bse)
    np.testing.assert_allclose(errors, theirs.bse, rtol=0.02)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"sigma": 0.03}])
def test_a_robust_global_decay_needs_no_start(options):
    y = HEIGHTS * np.exp(-2 * X) + NOISE / 10
    y[:, 5::11], y[3, 0] = 50, np.nan
    result = jf.fit_batch(
        "a*exp(-k*x)", X, y, shared="k", loss="cauchy", nan_policy="omit", **options
    )
    assert np.all(abs(result.params["k"] - 2) < 3 * result.stderr["k"]) and result.success.all()
    assert result.stderr["k"][0] < 0.02


@pytest.mark.parametrize("start", [{"c": 1}, pytest.param(None, marks=pytest.mark.thorough)])
def test_a_shared_step_is_that_of_the_stacked_problem(start):
    y = (HEIGHTS / 5 * (X > 3.1) + 1 + NOISE)[:3]
    result = jf.fit_batch("a*(x > c) + b", X, y, start, shared=("b", "c"))
    whole = stacked("a*(x > c) + b", y, {"c": 3})
    assert result.dof == whole.dof
    for field in "params", "stderr":
        ours, theirs = getattr(result, field), getattr(whole, field)
        assert [ours[n][1] for n in "abc"] == pytest.approx(
            [theirs[n] for n in ("a1", "b", "c")], 1e-3
        )
    ours, theirs = (r.confidence_intervals(method="profile")["c"] for r in (result, whole))
    np.testing.assert_allclose(np.array(ours)[:, 0], theirs)


def branching(x, a, b, c):
    return np.array([a + b if t > c else a for t in x])


@pytest.mark.parametrize("start", [[1, 1, 1], pytest.param(None, marks=pytest.mark.thorough)])
def test_a_step_that_cannot_be_traced_is_its_traced_twin(start):
    y = 1 + 3 * (X > 3.1) + NOISE[0]
    ours, theirs = (jf.fit(model, X, y, start) for model in (branching, "a + b*(x > c)"))
    assert ours.params == pytest.approx(theirs.params) and ours.stderr == pytest.approx(
        theirs.stderr, 1e-4
    )
    ends = [r.confidence_intervals(method="profile")["c"] for r in (ours, theirs)]
    np.testing.assert_allclose(*ends)


@pytest.mark.thorough
@pytest.mark.parametrize("shared", [(), "c"])
def test_such_steps_in_a_batch(shared):
    result = jf.fit_batch(
        branching, X, (1 + HEIGHTS * (X > 3.1) + NOISE)[:3], [1, 1, 1], shared=shared
    )
    np.testing.assert_allclose(result.params["c"], X[24:26].mean())
