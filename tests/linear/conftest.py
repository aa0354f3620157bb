import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compilation(request):
    """These tests are nearly all compilation. Those of the last digits keep the real compiler."""
    exacting = request.path.name in ("test_squares.py", "test_sparse.py")
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not exacting)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
