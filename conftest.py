import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf

_EXACTING = {f"test_{name}" for name in "batch demo large nist rules sparse squares".split()}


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
    """Tests are mostly compilation. The tuned paths and last digits keep the real compiler."""
    exacting = request.path.stem in _EXACTING
    jax.config.update("jax_disable_most_optimizations", not exacting)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Thousands of live programs would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
