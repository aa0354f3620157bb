import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import interpolate, optimize

import jaxfit as jf
from jaxfit import solvers

TARGET = 1.0
KEY = jax.random.key(0)


def wells(x):
    deep = 1.6 * jnp.exp(-0.05 * (3 * (x[0] + 3) ** 2 + (x[1] + 3) ** 2))
    return 2 - deep - jnp.exp(-0.1 * (3 * (x[0] - 3) ** 2 + (x[1] - 3) ** 2))


def test_fresh_lambdas_and_changed_globals_neither_compile_nor_go_stale(compilations, monkeypatch):
    counts = []
    for target in 1.0, 2.5, -4.0:
        monkeypatch.setitem(globals(), "TARGET", target)
        solution = jax.device_get(jf.minimize(lambda x: jnp.cosh(x - TARGET), 0))
        np.testing.assert_allclose(solution.x, target, 1e-9)
        counts.append(len(compilations))
    assert len(set(counts)) == 1


def test_two_wells_on_a_grid_match_scipy_on_the_formula():
    grid = np.linspace(-6, 6, 121)
    objective = jf.losses.interpolated([grid, grid], wells(np.meshgrid(grid, grid, indexing="ij")))
    for start in np.array([[4.0, 0.0], [0.0, -5.0], [-5.0, 2.0]]):
        solution = jf.minimize(objective, start, bounds=(-6, 6))
        expected = optimize.minimize(wells, 3 * np.sign(solution.x), tol=1e-9)
        assert solution.success
        np.testing.assert_allclose(solution.x, expected.x, atol=1e-4)
    assert np.isnan(objective(np.array([6.01, 0.0])))


def test_the_spline_matches_scipy_on_uneven_knots():
    rng = np.random.default_rng(0)
    knots, values = np.cumsum(rng.uniform(0.5, 1.5, 60)), rng.normal(size=60)
    points = rng.uniform(knots[25], knots[35], 20)  # where the end conditions have died out
    ours = jax.vmap(jf.losses.interpolated([knots], values))(points)
    np.testing.assert_allclose(ours, interpolate.CubicSpline(knots, values)(points), atol=1e-10)
    with pytest.raises(ValueError, match="must increase"):
        jf.losses.interpolated([knots[::-1]], values)


def test_solvers_without_derivatives_run_a_callback():
    def objective(x):
        shape = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(lambda x: np.hypot(1, x - 2), shape, x, vmap_method="sequential")

    solution = jf.minimize(objective, 0.0, solver=solvers.NelderMead())
    assert solution.success and abs(solution.x - 2) < 1e-6


