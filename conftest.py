"""Tests run with users' settings. `--mode` forces the interpreter or the compiler on all.

Fitting is tested with JAX's 64-bit mode off, and the core with it on. `--x64` forces either.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.backend import devices, tiering
from jaxfit.backend.compile import forget

_WITHOUT_X64 = (
    *("jaxfit/fitting/", "tests/fitting/", "tests/cli/", "tests/experiments/"),
    *("tests/test_docs", "tests/models/", "tests/test_precision"),
)

jax.config.update("jax_enable_x64", True)  # for the arrays that test modules make on import


def pytest_addoption(parser):
    parser.addoption("--x64", choices=["on", "off"])
    parser.addoption("--mode", choices=["auto", "interpret", "compile"], default="auto")


@pytest.fixture(autouse=True)
def names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jf=jf)


@pytest.fixture(scope="session")
def every_compilation():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return seen


@pytest.fixture
def compilations(every_compilation):
    """A list that grows by one whenever XLA compiles. The test interprets nothing."""
    with tiering.mode("compile"):
        yield every_compilation


@pytest.fixture(autouse=True, scope="module")
def mode_of_module(request, every_compilation):
    """Each module counts its work from zero, so its answers do not depend on the others."""
    with tiering.mode(request.config.getoption("--mode")):
        yield
    assert not jax.config.read("jax_disable_most_optimizations")
    if len(every_compilation) > 300:  # thousands would exhaust the process's memory mappings
        every_compilation.clear()
        forget()


@pytest.fixture(autouse=True)
def mode_of_test(request):
    """`@pytest.mark.mode("compile")` is for a test that is about one mode."""
    if (marker := request.node.get_closest_marker("mode")) is None:
        yield
        return
    with tiering.mode(*marker.args):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """`@pytest.mark.x64` is for a test whose own arithmetic in JAX needs float64."""
    usual = "off" if item.nodeid.startswith(_WITHOUT_X64) else "on"
    wanted = (item.config.getoption("--x64") or usual) == "on"
    jax.config.update("jax_enable_x64", wanted or item.get_closest_marker("x64") is not None)


@pytest.fixture
def take_accelerator_route(monkeypatch):
    """Once this is called, work is arranged as for a GPU, on whatever device there is."""

    def take():
        monkeypatch.setattr(devices, "_has_accelerator_plugin", lambda: True)
        monkeypatch.setattr(devices, "_may_choose", lambda: False)
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    return take


@pytest.fixture(params=["interpret", "compile"])
def each_mode(request):
    """Runs the test twice: interpreted, and compiled."""
    with tiering.mode(request.param):
        yield request.param
