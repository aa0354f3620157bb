"""A worker that is forked after a fit answers, or raises with the remedy. It never hangs."""

import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing, jax, jax.numpy as jnp, numpy as np, jaxfit as jf
from jaxfit.backend import turns

x, many = np.linspace(0, 4, 50), np.linspace(0, 4, 100_001)[1:]
y, model = 2 * np.exp(-0.5 * x), "a*exp(-k*x)"
stack = y * np.linspace(1, 2, 2000)[:, None]
CALLS = {
    "compiled in the parent": lambda: jf.fit(model, x, y, [1, 1]).params["k"],
    "search": lambda: jf.fit(model, x, y).params["k"],
    "threads": lambda: jf.fit_batch(model, x, stack, [1, 1]).params["k"][-1],
    "stream": lambda: jf.fit(model, many, np.exp(-0.5 * many), [2, 1]).params["k"],
    "large result": lambda: jf.linear.lstsq(many[:, None], many / 8).predict(many[:, None])[-1],
    "minimize": lambda: jf.minimize(lambda p: (p - 0.5) ** 2, 0.0).x,
    "lacking": lambda: jf.fit(lambda x, a: a * jax.lax.igamma(x + 1, x), x, y, [1]),
    "eager": lambda: jnp.ones(3) + 1,
}

def call(name):
    try:
        return round(float(CALLS[name]()), 6)
    except RuntimeError as error:
        return 'get_context("spawn")' in str(error)

with turns.expecting(1e9):
    call("compiled in the parent"), call("threads"), CALLS["eager"]()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map_async(call, CALLS).get(100))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_worker_answers_or_names_the_remedy():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.strip() == str([0.5] * 6 + [True] * 2), done.stderr