def test_a_rule_that_gives_only_first_derivatives_is_enough():
    @jax.custom_vjp
    def bowl(x):
        return jnp.cosh(x - 2)

    bowl.defvjp(lambda x: (bowl(x), x), lambda x, weight: (weight * jnp.sinh(x - 2),))
    solution = jf.minimize(bowl, 0.0, solver=solvers.Newton())
    assert solution.success and abs(solution.x - 2) < 1e-8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"objective": lambda x: x}, ValueError, "one real scalar"),
        ({"args": np.ones(2)}, TypeError, "args must be a tuple"),
        ({"bounds": (np.zeros(3), None)}, ValueError, "bounds do not match"),
        ({"solver": solvers.LevenbergMarquardt()}, TypeError, "least_squares"),
        ({"solver": solvers.LBFGS}, TypeError, "instance"),
        ({"solver": solvers.ParticleSwarm(), "key": KEY}, ValueError, "finite bounds"),
        ({"solver": solvers.Multistart(), "bounds": (0, None)}, ValueError, "finite bounds"),
        ({"solver": solvers.DifferentialEvolution(), "bounds": (0, 1)}, ValueError, "key="),
        ({"solver": solvers.Optax(optax.adam)}, TypeError, "optimiser must be"),
        ({"solver": solvers.Optax(optax.sgd(1), batch_size=2), "key": KEY}, ValueError, "args"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        jf.minimize(**{"objective": jnp.sum, "x0": np.ones(2), **options})


def test_a_vmap_of_several_tiles_keeps_each_answer_history_and_slope_in_its_row():
    def solved(c):
        solver = solvers.Newton(max_steps=30)
        solution = jf.minimize(lambda x: jnp.exp(x) - c * x, 0.0, solver=solver, history=True)
        return solution.x, solution

    c = np.linspace(0.5, 9, 600)
    c[300] = np.nan
    slopes, solutions = jax.device_get(jax.jit(jax.vmap(jax.grad(solved, has_aux=True)))(c))
    np.testing.assert_array_equal(solutions.success, np.isfinite(c))
    np.testing.assert_allclose(slopes, 1 / c, 1e-8)
    x, history, c = jax.tree.map(
        lambda a: np.delete(a, 300, 0), (solutions.x, solutions.history, c)
    )
    np.testing.assert_allclose(x, np.log(c), 1e-8)
    assert history.x.shape == (599, 31) and not history.x[:, 0].any()
    np.testing.assert_array_equal(history.x[:, -1], x)
    np.testing.assert_allclose(history.value, np.exp(history.x) - c[:, None] * history.x, 0, 1e-12)


def test_rounding_in_the_value_is_no_way_down():
    powers = (np.arange(1, 30) / 29)[:, None] ** np.arange(9)

    def watson(x):
        terms = powers[:, :-1] @ (x[1:] * np.arange(1, 9)) - (powers @ x) ** 2 - 1
        return jnp.sum(jnp.append(terms, jnp.array([x[0], x[1] - x[0] ** 2 - 1])) ** 2) / 2

    ends = jax.vmap(lambda x: jf.minimize(watson, x))(np.outer([0, 0.1, 1, 10], np.ones(9)))
    assert ends.success.all()
    np.testing.assert_allclose(2 * ends.value, 1.39976e-6, 1e-5)


def test_a_slope_that_fades_to_underflow_is_no_minimum():
    ends = jax.vmap(lambda x: jf.minimize(lambda x: (1 + 1 / x) ** 2, x))(np.array([1.0, 10, 100]))
    assert not ends.success.any()


@pytest.mark.parametrize(
    ("extra", "start", "answer"),
    [
        (lambda z: (z - 1) ** 2, 0, 1),
        pytest.param(lambda z: z**4 - 2 * z**2, 0, 1, marks=pytest.mark.thorough),
        pytest.param(lambda z: 1e-14 * (z - 3) ** 2, 1, 3, marks=pytest.mark.thorough),
        pytest.param(
            lambda z: (z - 1) ** 4 * 3 - (z - 1) ** 3 * 4, 1, 2, marks=pytest.mark.thorough
        ),
    ],
    ids=["plain", "saddle", "soft", "inflection"],
)
def test_the_short_test_on_much_data_passes_only_a_minimum(extra, start, answer):
    rng = np.random.default_rng(0)
    A, y = rng.normal(size=(400, 40)), rng.normal(size=400)
    end = jf.minimize(
        lambda w: jnp.sum((A @ w[1:] - y) ** 2) + extra(w[0]), np.r_[start, np.zeros(40)]
    )
    assert end.success and abs(end.x[0]) == pytest.approx(answer)
    np.testing.assert_allclose(end.x[1:], np.linalg.lstsq(A, y)[0], rtol=1e-8)


@pytest.mark.thorough
@pytest.mark.parametrize("weight", [None, 0.01])
@pytest.mark.parametrize(("dtype", "most", "error"), [("f4", 7, 1e-3), ("f8", 14, 1e-6)])
def test_a_slanting_valley_is_followed_to_its_end(weight, dtype, most, error):
    rng = np.random.default_rng(1)
    turn, centre = np.linalg.qr(rng.normal(size=(40, 40)))[0], rng.uniform(0.2, 1, 40).astype(dtype)

    def objective(w, root):
        return jnp.sum((root @ (w - centre)) ** 2) + (weight * jf.losses.l1(w) if weight else 1)

    for digits in range(3, most + 1):
        root = (np.logspace(0, digits / 2, 40)[:, None] * turn).astype(dtype)
        shift = np.linalg.solve(root, np.linalg.solve(root.T, np.full(40, (weight or 0) / 2)))
        end = jf.minimize(objective, np.zeros(40, dtype), (root,))
        assert end.success and np.abs(end.x - centre + shift).max() < error, digits


@pytest.mark.thorough
@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize(
    ("weight", "options"),
    [
        (0, {}),
        (0.01, {}),
        (0, {"bounds": (0, None), "solver": jf.solvers.Newton()}),
        (0, {"solver": jf.solvers.Proximal(lambda w: jnp.maximum(w, 0), max_steps=10_000)}),
    ],
    ids=["free", "l1", "bounds", "projection"],
)
def test_a_valley_too_narrow_for_float32_succeeds_only_at_its_end(weight, options, size):
    def objective(w, root, centre):
        return jnp.sum((root @ (w - centre)) ** 2) + (weight * jf.losses.l1(w) if weight else 1)

    for seed, digits in np.ndindex(8, 12):
        rng = np.random.default_rng(seed)
        turn, centre = np.linalg.qr(rng.normal(size=(size, size)))[0], rng.uniform(0.2, 1, size)
        root = np.logspace(0, digits / 2, size)[:, None] * turn
        args = root.astype("f4"), centre.astype("f4")
        end = jf.minimize(objective, np.zeros(size, "f4"), args, **options)
        assert end.success or digits > 6, (seed, digits)
        assert not end.success or np.abs(end.x - centre).max() < 0.05, (seed, digits)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "noise"),
    [("f4", 0), ("f4", 1e-2), *(("f8", noise) for noise in (0, 1e-9, 1e-8, 1e-2))],
)
def test_a_level_valley_is_a_minimum(dtype, noise):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        A = rng.normal(size=(30, 5))[:, [0, 1, 2, 3, 4, 0]]
        y = A @ rng.uniform(1, 2, 6) + noise * rng.normal(size=30)
        args = A.astype(dtype), y.astype(dtype)
        end = jf.minimize(lambda w, A, y: jnp.sum((A @ w - y) ** 2), np.zeros(6, dtype), args)
        assert end.success, seed
        np.testing.assert_allclose(A @ end.x, A @ np.linalg.lstsq(A, y)[0], atol=1e-4)


