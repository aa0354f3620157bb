"""Sparse, wide and matrix-free least squares, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxfit as jf
from benchmarks import sparse as problems
from jaxfit import Status
from jaxfit.solve.compiled import split
from jaxfit.solve.planning import form_of

thorough = pytest.mark.thorough
FORMS = ["sparse", pytest.param("matrix-free", marks=thorough)]


def signal(size):
    return np.sin(np.linspace(0, 30, size)) + 0.3 * np.random.default_rng(0).normal(size=size)


def smoothing(x, y, weight=2.0):
    return jnp.concatenate([jnp.sinh(x) - y, weight * jnp.diff(x)])


def smoothing_jacobian(x, weight=2.0):
    differences = sparse.eye_array(x.size - 1, x.size, k=1) - sparse.eye_array(x.size - 1, x.size)
    return sparse.vstack([sparse.diags_array(np.cosh(x)), weight * differences]).toarray()


def form(residual, x):
    return form_of(*split(residual, x, ()), x, "auto").form


def test_the_form_follows_the_size_and_the_pattern():
    y = signal(1200)
    assert form(lambda x: smoothing(x, y[:200]), y[:200]) == "dense"
    assert form(lambda x: smoothing(x, y), y) == "sparse"
    assert form(lambda x: jnp.tanh(x.reshape(40, 30)) @ x[:30], y) == "wide"
    assert form(lambda x: jnp.fft.fft(x) - y, y) == "matrix-free"
    assert form(lambda x: x - x.mean() - y, y) == "matrix-free"
    pairs, many = np.random.default_rng(0).integers(8000, size=(2, 60_000)), np.ones(8000)
    assert form(lambda x: x[pairs[0]] * x[pairs[1]], many) == "matrix-free"  # it would fill in


@pytest.mark.parametrize("jacobian", FORMS)
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (-0.2, 0.6)])
def test_the_answer_is_stationary(jacobian, bounds):
    y = signal(300)
    found = jf.least_squares(smoothing, np.zeros(300), (y,), bounds=bounds, jacobian=jacobian)
    x = np.asarray(found.x)
    gradient = smoothing_jacobian(x).T @ np.asarray(smoothing(x, y))
    assert found.success and found.steps < 25
    np.testing.assert_allclose(np.clip(x - gradient, *bounds), x, atol=1e-5)


@thorough
@pytest.mark.parametrize("jacobian", ["sparse", "wide", "matrix-free"])
@pytest.mark.parametrize("solver", ["LevenbergMarquardt", "GaussNewton", "TrustRegion"])
def test_every_method_in_every_form_and_any_units(solver, jacobian):
    y, units = signal(40), 10.0 ** np.random.default_rng(0).integers(-6, 7, 40)
    expected = jf.least_squares(smoothing, np.zeros(40), (y,)).x
    options = {"solver": getattr(jf.solvers, solver)(), "jacobian": jacobian}
    found = jf.least_squares(lambda x: smoothing(x / units, y), np.zeros(40), **options)
    assert found.success
    np.testing.assert_allclose(found.x / units, expected, atol=1e-5)


@thorough
@pytest.mark.parametrize("bounds", [None, (-0.3, 0.3)])
def test_a_wide_network_interpolates(bounds):
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(size=(50, 20)), rng.normal(size=50)
    start = {"w": rng.normal(size=(20, 60)) / 5, "v": rng.normal(size=60) / 8}

    def residual(p):
        return jnp.tanh(inputs @ p["w"]) @ p["v"] - targets

    found = jf.least_squares(residual, start, bounds=bounds)
    assert found.success and found.steps < 40 and abs(residual(found.x)).max() < 1e-10
    assert bounds is None or abs(found.x["w"]).max() <= 0.3


def test_a_given_pattern_is_used_and_checked():
    y = signal(30)
    pattern, expected = smoothing_jacobian(y) != 0, jf.least_squares(smoothing, y, (y,)).x
    found = jf.least_squares(smoothing, y, (y,), jacobian=sparse.csr_array(pattern))
    np.testing.assert_allclose(found.x, expected, atol=1e-6)
    pattern[40, 10] = False
    assert jf.least_squares(smoothing, y, (y,), jacobian=pattern).status == Status.WRONG_PATTERN
    with pytest.raises(ValueError, match=r"must have shape \(59, 30\)"):
        jf.least_squares(smoothing, y, (y,), jacobian=pattern.T)
    with pytest.raises(ValueError, match="jacobian must be one of"):
        jf.least_squares(smoothing, y, (y,), jacobian="banded")


@thorough
def test_a_wrong_guess_at_the_pattern_is_abandoned():
    y = signal(300)

    def residual(x):
        return x + jnp.cumsum(x) / 300 - y

    found = jf.least_squares(residual, y)
    assert found.success and abs(residual(found.x)).max() < 1e-10
    exact = np.linalg.inv(np.eye(300) + np.tri(300) / 300)
    error = jf.uncertainty.standard_errors(residual, found, absolute=True, of=lambda x: x[-1])
    assert error == pytest.approx(np.linalg.norm(exact[-1]))


@thorough
@pytest.mark.parametrize("name", ["pose_graph", "bundle_adjustment"])
def test_geometry_reaches_a_stationary_point(name):
    problem = getattr(problems, name)(120)
    found = jf.least_squares(problem.residual, problem.start)
    dense = jf.least_squares(problem.residual, found.x, jacobian="dense")
    assert found.success and found.steps < 20
    assert float(found.value) == pytest.approx(float(dense.value), rel=1e-11)


@thorough
@pytest.mark.parametrize("jacobian", ["sparse", "matrix-free"])
def test_under_jit_and_vmap_and_in_float32(jacobian):
    y = np.stack([signal(300), -signal(300) / 2])

    def solve(y):
        return jf.least_squares(smoothing, jnp.zeros_like(y), (y,), jacobian=jacobian)

    expected = [jf.least_squares(smoothing, np.zeros(300), (row,)).x for row in y]
    for dtype, tolerance in (np.float64, 1e-6), (np.float32, 2e-3):
        found = jax.jit(jax.vmap(solve))(y.astype(dtype))
        assert found.success.all() and found.x.dtype == dtype
        np.testing.assert_allclose(found.x, expected, atol=tolerance)


@thorough
@pytest.mark.parametrize("jacobian", ["sparse", "matrix-free"])
def test_heavy_constraints_give_no_false_success(jacobian):
    y = signal(300)
    expected = np.repeat(y.reshape(-1, 2).mean(1), 2)
    for weight in 1e3, 1e6, 1e9, 1e12:
        found = jf.least_squares(
            lambda x, w: jnp.append(x - y, w * (x[::2] - x[1::2])),
            np.zeros(300),
            (np.array(weight),),
            jacobian=jacobian,
        )
        assert found.success or weight > 1e3
        assert not found.success or abs(found.x - expected).max() < 1e-4, weight


@thorough
@pytest.mark.parametrize("squares", [True, False])
def test_a_hypergradient_needs_no_dense_hessian(squares):
    y = signal(3000)

    def error(weight):
        if squares:
            found = jf.least_squares(smoothing, y, (y, weight), bounds=(-0.5, None))
        else:
            found = jf.minimize(lambda x: jnp.sum(smoothing(x, y, weight) ** 2), y)
        return jnp.sum(found.x**3)

    expected = (error(2 + 1e-5) - error(2 - 1e-5)) / 2e-5
    assert float(jax.grad(error)(2.0)) == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("size", [40, 300])
def test_chosen_standard_errors(size):
    y = signal(size)
    found = jf.least_squares(smoothing, y, (y,))
    jac = smoothing_jacobian(np.asarray(found.x))
    expected = np.linalg.inv(jac.T @ jac) * 2 * found.value / (size - 1)
    errors = jf.uncertainty.standard_errors(
        smoothing, found, (y,), of=lambda x: {"ends": x[:2], "step": x[6] - x[5]}
    )
    np.testing.assert_allclose(errors["ends"], np.diag(expected)[:2] ** 0.5, rtol=1e-8)
    step = expected[5, 5] + expected[6, 6] - 2 * expected[5, 6]
    assert errors["step"] == pytest.approx(step**0.5)


@thorough
def test_chosen_errors_without_a_pattern_and_of_a_likelihood():
    y = signal(1200)
    found = jf.least_squares(smoothing, y, (y,))
    options = {"of": lambda x: x[:3]}
    expected = jf.uncertainty.covariance(smoothing, found, (y,), absolute=True, **options)

    def hidden(x):
        return jnp.fft.fft(smoothing(x, y), norm="ortho")

    iterated = jf.uncertainty.covariance(hidden, found, absolute=True, **options)
    np.testing.assert_allclose(iterated, expected, rtol=1e-7)

    def nll(x):
        return jnp.sum((x - y) ** 2) / 2 + jnp.sum(jnp.diff(x) ** 2)

    hessian = (jac := smoothing_jacobian(0 * y, 2**0.5)).T @ jac
    covariance = jf.uncertainty.covariance(nll, np.linalg.solve(hessian, y), **options)
    np.testing.assert_allclose(covariance, np.linalg.inv(hessian)[:3, :3], rtol=1e-7)
    assert np.isnan(jf.uncertainty.covariance(nll, y, **options)).all()


@thorough
def test_what_no_residual_fixes_has_an_infinite_error():
    y = signal(300)
    errors = jf.uncertainty.standard_errors(
        lambda x: jnp.append(jnp.diff(x), x[2:] - x[:-2]),
        y,
        absolute=True,
        of=lambda x: (x[0], x[1] - x[0]),
    )
    assert errors[0] == np.inf and 0.5 < errors[1] < 1


@thorough
@pytest.mark.parametrize(
    ("size", "order", "dtype", "share", "solvable"),
    [
        (3000, 1, np.float64, 0, True),
        (20_000, 1, np.float64, 0, False),
        (2000, 2, np.float64, 0.9, False),
        (400, 1, np.float32, 0.9, True),
        (2000, 1, np.float32, 0, False),
        (1500, 1, np.float32, 0.9, False),
        (20_000, 1, np.float32, 0, False),
        (20_000, 1, np.float32, 0.99, False),
        (20_000, 2, np.float64, 0.9, False),
    ],
)
def test_a_fine_grid_succeeds_only_at_its_answer(size, order, dtype, share, solvable):
    answer = np.sin(np.pi * np.arange(1, size + 1) / (size + 1)).astype(dtype)

    def residual(u):
        for _ in range(order):
            u = -jnp.diff(jnp.pad(u, 1), 2) * ((size + 1) / np.pi) ** 2
        return u - answer

    solver = jf.solvers.LevenbergMarquardt(max_steps=80)
    end = jf.least_squares(residual, share * answer, solver=solver)
    assert end.success or not solvable
    assert not end.success or np.abs(end.x - answer).max() < 1e-3


def test_a_sparse_column_whose_squares_underflow_still_counts():
    units = np.array([1e-170, 1, 1e120])
    end = jf.least_squares(lambda x: x * units - 2, 1 / units, jacobian="sparse")
    assert end.success and end.x * units == pytest.approx(2)


def test_an_answer_of_zero():
    end = jf.least_squares(lambda x: (x, jnp.sin(x)), np.linspace(-1, 2, 9), jacobian="matrix-free")
    assert end.success and np.abs(end.x).max() < 1e-100


T = np.arange(1, 11) / 10


def beside_others(residual, start, jacobian):
    y = signal(20)
    return jf.least_squares(
        lambda x: (residual(x[:2]), smoothing(x[2:], y)), np.r_[start, 0 * y], jacobian=jacobian
    )


@pytest.mark.parametrize(
    "jacobian", [*FORMS, *(pytest.param(f, marks=thorough) for f in ("wide", "dense"))]
)
@pytest.mark.parametrize(
    ("residual", "start"),
    [
        (lambda p: jax.nn.sigmoid(p[0] * T + p[1]) - (T > 0.55), [0, 0]),
        pytest.param(lambda p: p[0] * T / (p[1] + T) - T - 0.1 * T**2, [1, 1], marks=thorough),
        pytest.param(lambda p: (jnp.tanh(p[1] / 100) - 2, p[0] - 1), [0, 100], marks=thorough),
        pytest.param(lambda p: (jnp.exp(-p[1]), p[0]), [0, 100], marks=thorough),
        pytest.param(lambda p: (1 / p[1], p[0] - 1), [0, 1], marks=thorough),
    ],
)
def test_a_minimum_at_infinity(residual, start, jacobian):
    assert beside_others(residual, start, jacobian).status == Status.RUNAWAY


@thorough
@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_minimum_at_infinity_among_spare_parameters(noise):
    A = np.random.default_rng(0).normal(size=(20, 300))

    def residual(x):
        return A @ x[1:] - 1, x[1] - noise, x[1] + noise, jnp.tanh(x[0]) - 2

    assert not jf.least_squares(residual, np.zeros(301)).success


@thorough
def test_a_network_whose_units_saturate_is_no_runaway():
    from benchmarks.sparse import network

    problem = network()
    end = jf.least_squares(problem.residual, problem.start)
    assert end.success and end.value < 1e-8


@thorough
@pytest.mark.parametrize("jacobian", ["sparse", "matrix-free", "wide"])
def test_a_distant_minimum_is_no_runaway(jacobian):
    end = beside_others(lambda p: p[0] * T / (p[1] + T) - 300 * T / (200 + T), [1, 1], jacobian)
    assert end.success and end.x[:2] == pytest.approx([300, 200], rel=0.02)


@thorough
@pytest.mark.parametrize("jacobian", ["sparse", "matrix-free"])
@pytest.mark.parametrize(("dtype", "solvable"), [(np.float32, 1e3), (np.float64, 1e5)])
def test_heavy_smoothing_succeeds_only_at_its_answer(jacobian, dtype, solvable):
    y = (signal(300) + 1).astype(dtype)
    _, values, vectors = np.linalg.svd(np.diff(np.eye(300), axis=0))
    solver = jf.solvers.LevenbergMarquardt(max_steps=100)
    for weight in 10.0 ** np.r_[1:9, 10:19:4]:
        answer = vectors.T @ (vectors @ y / (1 + np.append(weight * values, 0) ** 2))
        for share in 0, 0.9:
            end = jf.least_squares(
                lambda x, weight: (x - y, weight * jnp.diff(x)),
                (share * answer).astype(dtype),
                (np.array(weight, dtype),),
                solver=solver,
                jacobian=jacobian,
            )
            assert end.success or weight > solvable
            error = np.abs(end.x - answer).max() / (y.std() / 300**0.5)  # in standard errors
            assert not end.success or error < np.finfo(dtype).eps ** 0.125, weight


@thorough
@pytest.mark.parametrize("jacobian", ["sparse", "matrix-free"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_free_scale_does_no_harm(jacobian, dtype, noise):
    rng = np.random.default_rng(0)
    truth, tails = rng.uniform(1, 2, 300), np.arange(900) % 300
    heads = (tails + rng.integers(1, 300, 900)) % 300
    seen = (truth[heads] / truth[tails] + noise * rng.normal(size=900)).astype(dtype)
    start = np.ones(300, dtype)
    end = jf.least_squares(lambda x: x[heads] / x[tails] - seen, start, jacobian=jacobian)
    assert end.success and np.ptp(end.x / truth) < 1e-4 + 5 * noise


@thorough
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-4), (np.float64, 1e-9)])
def test_minimize_on_a_fine_grid(dtype, error):
    t = np.arange(1, 4001) / 4001
    answer, solver = t * (1 - t) / 2, jf.solvers.LBFGS(max_steps=50_000)

    def energy(u):
        return jnp.sum(jnp.diff(jnp.pad(u, 1)) ** 2) * 4001 / 2 - jnp.sum(u) / 4001

    for share in 0, 0.9, 0.99:
        end = jf.minimize(energy, (share * answer).astype(dtype), solver=solver)
        assert end.success and np.abs(end.x - answer).max() < error * answer.max()


def test_minimize_finds_the_one_way_down_among_many():
    curvatures = np.append(np.geomspace(1, 1e6, 299), -1e-3)
    end = jf.minimize(lambda x: curvatures @ x**2 + x[-1] ** 4, np.zeros(300))
    assert end.success and abs(end.x[-1]) == pytest.approx(5e-4**0.5)


@thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_minimize_with_many_undetermined_parameters(dtype):
    rng = np.random.default_rng(0)
    A = (rng.normal(size=(500, 40)) @ rng.normal(size=(40, 300))).astype(dtype)
    y = rng.normal(size=500).astype(dtype)
    end = jf.minimize(lambda w: jnp.sum((A @ w[1:] - y) ** 2), np.zeros(301, dtype))
    left = y - A @ np.linalg.lstsq(A.astype(float), y, rcond=1e-5)[0]
    assert end.success and end.value == pytest.approx(left @ left, rel=1e-5)
    assert np.abs(end.x).max() < 1


@thorough
@pytest.mark.parametrize("jacobian", ["sparse", "matrix-free"])
def test_an_exact_fit_in_float32_succeeds_only_at_its_answer(jacobian):
    rng = np.random.default_rng(1)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 40)))[0] for rows in (60, 40))
    answer, start = rng.uniform(0.2, 1, 40), np.zeros(40, "f4")
    for digits in range(1, 9):
        A = (left * np.logspace(0, digits, 40) @ right).astype("f4")
        args = A, (A @ answer).astype("f4")
        end = jf.least_squares(lambda x, A, y: A @ x - y, start, args, jacobian=jacobian)
        assert end.success or digits > 3
        assert not end.success or np.abs(end.x - answer).max() < 3e-3, digits
