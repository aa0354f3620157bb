import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit import losses

R = np.random.default_rng(0).normal(size=(4, 5)) * 3


def test_float32_stays_float32():
    r, labels = jnp.asarray(abs(R), jnp.float32), jnp.arange(4)
    robust = [loss.function for loss in losses.ROBUST.values()]
    values = [loss(r) for loss in (*robust, losses.lp_norm, losses.elastic_net, losses.tikhonov)]
    values += [losses.gaussian_nll(r, 0.0, 2.0), losses.poisson_nll(labels, r[:, 0])]
    values += [losses.cross_entropy(r, labels), losses.binary_cross_entropy(r, r > 1)]
    assert [value.dtype for value in values] == [jnp.float32] * len(values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.lp_norm(R, 0.5), "p must be"),
        (lambda: losses.gaussian_nll(R[0], R[0, :, None], 1.0), "broadcast"),
        (lambda: losses.cross_entropy(R, np.arange(5)), "labels must have shape"),
        (lambda: losses.cross_entropy(R[0], np.ones(5, int)), "binary_cross_entropy"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
