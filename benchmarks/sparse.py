"""Large least-squares problems, each in a new process, so that the first call is included."""

import json
import resource
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, sparse

import jaxfit as jf
from benchmarks.harness import duration, new_process, ratio, row, table


class Problem(NamedTuple):
    residual: Any  # of a flat x, and of NumPy or JAX as `xp`
    start: np.ndarray
    pattern: Any = None


def _pattern(columns, size):
    rows = np.repeat(np.arange(len(columns)), columns.shape[1])
    return sparse.csr_array((np.ones(rows.size), (rows, columns.ravel())), (len(columns), size))


def pose_graph(poses=1700):
    """A robot's laps of a track, with odometry, and closures to the lap before."""
    rng, lap = np.random.default_rng(0), 100
    turn, radius = 2 * np.pi * np.arange(poses) / lap, 15 + np.arange(poses) / lap
    truth = np.column_stack([radius * np.cos(turn), radius * np.sin(turn), turn + np.pi / 2])
    tails = np.append(np.arange(poses - 1), np.arange(0, poses - lap, 3))
    heads = np.append(np.arange(1, poses), np.arange(lap, poses, 3))

    def relative(x, xp):
        a, b = x[tails], x[heads]
        c, s, d = xp.cos(a[:, 2]), xp.sin(a[:, 2]), b - a
        return xp.stack([c * d[:, 0] + s * d[:, 1], c * d[:, 1] - s * d[:, 0], d[:, 2]], 1)

    sigma = np.array([0.05, 0.05, 0.01])
    seen = relative(truth, np) + sigma * rng.normal(size=(len(tails), 3))

    def residual(x, xp=jnp):
        x = x.reshape(-1, 3)
        return xp.concatenate([((relative(x, xp) - seen) / sigma).ravel(), 100 * (x[0] - truth[0])])

    both = np.hstack([3 * ends[:, None] + np.arange(3) for ends in (tails, heads)])
    columns = np.vstack([np.repeat(both, 3, 0), np.tile(np.arange(3), (3, 2))])
    # The start is dead reckoning, which drifts.
    heading = truth[0, 2] + np.append(0, seen[: poses - 1, 2].cumsum())
    moves = np.exp(1j * heading[:-1]) * (seen[: poses - 1, :2] @ [1, 1j])
    path = truth[0, :2] @ [1, 1j] + np.append(0, moves.cumsum())
    start = np.column_stack([path.real, path.imag, heading])
    return Problem(residual, start.ravel(), _pattern(columns, truth.size))


def bundle_adjustment(points=4940, cameras=20, views=4):
    """Cameras with a rotation, a position, a focal length and two distortions, and no anchor."""
    rng = np.random.default_rng(0)
    rig = np.hstack([0.2 * rng.normal(size=(cameras, 3)), rng.normal(size=(cameras, 3))])
    rig = np.hstack([rig + np.array([0, 0, 0, 0, 0, 8]), np.tile([500, 0, 0], (cameras, 1))])
    truth = np.append(rig, rng.normal(size=(points, 3)))
    camera = rng.random((points, cameras)).argsort(1)[:, :views].ravel()
    point = np.repeat(np.arange(points), views)

    def projected(x, xp):
        c, p = x[: rig.size].reshape(-1, 9)[camera], x[rig.size :].reshape(-1, 3)[point]
        angle = xp.sqrt(xp.sum(c[:, :3] ** 2, 1, keepdims=True))
        axis, cos = c[:, :3] / angle, xp.cos(angle)
        along = xp.sum(axis * p, 1, keepdims=True) * (1 - cos)
        p = cos * p + xp.sin(angle) * xp.cross(axis, p) + along * axis + c[:, 3:6]
        image = p[:, :2] / p[:, 2:]
        square = xp.sum(image**2, 1, keepdims=True)
        return (c[:, 6:7] * (1 + c[:, 7:8] * square + c[:, 8:9] * square**2) * image).ravel()

    seen = projected(truth, np) + 0.5 * rng.normal(size=2 * point.size)
    columns = [9 * camera[:, None] + np.arange(9), rig.size + 3 * point[:, None] + np.arange(3)]
    pattern = _pattern(np.repeat(np.hstack(columns), 2, 0), truth.size)
    start = truth + 0.02 * rng.normal(size=truth.size)
    return Problem(lambda x, xp=jnp: projected(x, xp) - seen, start, pattern)


def network():
    """2,021 weights that solve u″ = −π² sin πt at 200 points, with u = 0 at both ends."""
    rng, t = np.random.default_rng(0), np.linspace(-1, 1, 200)
    shapes = [(1, 42), (42,), (42, 44), (44,), (44,), ()]
    edges = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])

    def residual(x):
        a, b, c, d, e, f = map(jnp.reshape, jnp.split(x, edges[:-1]), shapes, strict=True)

        def u(t):
            return jnp.tanh(jnp.tanh(t * a[0] + b) @ c + d) @ e + f

        inside = jax.vmap(jax.grad(jax.grad(u)))(t) + np.pi**2 * np.sin(np.pi * t)
        return jnp.append(inside, jax.vmap(u)(t[[0, -1]]))

    return Problem(residual, rng.normal(size=edges[-1]) * np.where(np.arange(2021) < 84, 1, 0.15))


