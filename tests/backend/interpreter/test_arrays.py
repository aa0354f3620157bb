"""Operations on whole arrays against XLA, on random shapes, axes and indices."""

import functools

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from both_ways import assert_agree, drawn, interpreted
from jax import lax

SEEDS = [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(3, 15))]
DTYPES = np.float64, np.int32, np.float32, np.uint8


def setting(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 6, 1 + (seed + 2) % 3).tolist())
    return rng, shape, int(rng.integers(len(shape))), DTYPES[seed % len(DTYPES)]


@pytest.mark.parametrize("seed", SEEDS)
def test_rearrangements(seed):
    rng, shape, axis, dtype = setting(seed)
    order = rng.permutation(len(shape)).tolist()
    starts, strides = rng.integers(0, shape).tolist(), rng.integers(1, 3, len(shape)).tolist()
    padding = [(int(rng.integers(-1, 3)), *rng.integers(0, 3, 2).tolist()) for _ in shape]

    def function(x, y):
        return (
            (x.transpose(order), lax.reshape(x, (x.size,), order), x.ravel()[0], x[None][0]),
            (lax.rev(x, [axis]), lax.slice(x, starts, shape, strides), jnp.tile(x, 2)),
            (
                jnp.concatenate([x, y, x], axis),
                jnp.stack([x, y], axis + 1),
                jnp.unstack(x, axis=axis),
            ),
            (jnp.split(x, [1], axis), lax.broadcasted_iota(dtype, shape, axis) + x),
            (
                lax.pad(x, y.ravel()[0], padding),
                lax.pad(x, dtype(1), [p[1::-1] + p[2:] for p in padding]),
            ),
            (jnp.broadcast_to(x[..., None], (2, *shape, 3)), lax.bitcast_convert_type(x, np.uint8)),
        )

    assert_agree(function, (drawn(rng, shape, dtype, 0.2), drawn(rng, shape, dtype)))


@pytest.mark.parametrize("seed", SEEDS)
def test_reductions_and_sorts(seed):
    rng, shape, axis, dtype = setting(seed)
    reductions = jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.all, jnp.any
    scans = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin

    def function(x, y):
        return (
            [reduce(x, axes) for reduce in reductions for axes in (axis, None)],
            [scan(x, axis, reverse) for scan in scans for reverse in (False, True)],
            (lax.sort((y, x, x), axis, num_keys=2), jnp.argsort(x, axis), lax.top_k(x, shape[-1])),
            (lax.cumlogsumexp(y.astype(float), axis), lax.reduce_xor(y, [axis]), x[:0].sum(0)),
        )

    # Sums of huge edges would depend on their order.
    some = [drawn(rng, shape, dtype, odd) for odd in (0, 0, 0.3, 0.3, 0.9)]
    some = [np.where((abs(x) > 1e3) & np.isfinite(x), dtype(3), x) for x in some]
    assert_agree(function, *((x, drawn(rng, shape, int)) for x in some), ulps=64, floor=10)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32, np.complex128])
def test_products(dtype):
    rng, sizes = np.random.default_rng(0), {"b": 2, "c": 3, "i": 4, "j": 1, "k": 5, "l": 2, "z": 0}
    forms = "k,k-> ik,k->i k,kj->j i,l->il bik,kbl->bil cbk,bkc->bc kli,lk->i iz,zl->il".split()
    pairs = [
        [
            drawn(rng, [sizes[axis] for axis in side], dtype)
            for side in form.split("-")[0].split(",")
        ]
        for form in forms
    ]

    def function(*pairs):
        return [jnp.einsum(form, *pair) for form, pair in zip(forms, pairs, strict=True)]

    assert_agree(function, pairs, ulps=64, floor=30)


