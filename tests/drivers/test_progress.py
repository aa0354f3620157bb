import io
import re
import sys
import time

import numpy as np
import pytest

import jaxfit as jf
from jaxfit.drivers import progress


@pytest.fixture
def terminal(monkeypatch):
    def open_one():  # not before the test has begun, when pytest sets its own stream
        screen = io.StringIO()
        screen.isatty = lambda: True
        monkeypatch.setattr(sys, "stderr", screen)
        return screen

    monkeypatch.setattr(progress, "_BAR", {**progress._BAR, "delay": 0, "mininterval": 0})
    return open_one


def test_a_few_slow_fits_move_the_bar_within_their_slice(terminal):
    def slow(x, a):
        time.sleep(6e-4)
        return float(a) * x

    screen, x = terminal(), np.arange(1.0, 6)
    result = jf.fit_batch(slow, x, np.arange(1.0, 41)[:, None] * x, [1.0])
    np.testing.assert_allclose(result.params["a"], np.arange(1, 41))
    shares = [*map(int, re.findall(r"(\d+)%", screen.getvalue()))]
    assert any(0 < share < 100 for share in shares) and shares[-1] == 100


def test_the_bar_is_drawn_while_nothing_reports(terminal, monkeypatch):
    screen = terminal()
    monkeypatch.setattr(progress, "_TICK", 0.001)
    with progress.progress(10):
        for _ in range(2000):
            if (drawn := screen.getvalue().count("0%")) > 2:
                break
            time.sleep(0.005)
    assert drawn > 2