def deblurring(side=100):
    """An image under a Gaussian blur, with a robust penalty on its gradient."""
    rng, (u, v) = np.random.default_rng(0), np.indices((side, side)) / side
    truth = 1.0 * (np.hypot(u - 0.4, v - 0.5) < 0.25) + 0.5 * (abs(u - 0.7) + abs(v - 0.3) < 0.2)
    offsets = np.hypot(*np.minimum(np.indices(truth.shape), side - np.indices(truth.shape)))
    kernel = np.exp(-(offsets**2) / 8)
    transfer = np.fft.rfft2(kernel / kernel.sum())

    def blurred(image, xp):
        return xp.fft.irfft2(xp.fft.rfft2(image) * transfer, image.shape)

    seen = blurred(truth, np) + 0.01 * rng.normal(size=truth.shape)

    def residual(x):
        image = x.reshape(side, side)
        edges = [0.1 * jnp.arcsinh(jnp.diff(image, axis=axis)).ravel() for axis in (0, 1)]
        return jnp.concatenate([(blurred(image, jnp) - seen).ravel(), *edges])

    return Problem(residual, seen.ravel())


def with_jaxfit(problem):
    solution = jf.least_squares(problem.residual, problem.start)
    assert solution.success, solution.status
    return solution.x


def with_scipy(problem):
    options = {"jac_sparsity": problem.pattern, "x_scale": "jac", "args": (np,), "max_nfev": 30}
    return optimize.least_squares(problem.residual, problem.start, **options).x


def with_optimistix(problem):
    import lineax
    import optimistix

    wide = problem.start.size < 5000
    linear = lineax.QR() if wide else lineax.Normal(lineax.CG(1e-6, 1e-6))
    solver = optimistix.LevenbergMarquardt(1e-8, 1e-8, linear_solver=linear)
    start, options = jnp.asarray(problem.start), {"jac": "bwd"} if wide else {}
    return optimistix.least_squares(
        lambda x, _: problem.residual(x), solver, start, options=options, max_steps=30, throw=False
    ).value


def hypergradient(peer, size=10_000):
    """The derivative of a denoised signal's error by the weight of its smoothing."""
    truth = np.sin(np.linspace(0, 30, size))
    seen = truth + 0.3 * np.random.default_rng(0).normal(size=size)

    def objective(x, weight):
        return jnp.sum(jnp.log(jnp.cosh(x - seen))) + weight * jnp.sum(jnp.diff(x) ** 2)

    def error(weight):
        if not peer:
            return jnp.sum((jf.minimize(objective, jnp.asarray(seen), (weight,)).x - truth) ** 2)
        adjoint = optimistix.ImplicitAdjoint(lineax.Normal(lineax.CG(1e-10, 1e-10)))
        solver, start = optimistix.LBFGS(1e-10, 1e-10), jnp.asarray(seen)
        found = optimistix.minimise(
            objective, solver, start, weight, adjoint=adjoint, max_steps=999
        )
        return jnp.sum((found.value - truth) ** 2)

    if peer:
        import lineax
        import optimistix
    return jax.jit(jax.grad(error))


PROBLEMS = {
    "Pose graph, 5,100 unknowns": (pose_graph, with_scipy),
    "Bundle adjustment, 15,000 unknowns": (bundle_adjustment, with_scipy),
    "Network, 2,021 weights and 202 residuals": (network, with_optimistix),
    "Deblurring, 10,000 pixels": (deblurring, with_optimistix),
}
TEN_TIMES = {"pose_graph": 17_000, "bundle_adjustment": 49_400, "deblurring": 316}


def measure(name, method, *size):
    """In the new process: print the seconds, the peak memory, and the answer."""
    if method == "with_optimistix":
        import optimistix  # noqa: F401  No library is charged for its import.
    if name == "hypergradient":
        function, began = hypergradient(method != "with_jaxfit"), time.perf_counter()
        answer = float(function(jnp.asarray(2.0)))
        seconds = time.perf_counter() - began
    else:
        problem, began = globals()[name](*map(int, size)), time.perf_counter()
        x = np.asarray(globals()[method](problem))
        seconds = time.perf_counter() - began
        answer = float(jnp.sum(jax.jit(problem.residual)(x) ** 2) / 2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([seconds, peak, answer]))


def main():
    def run(*arguments):
        return json.loads(new_process("-m", "benchmarks.sparse", *map(str, arguments)))

    table(
        "Large problems, first call included",
        *(
            "Work",
            "jaxfit",
            "Memory",
            "Peer",
            "Ratio",
            "Answer",
            "Peer's answer",
            "Ten times as large",
        ),
    )
    cases = {**PROBLEMS, "Hypergradient, 10,000 unknowns": (hypergradient, with_optimistix)}
    for work, (problem, peer) in cases.items():
        name = problem.__name__
        (seconds, peak, ours), (theirs_took, _, theirs) = (
            run(name, method.__name__) for method in (with_jaxfit, peer)
        )
        if problem is hypergradient:
            assert abs(ours - theirs) < 1e-4 * abs(theirs), (ours, theirs)
        else:
            assert ours <= theirs * (1 + 1e-9), (ours, theirs)
        larger = name in TEN_TIMES and run(name, "with_jaxfit", TEN_TIMES[name])[0] / seconds
        row(
            *(work, duration(seconds), f"{peak:.2f} GB"),
            f"{'SciPy' if peer is with_scipy else 'optimistix'} {duration(theirs_took)}",
            *(ratio(theirs_took, seconds), f"{ours:.8g}", f"{theirs:.8g}"),
            f"{larger:.2g} times the time" if larger else "",
        )


if __name__ == "__main__":
    measure(*sys.argv[1:])