@pytest.mark.parametrize("seed", SEEDS[:1] + SEEDS[3:])
@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_indices_in_and_out_of_range(seed, mode):
    rng, _, _, dtype = setting(seed)
    shape = tuple(rng.integers(2, 6, 3).tolist())
    other = drawn(rng, shape, dtype)

    def indexings(x, i, j):
        for index in (
            i[0],
            i,
            (slice(None), i),
            (i, slice(1, None), j),
            (i[:, None], j),
            (..., j[0]),
        ):
            place = x.at[index]
            found = place.get(mode=mode)
            yield found, place.set(7, mode=mode)
            changes = place.add, place.subtract, place.multiply, place.min, place.max
            yield [change(found, mode=mode) for change in changes]
        window = lax.dynamic_slice(x, (i[0], j[0], i[1]), (1, 2, 2))
        # XLA would overwrite a window of the same array before it had read it all.
        yield window, lax.dynamic_update_slice(x, other[:1, :2, :2], (j[1], i[2], j[2]))
        yield x.at[jnp.arange(4) + i[0] % 3].set(x[jnp.arange(4) % 2], mode="drop")

    def function(x, i, j):
        plain = [*indexings(x[0], i[0], j[0])]
        return plain, jax.vmap(lambda *a: [*indexings(*a)], (0, 0, None))(x, i, j[0])

    cases = [
        (drawn(rng, (2, *shape), dtype), *rng.integers(-8, 9, (2, 2, 3), np.int32))
        for _ in range(4)
    ]
    assert_agree(function, *cases, ulps=16, floor=10)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_factorisations(batch, dtype):
    rng = np.random.default_rng(0)
    tall, square = drawn(rng, (*batch, 6, 3), dtype), drawn(rng, (*batch, 3, 3), dtype)

    def function(tall, square):
        # Each waits for the one before, since two batched LAPACK calls at once can deadlock.
        calls = [
            lambda a, b: jnp.linalg.cholesky(a.mT.conj() @ a),
            lambda a, b: jnp.linalg.qr(a),
            lambda a, b: jnp.linalg.qr(a.mT, "complete"),
            lambda a, b: jsl.qr(a, mode="economic", pivoting=True),
            lambda a, b: lax.linalg.lu(a),
            lambda a, b: jnp.linalg.solve(b, a.mT),
            lambda a, b: jnp.linalg.svdvals(a),
            lambda a, b: [*map(abs, jnp.linalg.svd(a, False))],
            lambda a, b: [*map(abs, lax.linalg.svd(b, algorithm=lax.linalg.SvdAlgorithm.QR))],
            lambda a, b: [*map(abs, jnp.linalg.eigh(b, "U", False))],
            lambda a, b: lax.linalg.tridiagonal_solve(*jnp.unstack(b, axis=-1), a.mT),
        ]
        found = []
        for call in calls:
            found, tall, square = lax.optimization_barrier(
                ([*found, call(tall, square)], tall, square)
            )
        return found

    assert_agree(function, (tall, square), ulps=256, floor=10)


def test_triangular_solves():
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"

    def function(a, b):
        every = (dict(zip(names, map(bool, flags), strict=True)) for flags in np.ndindex(*[2] * 5))
        return [lax.linalg.triangular_solve(a, b, **options) for options in every]

    assert_agree(function, drawn(np.random.default_rng(0), (2, 4, 4), complex), ulps=256, floor=10)


def test_a_bad_matrix_spoils_only_its_own_answer():
    matrices = np.array([np.eye(3) + 1, -np.eye(3), np.full((3, 3), np.nan), np.zeros((3, 3))])
    inverse = functools.partial(jsl.solve_triangular, b=np.ones((4, 3, 1)))
    for call in (
        jnp.linalg.cholesky,
        jnp.linalg.svdvals,
        jnp.linalg.eigvalsh,
        jnp.linalg.inv,
        inverse,
    ):
        (ours,), theirs = interpreted(call, matrices), jax.jit(call)(matrices)
        np.testing.assert_allclose(ours[0], theirs[0], 1e-13)
        sound = [np.isfinite(found).reshape(4, -1).all(1) for found in (ours, theirs)]
        np.testing.assert_array_equal(*sound)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_random_numbers_are_those_of_jax(make):
    def function(key, seed):
        keys = jax.random.split(jax.random.fold_in(key, seed), 3)
        return (
            [jax.random.bits(keys[0], (2, 3), dtype) for dtype in (np.uint8, np.uint32, np.uint64)],
            (jax.random.key_data(keys), jax.random.key_data(make(seed))),
            (jax.vmap(jax.random.uniform)(keys), jax.random.normal(key, (5,))),
            (jax.random.permutation(keys[1], 9), jax.random.randint(keys[2], (4,), 0, 100)),
        )

    cases = (make(0), 5), (make(2**40 + 1), -3), (make(7), np.int32(-3))
    assert_agree(function, *cases, ulps=64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fourier_transforms(dtype):
    def function(x):
        spectrum = jnp.fft.rfft2(x)
        return spectrum, jnp.fft.irfft2(1j * spectrum, (4, 7)), jnp.fft.ifft(jnp.fft.fft(x) * x)

    assert_agree(function, [drawn(np.random.default_rng(0), (2, 4, 7), dtype)], ulps=16, floor=100)
