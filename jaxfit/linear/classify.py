"""Logistic and softmax regression: one model, in which two classes have one free logit."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import Values, as_array, is_traced, only_when, pytree_class
from jaxfit.linalg import in_turn, matmul, norm, total
from jaxfit.linear import newton, simplex
from jaxfit.linear.data import Data, Options, Regression, implicit, is_penalty, predicted, regress
from jaxfit.linear.descent import descend
from jaxfit.linear.factor import triangle, whiten
from jaxfit.status import Status

_LEAST_DESCENT_WORK = 1_000_000  # multiplications in one of Newton's steps
_SAMPLE = 16  # rows for each coefficient, which usually prove that there is a minimum
_MOST_APART = 3


@pytree_class
class Classifier(Regression):
    """`predict` gives logits.

    Attributes:
        log_likelihood: Minus the weighted cross-entropy.
        separable: A plane divides some of the classes without error, so the likelihood
            has no maximum. The status is then `UNBOUNDED`; a positive `lam` is the remedy,
            unless a class is absent and there is an intercept.
    """

    log_likelihood: Array
    separable: Array

    def probabilities(self, A: Values) -> Array:
        """Of class 1 for `logistic`, shape (n,); of every class for `softmax`, shape (n, K)."""
        link = jax.nn.softmax if self.several_outputs else jax.nn.sigmoid
        return predicted(self._design(A), self.coef, self.intercept, self.several_outputs, link)


def logistic(A: Values, y: Values, lam: Values = 0.0, **options: Unpack[Options]) -> Classifier:
    """Minimise the cross-entropy of P(y = 1) = σ(Aw), plus λ‖w‖²/2, for y of zeros and ones.

    A weight counts its row that many times. λ is scikit-learn's 1/C. `ridge` has the options.

    Examples:
        >>> fit = jf.linear.logistic(np.ones((4, 1)), [0, 1, 1, 1])
        >>> round(float(fit.probabilities([[1.0]])[0]), 9)
        0.75
    """
    y, lam = as_array(y, "y", 1), as_array(lam, "lam", 0)
    return regress(_logistic, A, y, lam, **options)


def softmax(
    A: Values,
    y: Values,
    lam: Values = 0.0,
    *,
    classes: int | None = None,
    **options: Unpack[Options],
) -> Classifier:
    """`logistic` for labels from 0 to K − 1. `coef` has shape (p, K), and its rows sum to zero.

    Args:
        classes: K. By default the number of labels, which `jit` and `vmap` cannot know.

    Examples:
        >>> fit = jf.linear.softmax(np.ones((4, 1)), [0, 1, 2, 2])
        >>> np.round(fit.probabilities([[1.0]]), 9).tolist()
        [[0.25, 0.25, 0.5]]
    """
    y, lam = as_array(y, "y", 1), as_array(lam, "lam", 0)
    if classes is None:
        if is_traced(y):
            raise TypeError("softmax needs classes=K when the labels are traced")
        seen = np.unique(np.asarray(y)[np.isfinite(np.asarray(y))])
        if np.any(seen != np.arange(classes := len(seen))):
            raise ValueError(f"y must use each label from 0 to K − 1, or pass classes=K: {seen}")
    if classes < 2:
        raise ValueError(f"classes must be at least 2, not {classes}")
    return regress(_softmax, A, y, lam, classes=int(classes), **options)


def _logistic(data: Data, lam: Array) -> Classifier:
    coef, status, valid, fields = _fit(data, lam, jnp.array([[0], [1]], lam.dtype))
    return data.finish(Classifier, coef[1], status, valid, **fields)


def _softmax(data: Data, lam: Array, classes: int) -> Classifier:
    contrasts = np.linalg.qr(np.ones((classes, 1)), mode="complete").Q[:, 1:]
    coef, status, valid, fields = _fit(data, lam, jnp.asarray(contrasts, lam.dtype))
    fit = jax.vmap(lambda w: data.finish(Classifier, w, status, valid, **fields), 0, -1)(coef)
    shared: Any = {name: getattr(fit, name).max() for name in ("status", *fields)}
    return dataclasses.replace(fit, several_outputs=True, **shared)


class _Entropy(NamedTuple):
    """The penalised cross-entropy as a function of x, which holds a row for each free logit.

    Its margins are each rival's logit less that of the row's label, then the penalised terms.
    """

    columns: Array  # (n, p), whitened
    relative: Array  # (rivals, free, n): how each free logit enters each margin
    weights: Array
    shrunk: Array  # (penalised, p): what turns x into the coefficients
    lam: Array

    @property
    def free(self) -> int:
        return self.relative.shape[1]

    def leads(self, x: Array) -> tuple[Array, Array]:
        """The margins of the rivals, shape (rivals, n), and the penalised coefficients."""
        x = x.reshape(-1, self.columns.shape[1])
        logits = _each(lambda rows: matmul(self.columns, rows.T).T, x)
        return total((self.relative * logits).swapaxes(0, 1)), matmul(x, self.shrunk.T)

    def gradient(self, x: Array) -> tuple[Array, Array, Array]:
        """The gradient, and the slopes of both parts of `leads`."""
        rivals, coef = self.leads(x)
        slopes, pulls = self.weights * _chances(rivals)[1:], self.lam * coef
        by_logit = total(self.relative * slopes[:, None])
        gradient = _each(lambda rows: matmul(rows, self.columns), by_logit)
        return (gradient + matmul(pulls, self.shrunk)).ravel(), slopes, pulls

    def lengths(self) -> Array:
        """Those of the rivals' rows of `design`."""
        squares = total((self.relative**2).swapaxes(0, 1))
        return jnp.sqrt(squares * jnp.sum(self.columns**2, 1))

    def design(self) -> Array:
        """The matrix that turns x into all the margins. It is `free`² times the size of A."""
        return jnp.vstack([self._by_rival(self.relative), self._penalised()])

    def hessian(self, x: Array) -> Array:
        """A block for each pair of free logits, each from one weighted product."""
        roots, (first, second) = self._roots(self.leads(x)[0]), np.triu_indices(self.free)

        def block(pair: Array) -> Array:
            curvatures = total(roots[:, pair[0]] * roots[:, pair[1]])
            return matmul((curvatures[:, None] * self.columns).T, self.columns)

        places = np.zeros((self.free, self.free), int)
        places[first, second] = places[second, first] = range(len(first))
        penalty = jnp.eye(self.free, dtype=x.dtype)[..., None, None] * self.lam
        blocks = lax.map(block, np.c_[first, second])[places]
        blocks += penalty * matmul(self.shrunk.T, self.shrunk)
        return blocks.swapaxes(1, 2).reshape(len(x), len(x))

    def near(self, margins: Array) -> newton.Local:
        shape = self.relative[:, 0].shape
        count = math.prod(shape)

        def slopes(margins: Array) -> Array:
            chances = _chances(margins[:count].reshape(shape))[1:]
            return jnp.append(self.weights * chances, self.lam * margins[count:])

        root = triangle(self._by_rival(self._roots(margins[:count].reshape(shape))))
        return newton.Local(slopes, jnp.vstack([root, jnp.sqrt(self.lam) * self._penalised()]), 0)

    def _roots(self, rivals: Array) -> Array:
        """Shaped like `relative`: a root of each row's Hessian in the free logits."""
        # With chances q of the rivals, √q·(I − 1qᵀ/(1 + √(1 − Σq))) is a root of diag(q) − qqᵀ.
        chances = _chances(rivals)
        if len(rivals) == 1:
            return jnp.sqrt(self.weights * chances[0] * chances[1]) * self.relative
        centre = total(self.relative * (chances[1:] / (1 + jnp.sqrt(chances[0])))[:, None])
        return jnp.sqrt(self.weights * chances[1:])[:, None] * (self.relative - centre)

    def _by_rival(self, factors: Array) -> Array:
        rows = lax.optimization_barrier(factors.mT)[..., None] * self.columns[:, None]
        return lax.optimization_barrier(rows.reshape(math.prod(rows.shape[:2]), -1))

    def _penalised(self) -> Array:
        return jnp.kron(jnp.eye(self.free, dtype=self.lam.dtype), self.shrunk)


