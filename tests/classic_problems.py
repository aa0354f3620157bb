"""Residuals and starts from Moré, Garbow and Hillstrom (1981), ACM TOMS 7, 17–41."""

import jax.numpy as jnp
import numpy as np


def count(n):
    return np.arange(1.0, n + 1)


def rosenbrock(x):
    return jnp.append(10 * (x[1::2] - x[::2] ** 2), 1 - x[::2])


def freudenstein_roth(x):
    a, b = x
    return jnp.array([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


def powell_badly_scaled(x):
    return jnp.array([1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001])


def brown_badly_scaled(x):
    return jnp.array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def beale(x):
    return np.array([1.5, 2.25, 2.625]) - x[0] * (1 - jnp.cumprod(jnp.full(3, x[1])))


def jennrich_sampson(x):
    return 2 + 2 * count(10) - jnp.exp(count(10) * x[:, None]).sum(0)


def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + (x[0] < 0) / 2
    return jnp.array([10 * (x[2] - 10 * turn), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]])


def bard(x):
    y = np.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u, v = count(15), 16 - count(15)
    return y - x[0] - u / (v * x[1] + np.minimum(u, v) * x[2])


def gaussian(x):
    half = [9, 44, 175, 540, 1295, 2420, 3521]
    y, t = np.array([*half, 3989, *half[::-1]]) / 1e4, (8 - count(15)) / 2
    return x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - y


def gulf(x):
    t = count(99) / 100
    return jnp.exp(-(jnp.abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


def box_3d(x):
    t = count(10) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return jnp.array([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return jnp.array([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def brown_dennis(x):
    t = count(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def biggs(x):
    def curve(x, t=count(13) / 10):  # noqa: B008
        return x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4])

    return curve(x) - curve([1, 10, 1, 5, 4, 3])


def watson(x):
    powers = np.vander(count(29) / 29, len(x), increasing=True)
    misfit = powers[:, :-1] @ (count(len(x) - 1) * x[1:]) - (powers @ x) ** 2 - 1
    return jnp.append(misfit, jnp.array([x[0], x[1] - x[0] ** 2 - 1]))


def penalty_1(x):
    return jnp.append(1e-5**0.5 * (x - 1), x @ x - 0.25)


def penalty_2(x):
    i, e = count(len(x))[1:], jnp.exp(x / 10)
    small = jnp.append(e[1:] + e[:-1] - np.exp(i / 10) - np.exp((i - 1) / 10), e[1:] - np.exp(-0.1))
    return jnp.append(1e-5**0.5 * small, jnp.array([x[0] - 0.2, count(len(x))[::-1] @ x**2 - 1]))


def variably_dimensioned(x):
    total = count(len(x)) @ (x - 1)
    return jnp.append(x - 1, jnp.array([total, total**2]))


def trigonometric(x):
    return len(x) - jnp.cos(x).sum() + count(len(x)) * (1 - jnp.cos(x)) - jnp.sin(x)


def brown_almost_linear(x):
    return jnp.append(x[:-1] + x.sum() - len(x) - 1, x.prod() - 1)


def boundary_value(x):
    h, padded = 1 / (len(x) + 1), jnp.pad(x, 1)
    return 2 * x - padded[:-2] - padded[2:] + h * h * (x + h * count(len(x)) + 1) ** 3 / 2


def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def linear_rank_1(x):
    return count(20) * (count(len(x)) @ x) - 1


def chebyquad(x):
    terms = [jnp.ones_like(x), 2 * x - 1]
    for _ in x[1:]:
        terms.append(2 * terms[1] * terms[-1] - terms[-2])
    integrals = [0 if i % 2 else 1 / (1 - i * i) for i in range(1, len(x) + 1)]
    return jnp.array(terms[1:]).mean(1) - np.array(integrals)


# Each has its usual start, and the least sum of squares that the paper gives.
PROBLEMS = {
    "rosenbrock": (rosenbrock, [-1.2, 1], 0),
    "freudenstein_roth": (freudenstein_roth, [0.5, -2], 48.9842),
    "powell_badly_scaled": (powell_badly_scaled, [0, 1], 0),
    "brown_badly_scaled": (brown_badly_scaled, [1, 1], 0),
    "beale": (beale, [1, 1], 0),
    "jennrich_sampson": (jennrich_sampson, [0.3, 0.4], 124.362),
    "helical_valley": (helical_valley, [-1, 0, 0], 0),
    "bard": (bard, [1, 1, 1], 8.21487e-3),
    "gaussian": (gaussian, [0.4, 1, 0], 1.12793e-8),
    "gulf": (gulf, [5, 2.5, 0.15], 0),
    "box_3d": (box_3d, [0, 10, 20], 0),
    "powell_singular": (powell_singular, [3, -1, 0, 1], 0),
    "wood": (wood, [-3, -1, -3, -1], 0),
    "brown_dennis": (brown_dennis, [25, 5, -5, -1], 85822.2),
    "biggs": (biggs, [1, 2, 1, 1, 1, 1], 5.65565e-3),
    "watson_6": (watson, [0] * 6, 2.28767e-3),
    "watson_9": (watson, [0] * 9, 1.39976e-6),
    "watson_12": (watson, [0] * 12, 4.72238e-10),
    "penalty_1": (penalty_1, count(10), 7.08765e-5),
    "penalty_2": (penalty_2, [0.5] * 10, 2.93660e-4),
    "variably_dimensioned": (variably_dimensioned, 1 - count(10) / 10, 0),
    "trigonometric": (trigonometric, [0.1] * 10, 2.79506e-5),
    "brown_almost_linear": (brown_almost_linear, [0.5] * 10, 0),
    "boundary_value": (boundary_value, count(10) / 11 * (count(10) / 11 - 1), 0),
    "broyden_tridiagonal": (broyden_tridiagonal, [-1] * 10, 0),
    "linear_rank_1": (linear_rank_1, [1] * 10, 380 / 82),
    "chebyquad": (chebyquad, count(8) / 9, 3.51687e-3),
}
