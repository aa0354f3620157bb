"""A system's impulse response from its input and output, with the length chosen by validation."""

import jax.numpy as jnp
from jax import Array

from jaxfit.arrays import Values, as_array, floating, pytree_class, whole
from jaxfit.backend.compile import blocking_jit
from jaxfit.basis import lagged
from jaxfit.linear.data import Outcome, blank
from jaxfit.linear.subsets import nested
from jaxfit.losses import lp_norm
from jaxfit.status import Status


@pytree_class
class Identified(Outcome):
    """Moving-average models with 0, 1, ..., `delays` delays, and the best of them.

    Attributes:
        order: The delays of the model of least validation error, or −1 on failure.
        coef: Its impulse response h, shape (delays + 1,), with zeros after h[order].
        intercept: Its constant, or zero.
        training_error: The root mean square, indexed by the number of delays.
        validation_error: The same, on the later samples.
    """

    order: Array
    coef: Array
    intercept: Array
    training_error: Array
    validation_error: Array


def identify(
    u: Values,
    y: Values,
    delays: int,
    *,
    train: int | None = None,
    at_rest: bool = False,
    intercept: bool = False,
) -> Identified:
    """Fit y(t) = h₀u(t) + ... + hₖu(t − k) for each k ≤ `delays`, and choose k by validation.

    Args:
        u: The input, shape (n,).
        y: The output, shape (n,). A row that needs a NaN of either is skipped.
        train: How many samples to fit, by default the first half. The rest validate.
        at_rest: The input was zero before the record began. Otherwise it is unknown, and the
            first `delays` outputs are not used.
        intercept: Add a constant to the model.

    Examples:
        >>> u, noise = np.random.default_rng(1).normal(size=(2, 140))
        >>> y = np.convolve(u, [1.0, 0.5, -0.5])[:140] + 0.1 * noise
        >>> jf.timeseries.identify(u, y, 20).coef[:3].round(1).tolist()
        [1.0, 0.5, -0.5]
    """
    u, y, delays = as_array(u, "u", 1), as_array(y, "y", 1), whole(delays, "delays")
    if len(u) != len(y):
        raise ValueError(f"u has {len(u)} samples, but y has {len(y)}")
    train = len(y) // 2 if train is None else whole(train, "train")
    skip = 0 if at_rest else delays
    if not (least := skip + delays + 1 + intercept) <= train < len(y):
        raise ValueError(
            f"{delays} delays need at least {least} samples to fit and one to validate, but "
            f"there are {train} and {len(y) - train}: lower delays, change train, or pass "
            "at_rest=True if the input was zero before the record began"
        )
    return _identify(u, y, train, skip, delays, bool(intercept))


@blocking_jit(2, 3, 4, 5)
def _identify(u: Array, y: Array, train: int, skip: int, delays: int, offset: bool) -> Identified:
    design = lagged(u.astype(floating(u, y)), delays)
    used = ~jnp.isnan(design).any(1) & ~jnp.isnan(y)
    design, y = jnp.where(used[:, None], design, 0), jnp.where(used, y, 0)
    fitted, held = slice(skip, train), slice(train, None)
    fits = nested(design[fitted], y[fitted], weights=used[fitted], intercept=offset)
    errors = jnp.where(used, fits.predict(design) - y, 0)
    training, validation = (
        lp_norm(errors[:, part], 2, 1) / jnp.sqrt(used[part].sum(dtype=errors.dtype))
        for part in (fitted, held)
    )
    # Of errors that differ only by rounding, as without noise, take the shortest model's.
    rounding = 100 * jnp.finfo(errors.dtype).eps * jnp.abs(y).max()
    order = jnp.argmax(validation <= validation.min() + rounding)
    valid = jnp.isfinite(validation).all() & (used[fitted].sum() > delays + offset)
    valid &= fits.rank[0] > offset
    status = jnp.where(fits.success & ~valid, Status.BAD_DATA, fits.status)
    return Identified(
        status=status,
        order=jnp.where(status == Status.CONVERGED, order, -1),
        coef=blank(fits.coef[order], status),
        intercept=blank(fits.intercept[order], status),
        training_error=blank(training, status),
        validation_error=blank(validation, status),
    )