@pytest.mark.thorough
def test_an_exact_fit_on_bounds_with_parameters_to_spare():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        A = rng.normal(size=(20, 40))
        args = A, A @ (rng.uniform(size=40) * (rng.uniform(size=40) < 0.3))
        end = jf.minimize(
            lambda w, A, y: jnp.sum((A @ w - y) ** 2), np.zeros(40), args, bounds=(0, None)
        )
        assert end.success and end.value < 1e-24, seed


@pytest.mark.thorough
def test_a_parameter_without_curvature_hides_no_way_down_among_many():
    end = jf.minimize(
        lambda w: 0.01 * (w[0] ** 2 - 1) ** 2 + w[1] ** 4 + jnp.sum((w[2:] - 1) ** 2), np.zeros(300)
    )
    assert end.success and abs(end.x[0]) == pytest.approx(1)


@pytest.mark.thorough
def test_an_exact_fit_with_idle_units_is_no_saddle():
    def loss(w, x):
        return jnp.mean((jnp.tanh(x[:, None] * w[:3] + w[3:6]) @ w[6:9] + w[9] - jnp.tanh(x)) ** 2)

    for seed in range(10):
        start = np.random.default_rng(seed).normal(size=50)[40:]
        end = jf.minimize(loss, start, (np.linspace(-2, 2, 40),))
        assert end.success or end.value > 1e-30, seed
