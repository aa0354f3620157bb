"""`minimize`: one problem, many small ones at once, and a global search."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from scipy import optimize, special

import jaxfit as jf
from benchmarks.harness import compare, require_same, within


def valley(x, a):
    """Rosenbrock's, with its minimum at (a, a²)."""
    return (a - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def valley_gradient(x, a):
    bend = 200 * (x[1] - x[0] ** 2)
    return np.array([2 * (x[0] - a) - 2 * x[0] * bend, bend])


def rastrigin(x):
    return np.sum(x * x + 10 - 10 * np.cos(2 * np.pi * x))


def ackley(x):
    waves = np.exp(np.mean(np.cos(2 * np.pi * x)))
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x * x))) - waves


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def with_optimistix(objective, start, args=None):
    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    return optimistix.minimise(objective, solver, jnp.array(start), args, max_steps=10**5).value


def with_scipy(objective, start, **options):
    tight = {"ftol": 1e-15, "gtol": 1e-8}
    return optimize.minimize(objective, start, method="L-BFGS-B", options=tight, **options).x


def one_valley(size):
    start, work = np.zeros(size), f"Rosenbrock, {size} parameters"
    scipy = {"SciPy": lambda: with_scipy(optimize.rosen, start, jac=optimize.rosen_der)}
    compare(f"`minimize`: {work}", lambda: jf.minimize(rosenbrock, start).x, scipy, within(1e-4))
    ours = jax.jit(lambda start: jf.minimize(rosenbrock, start).x)
    theirs = jax.jit(partial(with_optimistix, lambda x, _: rosenbrock(x)))
    peer = {"optimistix": lambda: theirs(start)}
    compare(f"`minimize` under `jit`: {work}", lambda: ours(start), peer, within(1e-4))


def logistic(count, size):
    rng, start = np.random.default_rng(0), np.zeros(size)
    A = rng.normal(size=(count, size))
    A *= np.sign(A @ rng.normal(size=size) + rng.normal(0, 20, count))[:, None]

    def by_hand(w):
        margins = A @ w
        return np.logaddexp(0, -margins).sum() + w @ w, 2 * w - special.expit(-margins) @ A

    compare(
        f"`minimize`: a logistic loss, {count:,} × {size}",
        lambda: jf.minimize(lambda w, A: jnp.logaddexp(0, -A @ w).sum() + w @ w, start, (A,)).x,
        {"SciPy": lambda: with_scipy(by_hand, start, jac=True)},
        within(1e-5),
    )


def many_small(count, looped=50):
    shifts, start = np.random.default_rng(0).uniform(0.5, 1.5, count), np.array([-1.2, 1.0])
    ours = jax.jit(jax.vmap(lambda a: jf.minimize(valley, start, (a,)).x))
    peer = jax.jit(jax.vmap(partial(with_optimistix, valley, start)))

    def loop():
        return [
            optimize.minimize(valley, start, (a,), jac=valley_gradient).x for a in shifts[:looped]
        ]

    compare(
        f"`minimize` under `vmap`: {count:,} valleys of 2 parameters",
        lambda: ours(shifts),
        {"SciPy": (loop, looped), "optimistix": lambda: peer(shifts)},
        lambda ours, theirs: require_same(ours[: len(theirs)], theirs, 1, 1e-3),
        count,
    )


def simplex(size):
    start, solver = np.zeros(size), jf.solvers.NelderMead()
    compare(
        f"`NelderMead`: Rosenbrock, {size} parameters",
        lambda: jf.minimize(rosenbrock, start, solver=solver).x,
        {
            "SciPy": lambda: (
                optimize.minimize(optimize.rosen, start, method="Nelder-Mead", tol=1e-8).x
            )
        },
        within(1e-6),
    )


def global_search(function, size, seeds=3):
    solver, start, box = jf.solvers.DifferentialEvolution(), np.full(size, 3.0), (-5.12, 5.12)

    def ours(seed):
        options = {"solver": solver, "bounds": box, "key": jax.random.key(seed)}
        return jf.minimize(function, start, **options).value

    def theirs():
        return optimize.differential_evolution(function, [box] * size, x0=start, seed=0).fun

    compare(
        f"`DifferentialEvolution`: {function.__name__}, {size} parameters",
        lambda: [*map(ours, range(seeds))],
        {"SciPy": (theirs, 1)},
        lambda found, _: require_same(found, 0, 1, 1e-6),  # SciPy may miss the global minimum
        seeds,
    )


def main():
    for size in 2, 30, 200:
        one_valley(size)
    logistic(2000, 200)
    many_small(10_000)
    simplex(4)
    global_search(rastrigin, 5)
    global_search(ackley, 5)
