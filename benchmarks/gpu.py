"""Work sized for an accelerator. Standard errors are included, and results reach the host."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from benchmarks.batch import with_optimistix
from benchmarks.harness import duration, ratio, require_same, row, table, timed
from benchmarks.problems import PEAK, Problem, ours

FITS, POINTS, MEMBERS = 1 << 21, 100_000_000, 1_000_000
CHECKED = 4096
SPOT = Problem(
    "5×5 Gaussian",
    None,
    lambda xp: (
        lambda x, a, u, v, s, c: a * xp.exp(-((x[0] - u) ** 2 + (x[1] - v) ** 2) / (2 * s**2)) + c
    ),
    (0, 4), 25, (500.0, 2.0, 2.0, 1.0, 50.0), (450.0, 2.1, 1.9, 1.1, 60.0), 5.0,
)  # fmt: skip


def spots(fits):
    """The pixels of the 5×5 Gaussian, and a camera's counts."""
    rng, x = np.random.default_rng(0), tuple(np.indices((5, 5), float).reshape(2, -1))
    truth = [value * rng.uniform(0.9, 1.1, (fits, 1)) for value in SPOT.truth]
    return x, rng.poisson(SPOT.function(np)(x, *truth)).astype(np.uint16)


def from_counts(loss, fits=FITS):
    (x, counts), model = spots(fits), jf.Model(SPOT.function(jnp))
    options = {"p0": SPOT.start, "loss": loss}
    timing = timed(lambda: ours(jf.fit_batch, model, x, counts, **options, dtype=np.float32))
    exact = np.array(ours(jf.fit_batch, model, x, counts[:CHECKED], **options, devices="cpu"))
    require_same(np.array(timing.value)[:CHECKED], exact, exact[:, 1:], 0.05)
    row(
        loss, duration(timing.cold), duration(timing.warm / fits), f"{fits / timing.warm / 1e6:.3g}"
    )


def batch(problem, dtype, fits=FITS):
    x, function = np.linspace(*problem.span, problem.points), problem.function(jnp)
    if problem is SPOT:
        x = tuple(np.indices((5, 5), float).reshape(2, -1))
    keys = jax.random.split(jax.random.key(0))
    spread = jax.random.uniform(keys[0], (len(problem.truth), fits, 1), float, 0.9, 1.1)
    y = function(x, *np.array(problem.truth)[:, None, None] * spread)
    on_device = (y + problem.noise * jax.random.normal(keys[1], y.shape)).astype(dtype)
    on_host, model = np.asarray(on_device), jf.Model(function)

    def fit(*arguments):
        return jf.fit_batch(*arguments, dtype=dtype)

    resident, moved = (
        timed(lambda y=y: ours(fit, model, x, y, problem.start)) for y in (on_device, on_host)
    )
    optimistix, count = peer(problem, x, on_device)
    found = np.transpose([[a[:CHECKED] for a in part] for part in resident.value.found], (2, 0, 1))
    require_same(found, np.stack(optimistix.value, 1)[:CHECKED], found[:, 1:], 0.05)
    each = optimistix.warm / count
    row(
        *(problem.name, np.dtype(dtype).name),
        *(duration(timing.warm / fits) for timing in (resident, moved)),
        f"{duration(each)} ({ratio(each, resident.warm / fits)}) on {count:,}",
    )


def peer(problem, x, y):
    """optimistix on as many rows as it fits in two seconds: its QR may take them one at a time."""
    solve, part = with_optimistix(problem, x, y.dtype), y[:CHECKED]
    with jax.enable_x64(y.dtype == np.float64):  # or its damping promotes float32
        timing = timed(lambda: solve(part))
        if (more := int(2 * len(part) / timing.warm)) > 2 * len(part):
            part = y[:more]
            timing = timed(lambda: solve(part))
    return timing, len(part)


def large(points=POINTS):
    x = jnp.linspace(*PEAK.span, points)
    noise = PEAK.noise * jax.random.normal(jax.random.key(0), x.shape)
    x, y = jax.device_get((x, PEAK.function(jnp)(x, *PEAK.truth) + noise))
    timing = timed(lambda: ours(jf.fit, PEAK.model, x, y, PEAK.start))
    require_same(timing.value[0], PEAK.truth, np.array(timing.value[1]), 5)
    row(f"one fit of {points:,} points, from the host", *map(duration, (timing.cold, timing.warm)))


def ensemble(members=MEMBERS):
    x, centres = np.linspace(0, 1, 25), np.linspace(0, 1, 9)
    sets = jf.ensemble.Ensemble(
        jax.random.key(0), lambda x: jnp.sin(2 * np.pi * x), x, 0.3, members
    )
    design = np.asarray(jf.basis.gaussian(x, centres, 0.1))

    def estimator(x, y):
        return jf.linear.ridge(design, y, 0.5)

    timing = timed(lambda: sets.bias_variance(estimator, x, lambda fit, x: fit.predict(design)))
    hat = design @ np.linalg.solve(design.T @ design + 0.5 * np.eye(design.shape[1]), design.T)
    exact = 0.3**2 * np.mean(np.sum(hat**2, 1))
    require_same(timing.value.variance, exact, exact, 5 / members**0.5)
    row(
        f"bias and variance over {members:,} ridge fits", *map(duration, (timing.cold, timing.warm))
    )


def main():
    if jax.default_backend() == "cpu":
        return
    table(
        f"`fit_batch` of {FITS:,} curves, time per fit",
        *("model", "dtype", "data on the device", "from the host", "optimistix, on the device"),
    )
    for problem in SPOT, PEAK:
        for dtype in np.float32, np.float64:
            batch(problem, dtype)
    title = f"{FITS:,} 5×5 Gaussians in float32, from uint16 counts to errors on the host"
    table(title, "loss", "first call", "time per fit", "million fits a second")
    for loss in "l2", "poisson":
        from_counts(loss)
    table("Other work", "work", "cold", "warm")
    large()
    ensemble()
