"""`minimize`: many small problems at once, and a global search."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from scipy import optimize

import jaxfit as jf
from benchmarks.harness import duration, require_same, row, table, timed, versus


def valley(x, a):
    """Rosenbrock's, with its minimum at (a, a²)."""
    return (a - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def valley_gradient(x, a):
    bend = 200 * (x[1] - x[0] ** 2)
    return np.array([2 * (x[0] - a) - 2 * x[0] * bend, bend])


def rastrigin(x, xp):
    return xp.sum(x * x + 10 - 10 * xp.cos(2 * np.pi * x))


def ackley(x, xp):
    waves = xp.exp(xp.mean(xp.cos(2 * np.pi * x)))
    return 20 + np.e - 20 * xp.exp(-0.2 * xp.sqrt(xp.mean(x * x))) - waves


def rosenbrock(x, xp):
    return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def many_small(count):
    shifts, start = np.random.default_rng(0).uniform(0.5, 1.5, count), np.array([-1.2, 1.0])
    sample = shifts[:200]

    def batched(solve):
        compiled = jax.jit(jax.vmap(solve))
        return timed(lambda: compiled(shifts), 3)

    def with_optimistix(a):
        solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
        return optimistix.minimise(valley, solver, jnp.array(start), a, max_steps=1000).value

    loop = timed(
        lambda: [optimize.minimize(valley, start, (a,), jac=valley_gradient).x for a in sample], 1
    )
    peer = batched(with_optimistix)
    table(
        f"{count:,} Rosenbrock valleys under `jit(vmap(...))`, per solve "
        f"(SciPy: BFGS with a gradient, on the first {len(sample)})",
        *("solver", "warm", "SciPy loop", "optimistix", "first call", "optimistix's first call"),
    )
    for solver in jf.solvers.LBFGS(), jf.solvers.Newton():
        ours = batched(lambda a, solver=solver: jf.minimize(valley, start, (a,), solver=solver).x)
        require_same(ours.value, peer.value, 1, 1e-5)
        require_same(ours.value[: len(sample)], loop.value, 1, 1e-3)
        each = ours.warm / count
        peers = versus(loop.warm / len(sample), each), versus(peer.warm / count, each)
        row(type(solver).__name__, duration(each), *peers, duration(ours.cold), duration(peer.cold))


def global_search(function, size, seeds):
    solver, start = jf.solvers.DifferentialEvolution(), np.full(size, 3.0)

    def ours(seed):
        options = {"solver": solver, "bounds": (-5.12, 5.12), "key": jax.random.key(seed)}
        return jf.minimize(lambda x: function(x, jnp), start, **options).value

    def theirs(seed):
        box = [(-5.12, 5.12)] * size
        return optimize.differential_evolution(function, box, (np,), x0=start, seed=seed).fun

    first = timed(lambda: ours(0), 1).cold
    runs = [timed(lambda f=f: [f(seed) for seed in range(seeds)], 1) for f in (ours, theirs)]
    found = [f"{np.sum(np.array(run.value) < 1e-6)}/{seeds}" for run in runs]
    each, peer = (run.warm / seeds for run in runs)
    row(
        f"{function.__name__}, {size}-d",
        duration(each),
        versus(peer, each),
        *found,
        duration(first),
    )


def main(count=10_000, size=5, seeds=10):
    many_small(count)
    table(
        "Differential evolution with default settings, per search",
        *("function", "warm", "SciPy", "found", "SciPy found", "first call"),
    )
    for function in rastrigin, ackley, rosenbrock:
        global_search(function, size, seeds)
