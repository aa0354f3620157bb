"""The pattern read from a jaxpr, against the Jacobian itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit.backend.compile import jit
from jaxfit.backend.tracing.sparsity import sparsity_of

X = np.random.default_rng(0).uniform(1, 2, 24)
INDEX = np.array([3, 0, 3, 7, -1, 11])
LIKE = jax.ShapeDtypeStruct(X.shape, X.dtype)

EXACT = {
    "slices": lambda x: jnp.pad(x[1:] * jnp.sin(x[:-1]), 1) + jnp.roll(x, 2)[0] * jnp.ones(25),
    "gather": lambda x: x[INDEX] / x[::-1][jnp.asarray(INDEX) // 2],
    "sums": lambda x: jnp.linalg.norm(x.reshape(2, 4, 3).transpose(2, 0, 1), axis=2),
    "products": lambda x: jnp.einsum("bij,bj->bi", x[:16].reshape(4, 2, 2), x[16:].reshape(4, 2)),
    "outer": lambda x: x[:6].reshape(3, 2) @ x[6:14].reshape(2, 4),
    "segments": lambda x: x[12:].at[INDEX].add(x[:6] ** 2),
    "set": lambda x: x.at[2:5].set(x[:3] * x[9]).at[7].set(1.0),
    "vmap": lambda x: jax.vmap(lambda i: jnp.arctan2(x[i], x[i + 1]) % 3)(INDEX),
    "custom": lambda x: jax.nn.softplus(jnp.stack(jnp.split(x, 2), 1)).prod(1),
}
GUESSED = {"solve": lambda x: jnp.linalg.inv(x.reshape(6, 2, 2))}


@pytest.mark.parametrize("name", [*EXACT, *GUESSED])
def test_the_pattern_is_that_of_the_jacobian(name):
    def function(x):
        return (EXACT | GUESSED)[name](x).ravel()

    found = sparsity_of(function, LIKE)
    expected = np.asarray(jit()(jax.jacfwd(function))(X)) != 0
    np.testing.assert_array_equal(found.pattern.toarray(), expected)
    assert found.proved == (name in EXACT)


def test_both_branches_count():
    found = sparsity_of(lambda x: jnp.where(x[:2] > 0, x[2:4], x[4:6]), LIKE)
    assert found.pattern[:, 2:6].sum() == 4


def test_an_index_that_moves_or_is_traced_gives_no_pattern():
    assert sparsity_of(lambda x: x[x.astype(int)], LIKE) is None
    found = []
    jax.eval_shape(lambda index: found.append(sparsity_of(lambda x: x[index], LIKE)), INDEX)
    assert found == [None]
