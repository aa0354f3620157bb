"""Frames are read by name, whatever the types of their columns."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from linear_cases import problem, thorough
from numpy.testing import assert_allclose

from jaxfit import Status, linear

A, Y, _ = problem(size=2)
COLUMNS = {"u": A[:, 0], "v": A[:, 1]}
either_library = pytest.mark.parametrize("Frame", [pd.DataFrame, pl.DataFrame])


@either_library
@pytest.mark.parametrize(
    "predictor",
    [
        lambda A: linear.lstsq(A, Y).predict,
        lambda A: linear.logistic(A, Y > 0, 1.0).probabilities,
        thorough(lambda A: linear.lasso_path(A, Y, [0.1, 0.2]).predict),
        thorough(lambda A: linear.softmax(A, np.arange(30) % 3).predict),
        thorough(lambda A: linear.recursive(A, Y).predict),
        lambda A: lambda new: linear.nearest_neighbours(A, Y, new).prediction,
    ],
)
def test_columns_are_taken_by_name(predictor, Frame):
    predict, expected = predictor(Frame(COLUMNS)), predictor(A)(A)
    assert_allclose(predict(Frame({"note": ["a"] * 30, "v": A[:, 1], "u": A[:, 0]})), expected)
    assert_allclose(predict(A), expected)
    with pytest.raises(ValueError, match=r"lacks the columns \['v'\]"):
        predict(Frame({"u": A[:, 0], "w": A[:, 1]}))


def test_names_survive_transformations_and_pickles():
    frame = pd.DataFrame(COLUMNS)
    fits = jax.vmap(lambda y: linear.lstsq(frame, y))(np.stack([Y, 2 * Y]))
    predict = jax.jit(jax.vmap(lambda fit: fit.predict(frame[["v", "u"]])))
    assert_allclose(predict(pickle.loads(pickle.dumps(fits)))[1], A @ np.linalg.lstsq(A, 2 * Y)[0])
    with pytest.raises(ValueError, match="cannot be told apart"):
        fits.predict(frame[["u", "v", "v"]])


def test_a_pickle_without_names_is_still_a_pytree():
    fit = linear.lstsq(A, Y)
    del vars(fit)["columns"]
    restored = pickle.loads(pickle.dumps(fit))
    assert_allclose(jax.jit(lambda fit: fit.predict(A))(restored), A @ np.linalg.lstsq(A, Y)[0])


@either_library
def test_boolean_and_nullable_columns(Frame):
    flags, counts = [None, *(Y[1:] > 0).tolist()], [1, None, *range(28)]
    frame = Frame({"u": A[:, 0], "flag": flags, "count": counts, "sign": A[:, 1] > 1})
    frame = frame.convert_dtypes() if Frame is pd.DataFrame else frame
    assert linear.lstsq(frame, Y).status == Status.BAD_DATA
    fit = linear.lstsq(frame, Y, weights=np.arange(30) > 1)
    design = np.c_[A[2:, 0], flags[2:], counts[2:], A[2:, 1] > 1]
    assert_allclose(fit.coef, np.linalg.lstsq(design, Y[2:])[0])
    assert linear.lstsq(A, frame["flag"], weights=np.arange(30) > 0).success
    with pytest.raises(TypeError, match="column 'note' of A must hold real numbers"):
        linear.lstsq(Frame({"u": A[:, 0], "note": ["1"] * 30}), Y)