def _each(product: Callable[[Array], Array], rows: Array) -> Array:
    """`product(rows)`. XLA takes a few rows sooner one at a time."""
    if len(rows) > _MOST_APART:
        return product(rows)
    return jnp.stack([product(row) for row in lax.optimization_barrier(list(rows))])


def _chances(rivals: Array) -> Array:
    """Shape (classes, n), with the row's own class first."""
    top = lax.stop_gradient(functools.reduce(lax.max, jnp.unstack(rivals)).clip(0))
    odds = lax.optimization_barrier(jnp.exp(jnp.pad(rivals, ((1, 0), (0, 0))) - top))
    return odds / total(odds)


def _fit(data: Data, lam: Array, contrasts: Array) -> tuple[Array, Array, Array, dict[str, Array]]:
    """The coefficients of each class's logit, which are contrasts·(free coefficients)."""
    columns, weights, (classes, free) = data.with_constant(), data.weights, contrasts.shape
    labels = data.y == jnp.arange(classes)[:, None]
    valid = labels.any(0).all() & is_penalty(lam)
    penalised = jnp.eye(len(data.scale), columns.shape[1], dtype=lam.dtype)
    # This makes the Hessian at zero the identity.
    roots = data.sqrt_weights * contrasts[:, 0].std()
    stacked = jnp.vstack([columns * roots[:, None], jnp.sqrt(lam) * penalised])
    _, whitener, kept = whiten(lax.stop_gradient(stacked))
    own, kept = jnp.where(valid, data.y, 0).astype(np.int32), jnp.tile(kept, free)
    others = contrasts[(np.arange(classes)[:, None] + np.arange(1, classes)) % classes]
    relative = (others - contrasts[:, None]).transpose(1, 2, 0)[..., own] * (weights > 0)
    entropy = _Entropy(
        matmul(columns, whitener), relative, weights, matmul(penalised, whitener), lam
    )
    usable = valid & data.valid
    absent = data.intercept & jnp.any(matmul(labels.astype(lam.dtype), weights) == 0)
    x, status = _minimise(lax.stop_gradient(entropy), kept, usable & ~absent)
    status = jnp.where(absent & usable, Status.UNBOUNDED, status)
    x = implicit(lambda x: jnp.where(kept, entropy.gradient(x)[0], x), x)
    logs = jax.nn.log_softmax(jnp.pad(entropy.leads(x)[0], ((1, 0), (0, 0))), 0)
    coef = matmul(contrasts, matmul(x.reshape(free, -1), whitener.T))
    fields = {"log_likelihood": matmul(weights, logs[0]), "separable": status == Status.UNBOUNDED}
    return coef, status, valid, fields


