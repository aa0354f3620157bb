import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import losses

R = np.random.default_rng(0).normal(size=(4, 5)) * 3


def test_penalties():
    w, F, g = R[0], R[1:], R[1:, 0]
    for q in 0.5, 1, 2, 4:
        np.testing.assert_allclose(losses.penalty({"a": w, "b": F}, q), np.sum(abs(R) ** q))
        assert jax.grad(losses.penalty)(0.0, q) == 0
    assert losses.penalty(jnp.array([0, 2, -1]), 0) == 2
    np.testing.assert_allclose(losses.elastic_net(w, 0.8), 0.8 * abs(w).sum() + 0.1 * w @ w)
    objective = losses.penalised(losses.tikhonov, (3.0, losses.penalty))
    np.testing.assert_allclose(objective(w, F, g), np.sum((F @ w - g) ** 2) + 3 * w @ w)
