"""A new process, from its start to the first printed result."""

import importlib.util
import statistics

from benchmarks.harness import duration, new_process, require_same, row, table, versus

DATA = """
import numpy as np
x = np.linspace(0, 6, 30)
y = 2.5*np.exp(-0.9*x) + 0.5 + np.random.default_rng(0).normal(0, 0.03, 30)
"""
PROGRAMS = {
    "jaxfit": "import jaxfit; print(jaxfit.fit('a*exp(-k*x) + c', x, y, [2, 1, 0.3]).params['k'])",
    "lmfit": "import lmfit; model = lmfit.Model(lambda x, a, k, c: a*np.exp(-k*x) + c)\n"
    "print(model.fit(y, x=x, a=2, k=1, c=0.3).params['k'].value)",
    "nlsq": "import nlsq, jax.numpy as jnp\n"
    "p, _ = nlsq.curve_fit(lambda x, a, k, c: a*jnp.exp(-k*x) + c, x, y, p0=[2, 1, 0.3])\n"
    "print(p[1])",
}


def main():
    names = [name for name in PROGRAMS if importlib.util.find_spec(name)]
    rounds = [[new_process(DATA + PROGRAMS[name]) for name in names] for _ in range(5)]
    answers = [float(output.split()[-1]) for _, output in rounds[0]]
    require_same(answers[0], answers, 1, 1e-4)
    ours, *peers = (statistics.median(r[i][0] for r in rounds) for i in range(len(names)))
    bare = statistics.median(new_process("import jax; jax.devices()")[0] for _ in range(3))
    table("A new process, to its first result", *names, "importing JAX alone")
    row(duration(ours), *(versus(peer, ours) for peer in peers), duration(bare))
