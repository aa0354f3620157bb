"""Many small fits, with standard errors."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import jaxfit as jf
from benchmarks.harness import compare, same_fits
from benchmarks.problems import BLURRED, PEAK, SMALL, ours, peaks, with_scipy

FITS = 20_000 if jax.default_backend() == "cpu" else 500_000


def optimistix_solve(residual, start, y):
    tolerance = 1e-8 if y.dtype == np.float64 else 1e-4
    solver = optx.LevenbergMarquardt(rtol=tolerance, atol=tolerance)
    return optx.least_squares(residual, solver, jnp.array(start, y.dtype), y, throw=False).value


def with_optimistix(problem, x, dtype=np.float64):
    function, x = problem.function(jnp), np.asarray(x, dtype)

    def residual(p, y):
        return function(x, *p) - y

    def one(y):
        p = optimistix_solve(residual, problem.start, y)
        jacobian = jax.jacfwd(residual)(p, y)
        variance = jnp.sum(residual(p, y) ** 2) / (y.size - p.size)
        return p, jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)))

    batched = jax.jit(jax.vmap(one))
    return lambda y: jax.device_get(batched(y))


def batch(label, problem, fits, change=None, optimistix=False, **options):
    """`change` makes our y from the clean one. SciPy gets the same points and no other option."""
    (x, y), function = problem.data(fits), problem.function(np)
    y = change(y) if change else y
    looped = min(fits, max(2, 60_000 // (problem.points * len(problem.start))))
    rows = [(x[~np.ma.getmaskarray(row)], np.ma.compressed(row)) for row in y[:looped]]
    peers = {"SciPy": (lambda: [with_scipy(function, *row, problem.start) for row in rows], looped)}
    if optimistix:
        solve = with_optimistix(problem, x)
        peers["optimistix"] = lambda: np.stack(solve(y), 1)

    def fit():
        return ours(jf.fit_batch, problem.model, x, y, problem.start, **options)

    compare(f"`fit_batch` of {fits:,}: {problem}{label}", fit, peers, same_fits, fits)


def with_noise_rows(fits=10_000, looped=500):
    (x, y), function = PEAK.data(fits), PEAK.function(np)
    y[::50] = np.random.default_rng(1).normal(0, PEAK.noise, y[::50].shape)
    signal = np.arange(looped) % 50 > 0  # noise has many minima, so only these are compared

    def attempt(row):
        with contextlib.suppress(RuntimeError):
            return with_scipy(function, x, row, PEAK.start)
        return np.zeros((2, 4))

    compare(
        f"`fit_batch` of {fits:,}: {PEAK}, 2% of the rows pure noise",
        lambda: ours(jf.fit_batch, PEAK.model, x, y, PEAK.start),
        {"SciPy": (lambda: np.array([*map(attempt, y[:looped])]), looped)},
        lambda found, theirs: same_fits(np.array(found)[:looped][signal], theirs[signal]),
        fits,
    )


def of_many_lengths(fits=100):
    sets, function = [PEAK.data(fits, n) for n in range(70, 250, 9)], PEAK.function(np)
    compare(
        f"`fit_batch` of {fits}: peak, {len(sets)} lengths from 70 to 241",
        lambda: [ours(jf.fit_batch, PEAK.model, x, y, PEAK.start) for x, y in sets],
        {
            "SciPy": (
                lambda: [with_scipy(function, x, y[0], PEAK.start) for x, y in sets],
                len(sets),
            )
        },
        lambda found, theirs: same_fits([np.array(each)[0] for each in found], theirs),
        fits * len(sets),
    )


def main():
    for problem in SMALL:
        batch("", problem, FITS, optimistix=True)
    for fits in 2, 10, 100:
        batch("", PEAK, fits)
    for problem in PEAK._replace(points=10_000), peaks(4, 200), peaks(10, 500), BLURRED:
        batch("", problem, 100)
    batch(", bounds", PEAK, 10_000, bounds={"a": (0, 10), "s": (0, None)})
    hidden = np.random.default_rng(1).random((10_000, PEAK.points)) < 0.1
    batch(", 10% masked", PEAK, 10_000, lambda y: np.ma.array(y, mask=hidden))
    with_noise_rows()
    of_many_lengths()
