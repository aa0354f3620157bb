"""Problems and exact answers that the tests of linear regression share."""

import mpmath
import numpy as np
import pytest


def problem(count=30, size=5, seed=0):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(count, size)) + rng.normal(size=(count, 1)) + 1
    return A, A @ rng.normal(size=size) + rng.normal(size=count), rng.uniform(0.2, 3, count)


def exact_ridge(A, y, lam):
    with mpmath.workdps(200):
        A = mpmath.matrix(A)
        normal = A.T * A + mpmath.mpf(lam) * mpmath.eye(A.cols)
        return np.array(mpmath.lu_solve(normal, A.T * mpmath.matrix(y)), float).ravel()


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)
