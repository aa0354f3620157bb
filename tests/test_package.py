import os
import subprocess
import sys


def run(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_ENABLE_X64"}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_importing_changes_nothing():
    done = run("""
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import jaxfit
assert dict(os.environ) == before[0] and before[1].items() <= jax.config.values.items()
assert not {"matplotlib", "pandas", "optax"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # refused once any array has been made
""")
    assert done.returncode == 0, done.stderr


def test_a_first_fit_waits_for_no_device_and_no_slow_import():
    done = run("""
import sys, numpy as np, jaxfit
from jax._src import xla_bridge
x = np.linspace(0, 4, 30)
y = 2 * np.exp(-x) + np.cos(50 * x) / 100
jaxfit.fit("a*exp(-k*x)", x, y, [1, 2]), jaxfit.fit_batch("a*exp(-k*x)", x, [y, 2 * y], [1, 2])
assert not xla_bridge._backends
assert not {"scipy.special", "jax.scipy.special", "jaxfit.solvers.multistart"} & set(sys.modules)
""")
    assert done.returncode == 0, done.stderr
