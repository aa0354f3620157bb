"""One process of `test_devices.py`: `python hosts.py PROCESSES RANK PORT`."""

import functools
import os
import sys

import jax
import numpy as np
from jax._src.lib import _jax

import jaxfit as jf
from jaxfit.backend import devices
from jaxfit.fitting.execute import batch

processes, rank, port = map(int, sys.argv[1:])
devices.core_count = lambda: 2 + rank  # hosts may differ
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4 if processes == 1 else 1)
if processes > 1:
    # JAX has no setting for the address on which its CPU collectives listen.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        processes,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
        shutdown_timeout_seconds=10,
    )

used, read = set(), batch.BatchExecutor.read


def watched(fits, rows, capacity=0):
    used.add((jax.config.jax_default_device, fits.problem.fit_count))
    return read(fits, rows, capacity)


rng, x = np.random.default_rng(0), np.linspace(0, 1, 30)
slopes = rng.normal(size=(2501, 1)) * x + rng.normal(size=(2501, 30))
batch.BatchExecutor.read = watched
found = jf.fit_batch("a*x", x, slopes, devices=jax.devices())
np.testing.assert_allclose(found.params["a"], slopes @ x / (x @ x), atol=1e-8)
assert {device for device, _ in used} == set(jax.local_devices())
assert {rows for _, rows in used} == {2501 if processes == 1 else 1250 + rank}

t = np.linspace(0, 1, 600_001)
y = 2 * t + rng.normal(size=t.size)
large = jf.fit("a*x", t, y.astype(">f8"), devices=jax.devices())
np.testing.assert_allclose(large.params["a"], y @ t / (t @ t), rtol=1e-8)
np.testing.assert_allclose(large.rss, np.sum((y - large.params["a"] * t) ** 2))

means = [
    jf.ensemble.Ensemble(jax.random.key(0), abs, x, 0.1, 101, devices=chosen)
    .fit(lambda x, y: y.mean())
    .values
    for chosen in (jax.devices(), jax.local_devices()[0])
]
np.testing.assert_allclose(*means, rtol=1e-13)
print("equal", flush=True)

if rank == 1:
    os._exit(9)
jf.fit_batch("a*x", x, slopes, devices=jax.devices())
print("finished")
