"""Every pair of features either works or is refused, and 95% intervals cover 95%."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf

X, RATE = np.linspace(0.1, 4, 60), 0.8
LAGS = abs(np.subtract.outer(np.arange(60), np.arange(60)))
MATRIX = 0.02**2 * 0.5**LAGS


class Gamma(jf.noise.Noise):
    def variance(self, mean):
        return mean**2

    def deviance(self, y, mean):
        return 2 * (y / mean - 1 - jnp.log(y / mean))


def plain(rng, mean):
    return rng.normal(mean, 0.02)


def drifting(rng, mean):
    return mean + rng.normal(size=mean.shape) @ np.linalg.cholesky(MATRIX).T


# The arguments for each kind of noise, and a way to draw it.
NOISES = {
    "proportional": ({"noise": jf.noise.Proportional()}, lambda rng, m: rng.normal(m, 0.08 * m)),
    "power": ({"noise": jf.noise.Proportional(None)}, lambda rng, m: rng.normal(m, 0.04 * m**0.7)),
    "covariance": ({"noise": jf.noise.Covariance(MATRIX)}, drifting),
    "AR1": ({"noise": jf.noise.AR1()}, drifting),
    "binomial": ({"noise": jf.noise.Binomial(200)}, lambda rng, m: rng.binomial(200, m)),
    "own": ({"noise": Gamma()}, lambda rng, m: rng.gamma(100, m / 100)),
    "poisson": ({"loss": "poisson"}, lambda rng, m: rng.poisson(m)),
    "huber": ({"loss": "huber"}, plain),
}
DENSITIES, DENSITY_OPTIONS = (
    ("density", "extended"),
    "tied priors bounds batch untraced ode".split(),
)
OTHERS = "tied priors bounds sigma_x complex outputs joint batch shared untraced".split()
PAIRS = [*itertools.combinations(OTHERS, 2), *itertools.product(NOISES, OTHERS)]
PAIRS += [("ode", other) for other in (*NOISES, *OTHERS) if other != "untraced"]
PAIRS += [(kind, other) for kind in DENSITIES for other in DENSITY_OPTIONS]
REFUSED = {
    *((noise, "sigma_x") for noise in NOISES),
    *((noise, "complex") for noise in NOISES if noise != "huber"),
    *((noise, "outputs") for noise in ("covariance", "AR1")),
    *((noise, "shared") for noise in ("proportional", "power", "covariance", "AR1")),
    *(("huber", other) for other in ("priors", "joint")),
    *(("sigma_x", other) for other in ("complex", "outputs", "shared", "untraced")),
    ("priors", "shared"),
    ("ode", "sigma_x"),
}


def fitted(features, rows=3, p0=None, seed=0):
    rng = np.random.default_rng(seed)
    options, draw = next((NOISES[name] for name in features if name in NOISES), ({}, plain))
    size, batch = (
        200 if "poisson" in features else 1,
        (rows,) * bool({"batch", "shared"} & {*features}),
    )

    def model(x, a, k, c):
        curve = size * (a * np.exp(-(float(k) if "untraced" in features else k) * x) + c)
        curve = np.stack([curve, curve / 2]) if "outputs" in features else curve
        return curve * np.exp(1j * x) if "complex" in features else curve

    x, mean = X, model(X, 0.7, RATE, 0.1) + np.zeros((*batch, *[1] * (1 + ("outputs" in features))))
    y = draw(rng, abs(mean)) * (np.exp(1j * X) if "complex" in features else 1)
    shared = {}
    if "ode" in features:
        curve = f"{size}*(A + c)" + "*exp(1j*x)" * ("complex" in features)
        observe = [curve, f"{curve}/2"][: 1 + ("outputs" in features)]
        model, p0 = jf.models.ode({"A": "-k*A"}, {"A": "a"}, observe), {"a": 0.6, "k": 1, "c": 0.2}
    if "sigma_x" in features:
        x = rng.normal(X, 0.04, (*batch, 60))
        options = {"sigma_x": 0.04, **({} if options else {"sigma": 0.02}), **options}
    if "tied" in features:
        shared["tied"] = {"c": "a/7"}
    if "priors" in features:
        shared["priors"] = {"k": (rng.normal(RATE, 0.03, batch), 0.03)}
    if "bounds" in features:
        shared["bounds"] = {"k": (0, 5), "a": (0, None)}
    if features[0] in DENSITIES:
        return density_fit(features, rng, batch, shared)
    if "joint" in features:
        other = rng.normal(50 * np.exp(-RATE * X[:20]), 1, (*batch, 20))
        sets = [jf.Dataset(model, x, y, **options), jf.Dataset("b*exp(-k*x)", X[:20], other)]
        return jf.fit_joint(sets, p0 and {**p0, "b": 40}, **shared)
    if "shared" in features:
        shared["shared"] = "k"
    return (jf.fit_batch if batch else jf.fit)(model, x, y, p0, **options, **shared)


def density_fit(features, rng, batch, options):
    """A decay on a flat background, in the proportions of the curves."""

    def shape(x, a, k, c):
        return 2000 * (a * np.exp(-(float(k) if "untraced" in features else k) * x) + c)

    if "ode" in features:
        shape = jf.models.ode({"A": "-k*A"}, {"A": "a"}, "2000*(A + c)")
    events = np.c_[
        rng.exponential(1 / RATE, (*batch, 1750)).reshape(-1, 1750),
        rng.uniform(0, 8, (*batch, 1600)).reshape(-1, 1600),
    ].reshape(*batch, -1)
    events, extended = np.ma.masked_greater(events, 8), "extended" in features
    fixed = None if extended or "tied" in features else {"a": 0.7}
    p0 = {"a": 0.7, "k": 1, "c": 0.2} if "ode" in features else None
    return jf.fit_density(
        shape, events, p0, range=(0, 8), extended=extended, fixed=fixed, **options
    )


def cases():
    """Every tenth pair is a quick sample of the table, but for the slow kinds."""
    pairs = [pair for pair in PAIRS if pair != ("joint", "shared")]  # which has no such argument
    for i, pair in enumerate(pairs):
        quick = pair in REFUSED or (
            i % 10 == 0 and {"ode", "untraced", *DENSITIES}.isdisjoint(pair)
        )
        yield pytest.param(pair, id="-".join(pair), marks=() if quick else pytest.mark.thorough)


@pytest.mark.parametrize("pair", [*cases()])
def test_a_pair_works_or_is_refused(pair):
    if pair in REFUSED:
        with pytest.raises(ValueError, match=r"sigma_x|complex|shared|likelihood|AR1|covariance"):
            fitted(pair)
        return
    result = fitted(pair)
    assert np.all(abs(result.params["k"] - RATE) < 4 * result.stderr["k"])
    wald = np.array(result.confidence_intervals()["k"])
    methods = {"profile": "huber" not in pair, "bootstrap": "shared" not in pair}
    count = 1000 if "AR1" in pair else 200  # an estimated correlation gives long tails
    for method in filter(methods.get, methods):
        ends = result.confidence_intervals(method=method, count=count)["k"]
        np.testing.assert_allclose(ends, wald, atol=0.5 * np.diff(wald, axis=0).max())
    part = result["0"] if "joint" in pair else result
    low, high = part.band(X[:3])
    assert np.all((low.real < part.predict(X[:3]).real) & (part.predict(X[:3]).real < high.real))
    assert np.isfinite(result.aic).all() or "huber" in pair


@pytest.mark.parametrize("feature", [*NOISES, "priors", "sigma_x", "joint"])
@pytest.mark.parametrize(
    "method",
    ["wald", *(pytest.param(m, marks=pytest.mark.thorough) for m in ("profile", "bootstrap"))],
)
def test_intervals_cover(feature, method):
    if (feature, method) == ("huber", "profile"):
        pytest.skip("it is no likelihood")
    result = fitted(
        (feature, "batch"), 2000 if method == "wald" else 1000, {"a": 0.6, "k": 1, "c": 0.2}
    )
    intervals = result.confidence_intervals(method=method, count=199)
    covered = [
        np.mean((intervals[n][0] < v) & (v < intervals[n][1]))
        for n, v in {"a": 0.7, "k": RATE}.items()
    ]
    print(feature, method, covered)
    assert 0.93 <= np.mean(covered) <= 0.97
