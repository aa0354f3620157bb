import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf

_EXACTING = {f"test_{name}" for name in "batch demo large nist rules search sparse squares".split()}

# Tests are mostly compilation, which these make cheaper. `make test-all` runs without them.
_QUICK = "--xla_cpu_parallel_codegen_split_count=1"
_QUICK += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", _QUICK)


@pytest.fixture(autouse=True)
def names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jf=jf)


@pytest.fixture(scope="session")
def compilations():
    """A list that grows by one whenever XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return seen


@pytest.fixture(autouse=True, scope="module")
def quick_compilation(request):
    """Only the tuned paths and the last digits are worth optimising for."""
    exacting = request.path.stem in _EXACTING
    jax.config.update("jax_disable_most_optimizations", not exacting)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code(compilations):
    """Modules share programs, but thousands would exhaust the process's memory mappings."""
    yield
    if len(compilations) > 300:
        compilations.clear()
        jax.clear_caches()
