"""NIST's certified answers, with default settings, in any units."""

import re

import numpy as np
import pytest
from reference import NIST_MODELS, digits, nist, sampled

import jaxfit as jf


def fit_in_units(problem, start, y_unit=1.0, units=None):
    """Fit y·y_unit, with each parameter measured in its unit, and convert the answer back.

    The units are variables, so one compiled program serves them all.
    """
    units = {name: (units or {}).get(name, 1.0) for name in problem.params}
    expression = "gain*(" + re.sub(r"b\d", r"(\g<0>/unit_\g<0>)", problem.model) + ")"
    x = {**problem.x, "gain": y_unit, **{f"unit_{name}": unit for name, unit in units.items()}}
    result = jf.fit(expression, x, problem.y * y_unit, {n: start[n] * units[n] for n in start})
    assert "rescued" not in str(result)
    return ({n: found[n] / units[n] for n in units} for found in (result.params, result.stderr))


@pytest.mark.parametrize(
    "name", sampled(NIST_MODELS, {*NIST_MODELS} - {"Bennett5", "ENSO", "Hahn1", "MGH10", "MGH17"})
)
def test_both_starts_reach_the_certified_answer_in_any_units(name):
    problem, rng = nist(name), np.random.default_rng(0)
    cases = [{}, *({"y_unit": unit} for unit in (1e-12, 1e-5, 1e12))]
    cases += [{"units": {b: unit}} for b in problem.params for unit in (1e-12, 1e12)]
    cases.append({"units": {b: 10.0 ** rng.integers(-12, 13) for b in problem.params}})
    for start in problem.starts:
        for case in cases:
            params, stderr = fit_in_units(problem, start, **case)
            assert digits(params, problem.params) >= 7, case
            if name != "Lanczos1":  # its residual is rounding error
                assert digits(stderr, problem.stderr) >= 4, case


@pytest.mark.parametrize("name", sampled(["BoxBOD", "MGH10", "MGH17"], ["MGH10"]))
def test_hard_starts_in_a_batch(name):
    problem = nist(name)
    starts = {b: [start[b] for start in problem.starts] for b in problem.params}
    batch = jf.fit_batch(problem.model, problem.x, np.tile(problem.y, (2, 1)), starts)
    assert digits(batch.params, problem.params) >= 6
    assert digits(batch.stderr, problem.stderr) >= 4
    np.testing.assert_allclose(batch.rss, problem.rss, rtol=1e-9)


@pytest.mark.thorough
def test_a_hard_start_on_data_large_enough_to_stream():
    problem, copies = nist("Bennett5"), 500
    x, y = np.tile(problem.x["x"], copies), np.tile(problem.y, copies)
    result = jf.fit(problem.model, x, y, problem.starts[0])
    assert digits(result.params, problem.params) >= 6
    assert result.rss == pytest.approx(copies * problem.rss, rel=1e-9)
