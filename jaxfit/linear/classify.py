"""Logistic and softmax regression: one model, in which two classes have one free logit."""

import dataclasses
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import Values, as_array, is_traced, only_when, pytree_class
from jaxfit.linalg import in_turn, matmul, norm
from jaxfit.linear import newton, simplex
from jaxfit.linear.data import Data, Options, Regression, implicit, is_penalty, predicted, regress
from jaxfit.linear.factor import triangle, whiten
from jaxfit.status import Status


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


def _fit(data: Data, lam: Array, contrasts: Array) -> tuple[Array, Array, Array, dict[str, Array]]:
    """The coefficients of each class's logit, which are contrasts·(free coefficients)."""
    columns, weights, (classes, free) = data.with_constant(), data.weights, contrasts.shape
    count, size = len(columns), len(data.scale)
    labels = data.y[:, None] == jnp.arange(classes)
    valid = labels.any(1).all() & is_penalty(lam)
    penalised = jnp.eye(size, columns.shape[1], dtype=lam.dtype)
    stacked = jnp.vstack([columns * data.sqrt_weights[:, None], jnp.sqrt(lam) * penalised])
    _, whitener, kept = whiten(lax.stop_gradient(stacked))
    # The margins are each rival's logit less that of the row's label, then the penalised terms.
    own, rivals = jnp.argmax(labels, 1), count * (classes - 1)
    relative = contrasts[(own[:, None] + np.arange(1, classes)) % classes] - contrasts[own, None]
    relative *= (weights > 0)[:, None, None]
    logits = matmul(columns, whitener)[:, None, :, None] * relative[:, :, None]
    logits = lax.optimization_barrier(logits.reshape(count, classes - 1, -1))
    shrunk = jnp.kron(matmul(penalised, whitener), jnp.eye(free, dtype=lam.dtype))
    design = lax.optimization_barrier(jnp.vstack([logits.reshape(rivals, -1), shrunk]))

    def with_own(margins: Array) -> Array:
        """Shape (classes, rows), with the row's own class first."""
        return jnp.pad(margins[:rivals].reshape(count, -1).T, ((1, 0), (0, 0)))

    def slopes(margins: Array) -> Array:
        chances = jax.nn.softmax(with_own(margins), 0)[1:]
        return jnp.append((weights * chances).T, lam * margins[rivals:])

    def near(margins: Array) -> newton.Local:
        # With chances q of the rivals, √q·(I − 1qᵀ/(1 + √(1 − Σq))) is a root of diag(q) − qqᵀ.
        chances = lax.optimization_barrier(jax.nn.softmax(with_own(margins), 0))
        if classes == 2:
            hessian_root = jnp.sqrt(weights * chances[0] * chances[1])[:, None] * logits[:, 0]
        else:
            shares = chances[1:] / (1 + jnp.sqrt(chances[0]))
            centre: Any = sum(share[:, None] * logits[:, k] for k, share in enumerate(shares))
            hessian_root = jnp.sqrt(weights * chances[1:]).T[..., None] * (logits - centre[:, None])
        root = jnp.vstack(
            [triangle(lax.stop_gradient(hessian_root.reshape(rivals, -1))), jnp.sqrt(lam) * shrunk]
        )
        return newton.Local(lambda m: lax.stop_gradient(slopes(m)), lax.stop_gradient(root), 0)

    def gradient(x: Array) -> Array:
        return jnp.where(jnp.repeat(kept, free), matmul(slopes(matmul(design, x)), design), x)

    fixed, usable = lax.stop_gradient(design), valid & data.valid
    absent = data.intercept & jnp.any(matmul(weights, labels.astype(lam.dtype)) == 0)
    start = newton.Point(jnp.zeros_like(fixed[0]), jnp.zeros_like(fixed[:, 0]), jnp.array(0))
    point = newton.minimise(fixed * ~absent, start, near)

    def decide(margins: Array) -> Array:
        local = near(margins)
        sure = _has_minimum(fixed, local.slopes(margins), local.root, jnp.repeat(kept, free))
        return only_when(~sure, lambda rows: _separable(-rows[:rivals]), neither, fixed)

    neither = jnp.zeros(2, bool)
    separable, stuck = only_when(usable & (lam == 0), decide, neither, point.margins)
    separable = (absent | separable) & usable
    x = implicit(gradient, point.x)
    likelihood = matmul(weights, jax.nn.log_softmax(with_own(matmul(design, x)), 0)[0])
    status = jnp.select([separable, stuck], [Status.UNBOUNDED, Status.MAX_STEPS], point.status)
    coef = matmul(contrasts, matmul(whitener, x.reshape(-1, free)).T)
    return coef, status, valid, {"log_likelihood": likelihood, "separable": separable}


def _has_minimum(design: Array, slopes: Array, root: Array, kept: Array) -> Array:
    """A proof from the gradient g and the Hessian H = rootᵀroot at any point.

    Along a unit direction d that raises no margin, dᵀHd ≤ |g·d|·max‖row‖. So there is no such
    direction if the least eigenvalue of H exceeds ‖g‖·max‖row‖.
    """
    eps, hessian = jnp.finfo(design.dtype).eps, matmul(root.T, root)
    rows = jnp.sqrt(jnp.sum(design * design, 1))
    steepest = norm(matmul(slopes, design)) + 16 * eps * matmul(jnp.abs(slopes), rows)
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
