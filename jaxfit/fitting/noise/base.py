"""What the rest of a fit may ask of a noise model."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import namespace
from jaxfit.backend.tracing.program import trace
from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.solvers import LevenbergMarquardt
from jaxfit.solvers.protocol import Solver
from jaxfit.solvers.residuals import Reweighted

# Called with an argument's name, which of its entries are bad, what they are, and the remedy.
Forbid = Callable[[str, np.ndarray, str, str], None]


class Misfit(NamedTuple):
    """A loss as the solver takes it: a function of sqrt_weights·(model − `target`), flattened."""

    target: Array
    sizes: Array  # of the weighted data, which say how much of the loss is rounding
    reweight: Callable[[Array], Reweighted] | None = None  # None for the sum of squares


class ModelAt(Protocol):
    def __call__(self, inputs: Any, frozen: bool = False) -> Array:
        """The curve at these inputs. If it is `frozen`, it has no slope in the parameters."""


class Draw(NamedTuple):
    """What a parametric bootstrap draws new data from. First axes broadcast over the data sets."""

    shape: tuple[int, ...]  # (data sets, points)
    y: np.ndarray
    mean: np.ndarray
    sd: np.ndarray  # σ, or 1/√w
    level: Any  # s
    inputs: list[Any]  # shared, or marked `PerFit`
    tuning: Any


class Dependence(NamedTuple):
    """How a Jacobian, of shape (fits, parameters, points), depends on a tuning θ of one number.

    G is the derivative by θ of the noise's covariance, once that has been whitened.
    """

    whitened: np.ndarray
    slope: np.ndarray | None = None  # of `whitened`, by θ
    trace: Any = None  # of G
    square: Any = None  # the trace of G²


class LocalSolver(Protocol):
    """Fits of the problem's `rows` from `starts`. `changes` are fields of `SolveOptions`."""

    parameters: ParameterMap

    def solve(self, noise: Any, rows: np.ndarray, starts: np.ndarray, **changes: Any) -> Estimates:
        """The nearest minimum of that noise model's loss."""

    def evaluate(self, noise: Any, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        """The loss and the errors at `starts`."""

    def measure(self, noise: Any, rows: np.ndarray, starts: np.ndarray, **changes: Any) -> Any:
        """For each fit: the median |r|, the largest weighted model, the count, `residual_sums`."""


class Noise:
    """How measurements y scatter about the model's value μ, and so what a fit minimises.

    A point of weight w has variance s²·V(μ)/w, and the fit minimises Σ w·d(y, μ). A subclass
    gives V as `variance` and d as `deviance`, both in `jax.numpy`. The other members have defaults
    that follow from those two.

    Attributes:
        name: What `FitResult.loss` and the report call it.
        known_scale: Whether s is 1. Otherwise it is estimated, unless `sigma` is given.
        takes_weights: Whether a fit may give `sigma` or `weights`.
        support: The range of μ.
        outside: What an error message calls a μ that is not within it.
        is_likelihood: Whether the loss is −2·log-likelihood, as profiles and criteria need.
        smooth: Whether the loss has a curvature, for Gauss–Newton steps and standard errors.
        reweights: Whether `misfit` gives a `reweight`.
        resists_outliers: Whether a search should disregard isolated spikes.
        pointwise: Whether the points may be sorted, or taken a block at a time.
        independent: Whether each point has just the noise that `variance` states, and no other's.
        iterates: Whether `effective_curve` has a loop, which all of its slopes should share.
        approximate: Whether the loss holds a quadrature, which was checked only near the estimates.
        is_tuned: Whether it has numbers to find from the residuals, for which `Stacked` runs it.
        estimated_count: How many of those the criteria count, beside the level s.
        unmeasured: How many of the last points are priors or constraints.
        effort: The cost of a fit, in least-squares fits.
        tuning_size: How many numbers for each fit `misfit` takes as its `tuning`.
        residual_sum_count: How many numbers `residual_sums` gives.

    Examples:
        >>> class Gamma(jf.noise.Noise):
        ...     def variance(self, mean):
        ...         return mean**2
        ...
        ...     def deviance(self, y, mean):
        ...         return 2 * (y / mean - 1 - jnp.log(y / mean))
        >>> round(jf.fit("a*x", [1, 2, 4], [1, 4, 12], [1], noise=Gamma()).params["a"], 6)
        2.0
    """

    known_scale = False
    takes_weights = True
    support = -math.inf, math.inf
    outside = "outside its range"
    is_likelihood = True
    smooth = reweights = True
    resists_outliers = is_tuned = iterates = approximate = False
    pointwise = independent = True
    estimated_count = unmeasured = 0
    effort = 1
    tuning_size = residual_sum_count = 0
    misfit_name = "deviance"
    residual_name = "standardised residual"
    _identity: Any = None

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def comparable(self) -> bool:
        """Whether the norms of two fits say which is better. If not, their `misfit` does."""
        return self.is_likelihood and not self.is_tuned

    def variance(self, mean: Any) -> Any:
        """V(μ), for each point."""
        raise NotImplementedError(f"{self.name} must define variance(self, mean)")

    def deviance(self, y: Any, mean: Any) -> Any:
        """d(y, μ) = 2∫(y − t)/V(t)dt from μ to y, for each point."""
        raise NotImplementedError(f"{self.name} must define deviance(self, y, mean)")

    # Reading the data.

    def weighting(self) -> tuple[str, Any] | None:
        """The name and values of an array of its own that takes the place of `weights`."""
        return None

    def with_weighting(self, change: Callable[[str, Any], Any]) -> Self:
        """The same model, with `change(name, values)` for that array."""
        return self

    def placed(self, shape: tuple[int, ...], used: Any, first: int) -> tuple[Noise, list[Any]]:
        """The model for a y of this `shape`, and any arrays that its compiled code reads.

        Those follow the variables, from place `first`. `used` marks the points of all fits that
        count, and is None if all do.
        """
        return self, []

    def moved(self, places: Sequence[int]) -> Noise:
        """The model from `placed`, once each input i of its compiled code is at `places[i]`."""
        return self

    def check(self, y: Any, weighting: Any, forbid: Forbid) -> None:
        """Pass to `forbid` the measurements that cannot occur."""

    def response(self, y: Any, weighting: Any) -> Any:
        """`y` on the scale of the model."""
        return y

    def constant(self, y: Any, sqrt_weights: Any) -> Any:
        """The log-likelihood of a perfect fit with s = 1, summed over the last axis.

        The default is the saddle-point approximation, which is exact for Gaussian noise.
        """
        xp, used = namespace(y), True if sqrt_weights is None else sqrt_weights > 0
        with np.errstate(all="ignore"):
            precision = (1 if sqrt_weights is None else sqrt_weights**2) / self.variance(y)
            terms = xp.log(xp.broadcast_to(precision, y.shape) / (2 * math.pi)) / 2
        return xp.where(used & xp.isfinite(terms), terms, 0).sum(-1)

    # In compiled code.

    def effective_curve(self, model: ModelAt, points: Any, tuning: Array) -> Array:
        """The curve, or one whose gaps from y are independent where the model's own are not."""
        return model(points.inputs)

    def misfit(self, y: Array, sqrt_weights: Array | None, tuning: Array) -> Misfit:
        """Fisher scoring: each step is least squares under the variance at the current curve."""
        scale = weighted(sqrt_weights, y.shape, jnp.ones_like(y))
        used, flat = scale > 0, y.ravel()

        def reweight(weighted_mean: Array) -> Reweighted:
            mean = weighted_mean / scale
            precision = jax.lax.rsqrt(self.variance(mean) + jnp.zeros_like(mean))
            terms = precision, scale * (mean - flat) * precision, self.deviance(flat, mean)
            precision, residual, deviance = (jnp.where(used, term, 0) for term in terms)
            return Reweighted(precision, residual, jnp.abs(jnp.sum(scale**2 * deviance)))

        sizes = scale * jnp.abs(flat) / jnp.sqrt(self.variance(flat))
        sizes = jnp.where(used & jnp.isfinite(sizes), sizes, 0)
        return Misfit(jnp.zeros_like(y), sizes, reweight)

    def typical_residual(self, tuning: Array) -> Array | None:
        """The size of a residual, if outliers make their norm overstate it."""
        return None

    def standardised(
        self, y: Array, mean: Array, sqrt_weights: Any, tuning: Array
    ) -> tuple[Array, Any]:
        """The residuals r and their variances v, as `checks` takes them."""
        return sqrt_weights * (mean - y) / jnp.sqrt(self.variance(mean)), 1

    def solver(self, careful: bool, max_steps: Any, tolerance: Any, damping: Any) -> Solver:
        return LevenbergMarquardt(
            careful=careful, max_steps=max_steps, tolerance=tolerance, damping=damping
        )

    def residual_sums(self, model: ModelAt, points: Any, tuning: Array) -> list[Array]:
        """The sums over the points that its `solve` or its `retuned` asks for."""
        return []

    # Fitting.

    def solve(self, local: LocalSolver, rows: np.ndarray, starts: np.ndarray) -> Estimates:
        """The nearest minimum, with whatever else has to be estimated on the way."""
        return self.solve_at(local, rows, starts)

    def solve_globally(self, problem: Any, global_fit: Any) -> tuple[Estimates, int]:
        """For a loss that is no likelihood. `global_fit(problem)` is one by least squares."""
        raise NotImplementedError(f"shared cannot take loss={self.name!r}")

    def solve_at(self, local: LocalSolver, rows: Any, starts: Any, **changes: Any) -> Estimates:
        """The nearest minimum at one tuning, by way of its `guides` if need be."""
        found = local.solve(self, rows, starts, **changes)
        for guide in self.guides if np.count_nonzero(found.status) else ():
            if (stuck := np.flatnonzero(found.worth_retrying)).size:
                own = changes if guide.tuning_size else {}
                rough = local.solve(guide, rows[stuck], starts[stuck], **own)
                near = local.parameters.with_free(starts[stuck], rough.x)
                found.keep_better(stuck, local.solve(self, rows[stuck], near, **changes), None)
        return found

    @property
    def guides(self) -> tuple[Noise, ...]:
        """Other losses, whose minima are starts for a fit that has failed."""
        return ()

    def retuned(self, tuning: np.ndarray, sums: np.ndarray, rank: Any) -> np.ndarray:
        """A better tuning for each fit of `rank` parameters, from its `residual_sums`."""
        return tuning

    def tuned_constant(self, tuning: np.ndarray, sums: np.ndarray) -> Any:
        """What the tuning adds to `constant`."""
        return 0

    def estimates(self, tuning: np.ndarray) -> dict[str, np.ndarray]:
        """The tuning of each fit, by the names that users know."""
        return {}

    def at(self, tuning: Any) -> Self:
        """The model whose `variance` is that at this tuning, of one fit or with a row for each."""
        return self

    def first_guesses(self, values: np.ndarray, linear: Any, errors: np.ndarray) -> list[Any]:
        """Starts to try in turn, given a least-squares answer and its `linear` parameters."""
        return [values]

    # After the fit.

    @property
    def schemes(self) -> tuple[str, ...]:
        """The kinds of bootstrap that suit it. The first is the default."""
        return ("parametric", "pairs") if self.known_scale else ("pairs",)

    def observations(self, x: Any, y: Any, used: Any) -> tuple[Any, Any]:
        """What was observed, and which of it was used. Fits of the same can be compared."""
        return y, used

    def contributions(self, y: np.ndarray, mean: np.ndarray, sqrt_weights: Any) -> np.ndarray:
        """Each point's part of a fit's `norm`, which is their root sum of squares."""
        return sqrt_weights * np.sqrt(np.abs(self.deviance(y, mean)))

    def dependence(self, jacobian: np.ndarray, mean: Any, used: Any, tuning: Any) -> Dependence:
        """Of a weighted `jacobian`. The other arrays have a row for each fit."""
        return Dependence(jacobian / np.sqrt(self.variance(mean) + 0 * mean)[:, None])

    def draw(self, rng: np.random.Generator, mean: Any, sd: Any, shape: Any) -> np.ndarray:
        """New responses about `mean`, where `sd` is s/√w."""
        return rng.normal(mean, sd * np.sqrt(self.variance(mean)), shape)

    def simulate(self, rng: np.random.Generator, draw: Draw) -> Draw:
        """`draw`, with new responses for its `y`, and any new `inputs`."""
        y = self.at(draw.tuning).draw(rng, draw.mean, draw.level * draw.sd, draw.shape)
        return draw._replace(y=y)

    def wild_multipliers(self, rng: np.random.Generator, shape: Any) -> np.ndarray:
        """What the wild bootstrap multiplies each residual by."""
        return rng.standard_normal(shape)

    def prediction_interval(
        self, mean: Any, errors: Any, sd: Any, critical: Any, level: float
    ) -> np.ndarray:
        """The ends that hold a new response, about a `mean` that has these standard `errors`."""
        width = critical * np.hypot(errors, sd * np.sqrt(self.variance(mean)))
        return np.array([mean - width, mean + width])

    def describe_errors(self, dof: int) -> str:
        """Where the standard errors come from, for the report."""
        if self.known_scale:
            return f"Errors follow from the variance that {self.name} states."
        if not dof:
            return "No points are left to estimate the noise: give sigma to get errors."
        return "Errors use the noise level estimated from the residuals."

    # Selecting compiled code. Noise models that are equal share it.

    def prepared(self, sigma_given: bool) -> Self:
        """A copy for one fit, which equals another only if their formulas trace alike."""
        own, point = copy.deepcopy(self), jax.ShapeDtypeStruct((), float)
        traced = trace(lambda y, mean: (own.variance(mean), own.deviance(y, mean)), point, point)
        numbers = [np.asarray(array).tobytes() for array in (traced.scalars, *traced.arrays)]
        own.known_scale |= sigma_given
        own._identity = type(own), traced.program, *numbers
        return own

    def for_kernel(self) -> Noise:
        """The same model, without whatever does not change its compiled code."""
        return self

    def __eq__(self, other: object) -> bool:
        return self is other or (self._identity or 0) == getattr(other, "_identity", None)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_identity"}


def weighted(sqrt_weights: Array | None, shape: tuple[int, ...], values: Array) -> Array:
    """sqrt_weights·values, flattened, and zero at the points left out."""
    if sqrt_weights is not None:
        values = jnp.where(sqrt_weights > 0, sqrt_weights * values, 0)
    return jnp.broadcast_to(values, shape).ravel()


def raised_amplitudes(values: np.ndarray, linear: Any, errors: np.ndarray) -> np.ndarray:
    """Least squares can leave a curve that is not positive, which larger amplitudes may mend."""
    raised = values.copy()
    raised[:, linear] = abs(values[:, linear])
    raised[:, linear] += np.nan_to_num(errors[:, linear], nan=0.1, posinf=0.1)
    return raised


def reweighted(curvature: Array, slope: Array, loss: Array) -> Reweighted:
    """Least-squares rows for a loss Σρ with `slope` ψ = ρ′ and a chosen `curvature` h > 0.

    The rows √h·J and the residuals ψ/√h have its exact gradient, and JᵀhJ for its Hessian.
    """
    sqrt_weight = jnp.sqrt(curvature)
    return Reweighted(sqrt_weight, jnp.where(curvature > 0, slope / sqrt_weight, 0), 2 * loss.sum())
