"""pandas in; frames, dicts, HTML and pickles out."""

import copy
import datetime
import json
import pickle
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import jaxfit as jf

T = np.arange(20)
Y = 3 * T + 1 + np.random.default_rng(0).normal(size=20)
DAYS = pd.Series(pd.date_range("2024-01-01", periods=20))
FRAME = pd.DataFrame({"name": "A", "t": T, "day": DAYS, "gaps": np.nan, "y": Y}).convert_dtypes()
LINE = "a*x + b"


def line(x, a, b):
    return a * x + b


def slope(result):
    return result.params["a"]


@pytest.mark.parametrize(
    "model",
    ["a*t + b", lambda frame, a, b: a * frame["t"] + b, lambda frame, a, b: a * frame.t + b],
    ids=["expression", "function", "attribute"],
)
def test_a_frame_gives_the_columns_that_the_model_reads(model):
    result = jf.fit(model, FRAME, FRAME["y"], nan_policy="omit")
    assert result.points == 20 and slope(result) == pytest.approx(np.polyfit(T, Y, 1)[0])
    np.testing.assert_allclose(result.predict(FRAME), line(T, **result.params))


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "boolean", "object", "category"])
def test_missing_values_of_nullable_columns_are_nans(dtype):
    values = T % 2 if dtype == "boolean" else T
    x = pd.Series(values).astype(dtype).mask(T == 3, pd.NA)
    with pytest.raises(ValueError, match="first at index 3"):
        jf.fit(LINE, x, Y)
    expected = np.polyfit(values[T != 3], Y[T != 3], 1)[0]
    assert slope(jf.fit(LINE, x, Y, nan_policy="omit")) == pytest.approx(expected)


@pytest.mark.parametrize(
    "x",
    [
        DAYS,
        DAYS.dt.tz_localize("UTC"),
        DAYS.dt.date,
        DAYS - DAYS[0],
        [datetime.timedelta(days=day) for day in range(20)],
        np.array(list(DAYS.to_numpy()), object),
    ],
)
def test_times_need_a_unit(x):
    with pytest.raises(TypeError, match=r"need a .*unit, as in .*timedelta64"):
        jf.fit(LINE, x, Y)


@pytest.fixture(scope="module")
def batch():
    y = np.arange(2000).reshape(2, 1000, 1) * np.arange(200.0) + np.sin(np.arange(200))
    return jf.fit_batch("rss*x + b", np.broadcast_to(np.arange(200.0), y.shape), y, [1, 1])


def test_a_fit_as_a_dict_and_a_frame():
    result = jf.fit(LINE, T, Y, fixed={"b": 1})
    fields = json.loads(json.dumps(result.to_dict()))
    assert (fields["params"], fields["stderr"]) == (result.params, result.stderr)
    assert (fields["model"], fields["status"], fields["fixed"]) == (LINE, "CONVERGED", ["b"])
    frame = result.to_frame()
    assert frame["value"].to_dict() == result.params and frame["fixed"].tolist() == [False, True]


def test_a_batch_as_a_dict_and_a_frame(batch):
    assert batch.to_dict()["params"]["b"] == batch.params["b"].tolist()
    row = batch.to_frame().loc[1, 7]
    assert (row["rss"], row["rss_"]) == (batch.params["rss"][1, 7], batch.rss[1, 7])
    assert (row["b_stderr"], row["status"]) == (batch.stderr["b"][1, 7], "CONVERGED")


def test_notebooks_get_a_table_in_which_names_stay_text(batch):
    def model(x, a, b):
        return a * x + b

    model.__name__ = "<script>&"
    result = jf.fit(model, T, Y)
    page = ElementTree.fromstring(result._repr_html_().replace("<br>", "\n"))
    assert "<script>&(x, a, b)" in page[0].text
    header, first, _ = ([cell.text for cell in row] for row in page.iter("tr"))
    assert header == ["parameter", "value", "std. error"]
    assert first == ["a", f"{slope(result):.6g}", f"{result.stderr['a']:.4g}"]
    assert "<th>median</th>" in batch._repr_html_()


def test_a_result_pickles_with_its_model():
    result = jf.fit(LINE, T, Y, sigma=2)
    again = pickle.loads(pickle.dumps(result))
    assert again.to_dict() == result.to_dict() and again.data.sigma == 2
    np.testing.assert_array_equal(again.predict(T), result.predict(T))


def test_a_lambda_is_left_behind_by_pickle_but_not_by_copy():
    result = jf.fit(lambda x, a, b: a * x + b, T, Y)
    again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(result))))
    assert again.to_dict() == result.to_dict() and repr(again) == repr(result)
    with pytest.raises(ValueError, match="not kept when this result was pickled"):
        again.predict(T)
    again.model = jf.Model(line)
    np.testing.assert_array_equal(again.predict(T), copy.deepcopy(result).predict(T))


def test_a_pickle_loads_where_its_function_is_unknown(monkeypatch):
    monkeypatch.setattr(line, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "line", line, raising=False)
    result = jf.fit(line, T, Y)
    saved = pickle.dumps(result)
    assert pickle.loads(saved).model(2, 3, 4) == 10
    monkeypatch.undo()
    assert pickle.loads(saved).params == result.params


def test_a_pickled_batch_holds_each_number_once(batch):
    size = len(pickle.dumps(batch))
    batch.to_dict()
    assert len(pickle.dumps(batch)) == size < batch.data.y.nbytes + 2000 * 200
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(batch)).data.x, batch.data.x)