def _minimise(entropy: _Entropy, kept: Array, wanted: Array) -> tuple[Array, Array]:
    """The minimum and its status. Where Newton's steps are dear, cheap ones are tried first."""
    (rivals, _, count), size = entropy.relative.shape, len(kept)
    x, done = jnp.zeros(size, entropy.lam.dtype), ~wanted
    if rivals * count * size**2 >= _LEAST_DESCENT_WORK:
        lengths, heights = entropy.lengths(), jnp.linalg.norm(entropy.shrunk, axis=1)

        def slope(x: Array) -> tuple[Array, Array]:
            gradient, slopes, pulls = entropy.gradient(x)
            return gradient, (jnp.sum(slopes * lengths) + jnp.sum(abs(pulls) * heights)) / size

        x, found = descend(slope, lambda x: entropy.hessian(x) + jnp.diag(~kept), x, wanted)
        proof = functools.partial(_has_minimum, kept=kept, stride=1 + count // (_SAMPLE * size))
        done |= only_when(found & (entropy.lam == 0), proof, found, entropy, x)

    def by_newton(entropy: _Entropy, x: Array) -> tuple[Array, Array]:
        design, neither = entropy.design(), jnp.zeros(2, bool)
        point = newton.minimise(design, newton.Point(x, matmul(design, x), x[0]), entropy.near)
        sure = only_when(entropy.lam == 0, _has_minimum, jnp.array(True), entropy, point.x, kept)
        verdict = only_when(~sure, lambda a: _separable(-a[: rivals * count]), neither, design)
        status = jnp.select(list(verdict), [Status.UNBOUNDED, Status.MAX_STEPS], point.status)
        return point.x, status.astype(np.int32)

    return only_when(~done, by_newton, (x, jnp.int32(Status.CONVERGED)), entropy, x)


def _has_minimum(entropy: _Entropy, x: Array, kept: Array, stride: int = 1) -> Array:
    """A proof, without a penalty, from the gradient g and the Hessian H at any point.

    Along a unit direction d that raises no margin, dᵀHd ≤ |g·d|·max‖row‖. So there is no such
    direction if the least eigenvalue of H exceeds ‖g‖·max‖row‖. The Hessian of only some rows is
    smaller, so a `stride` keeps the proof sound.
    """
    (gradient, slopes, _), rows = entropy.gradient(x), entropy.lengths()
    columns, relative, weights, *rest = entropy
    some = _Entropy(columns[::stride], relative[..., ::stride], weights[::stride], *rest)
    eps, hessian = jnp.finfo(x.dtype).eps, some.hessian(x)
    steepest = norm(gradient) + 16 * eps * jnp.sum(slopes * rows)
    least = 2 * steepest * rows.max() + eps**0.75 * jnp.trace(hessian)
    excess = hessian + jnp.diag(jnp.where(kept, -least, 1))
    return jnp.isfinite(in_turn(jnp.linalg.cholesky, excess)).all()


def _separable(leads: Array) -> Array:
    """Whether some x puts no label behind a rival class and some ahead; and if that is unknown.

    A linear program decides this. Newton's method cannot, as its gradient vanishes either way.
    """
    rows = jnp.vstack([leads, leads.mean(0)])
    limits = jnp.zeros_like(rows[:, 0]).at[-1].set(1)
    kinks = simplex.Kinks.walls(rows, limits, jnp.full_like(limits, 1 / len(leads)).at[-1].set(1))
    vertex = simplex.minimise(kinks, jnp.zeros_like(rows[0]))
    rounding = jnp.finfo(rows.dtype).eps ** 0.7 * jnp.abs(rows).sum(1) * jnp.abs(vertex.x).max()
    enough = matmul(rows, vertex.x) >= jnp.where(limits > 0, 0.5, -rounding)
    return jnp.stack([enough.all(), vertex.status != Status.CONVERGED])
