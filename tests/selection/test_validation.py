import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit
from sklearn import linear_model, model_selection, pipeline, preprocessing

import jaxfit as jf
from jaxfit.selection import Folds, cross_validate, forward, kfold, leave_one_out, split

N = 23
LAMS = np.array([0.003, 0.03, 0.1, 0.3, 30.0])
FOLDS = kfold(N, 4)


def problem(seed):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(N, 3))
    return A * [1, 50, 0.01] + 3, A[:, 0] + rng.normal(size=N)


def indices(folds):
    return [tuple(map(np.flatnonzero, pair)) for pair in zip(*folds, strict=True)]


def scikit(model, A, y, folds, scoring="neg_mean_squared_error"):
    return -model_selection.cross_val_score(model, A, y, cv=indices(folds), scoring=scoring)


def mean(x, y, factor=1.0, *, weights):
    return factor * jnp.sum(weights * y) / weights.sum()


def level(fit, x):
    return jnp.full(len(x), fit)


def test_splits_are_those_of_scikit_learn():
    for ours, theirs in [
        (kfold(N, 4, shuffle=False), model_selection.KFold(4)),
        (leave_one_out(N), model_selection.LeaveOneOut()),
        (forward(N, 4, gap=2), model_selection.TimeSeriesSplit(4, gap=2)),
    ]:
        np.testing.assert_equal(indices(ours), list(theirs.split(np.zeros(N))))


def test_shuffled_parts_cover_each_row_once():
    parts = np.array(split(100))
    assert parts.sum(1).tolist() == [70, 20, 10] and (parts.sum(0) == 1).all()
    assert not parts[0, :70].all() and split(100, shuffle=False).train[:70].all()
    first, second = (np.asarray(kfold(N, 4, key=jax.random.key(seed)).test) for seed in (0, 1))
    assert first.sum(1).tolist() == [6, 6, 6, 5] and (first.sum(0) == 1).all()
    assert (first != second).any()


def test_lasso_scores_are_those_of_scikit_learn_and_compile_once(compilations):
    counts = []
    for seed in range(2):
        (A, y), lams = problem(seed), LAMS * (1 + seed)
        path = partial(jf.linear.lasso_path, lams=lams, intercept=True, standardise=True)
        cv = jax.tree.map(np.asarray, cross_validate(path, A, y, FOLDS))
        counts.append(len(compilations))
        for j, lam in enumerate(lams):
            model = pipeline.make_pipeline(
                preprocessing.StandardScaler(), linear_model.Lasso(lam, tol=1e-14)
            )
            assert_allclose(cv.scores[:, j], scikit(model, A, y, FOLDS), 1e-9)
        # With the last penalty every fold predicts its mean.
        means = np.array([y[train].mean() for train in FOLDS.train])
        assert_allclose(cv.error[-1], np.mean((y - means @ FOLDS.test) ** 2))
        assert_allclose(cv.intercept[-1], means.mean())
        assert_allclose(cv.training_error[-1], np.mean([y[train].var() for train in FOLDS.train]))
    assert counts[0] == counts[1]


def test_the_choices_follow_their_rules_and_skip_failures():
    y, factors = 1 + problem(0)[1], np.array([0.0, 0.6, 0.8, 1.0, np.nan])

    def fragile(x, y, factor, weights):
        return jnp.where(
            (factor == 1) & (weights[0] == 0), jnp.nan, mean(x, y, factor, weights=weights)
        )

    cv = cross_validate(fragile, y, y, FOLDS, grid=factors, predict=level)
    assert cv.failed.tolist() == [0, 0, 0, 1, 4] and "failed" in repr(cv)
    assert cv.status[FOLDS.test[:, 0].argmax(), 3] == jf.Status.NOT_FINITE
    assert np.isnan(cv.error[3:]).all()
    scores, sizes = np.asarray(cv.scores)[:, :3], FOLDS.test.sum(1)
    error = np.average(scores, 0, sizes)
    stderr = np.sqrt(np.average((scores - error) ** 2, 0, sizes) / 3)
    assert_allclose(cv.stderr[:3], stderr)
    near = np.flatnonzero(error <= (error + stderr)[error.argmin()])
    assert cv.best(factors) == factors[error.argmin()] != factors[near[0]]
    assert cv.one_standard_error(factors, factors) == factors[near[0]]
    single = dataclasses.replace(cv, stderr=jnp.asarray(factors * np.nan))
    assert single.one_standard_error(factors, factors) == cv.best(factors)

    lost = cross_validate(fragile, y, y * np.nan, FOLDS, grid=factors, predict=level)
    assert np.isnan([lost.best(factors), lost.one_standard_error(factors, factors)]).all()


def test_weights_gaps_and_faulty_folds():
    y, weights = problem(0)[1], np.arange(N) % 3.0
    run = partial(cross_validate, mean, y, predict=level)
    means = [np.average(y, weights=weights * train) for train in FOLDS.train]
    expected = np.average((y - means @ FOLDS.test) ** 2, weights=weights)
    gaps = np.where(weights == 0, np.nan, y)
    assert_allclose(run(gaps, FOLDS, weights=weights).error, expected)
    assert_allclose(
        run(np.ma.masked_invalid(gaps), FOLDS, weights=weights + (weights == 0)).error, expected
    )
    assert run(gaps, FOLDS).failed == 4
    leaky = run(y, Folds(np.ones((4, N), bool), FOLDS.test))
    assert (leaky.status == jf.Status.BAD_DATA).all() and np.isnan(leaky.error)


def test_an_estimator_cannot_read_the_held_out_values():
    y = np.arange(N, dtype=float)
    cv = cross_validate(lambda x, y, weights: y, y, y, FOLDS, predict=lambda fit, x: fit)
    assert cv.training_error == 0 and cv.error > 1


@pytest.mark.thorough
def test_the_error_has_derivatives():
    y = 1 + problem(0)[1]

    def error(factor):
        return cross_validate(partial(mean, factor=factor), y, y, FOLDS, predict=level).error

    means = np.array([y[train].mean() for train in FOLDS.train]) @ FOLDS.test
    assert_allclose(jax.jit(jax.grad(error))(0.5), np.mean(2 * (0.5 * means - y) * means))


def test_nonlinear_folds_equal_separate_fits():
    x = np.linspace(0.1, 4, 100)
    y = x**2 + np.random.default_rng(0).normal(0, 0.2, 100)
    y[5], folds = np.nan, kfold(100, 7)
    power = partial(jf.fit_batch, "a*x**b", p0={"a": 1, "b": 1}, nan_policy="omit")
    cv = cross_validate(power, x, y, folds, batched=True)
    kept = np.isfinite(y)
    params = [curve_fit(lambda x, a, b: a * x**b, x[m], y[m])[0] for m in folds.train & kept]
    a, b = np.transpose(params) @ folds.test
    assert_allclose(cv.error, np.nanmean((a * x**b - y) ** 2), 1e-6)
    assert_allclose([cv.coef["a"], cv.coef["b"]], np.mean(params, 0), 1e-6)

    train = folds.train.copy()
    train[2, 1:] = False
    with pytest.warns(jf.FitWarning, match="1 of 7"):
        cv = cross_validate(power, x, y, Folds(train, folds.test), batched=True)
    assert cv.failed == 1 and np.isnan([cv.error, cv.coef["a"], cv.scores[2]]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A, y: kfold(5, 6), "from 2 to 5 folds"),
        (lambda A, y: leave_one_out(10**6), "over the limit"),
        (lambda A, y: forward(10, 4, gap=2), "gap must be"),
        (lambda A, y: split(y[:3]), "n must be the number of rows"),
        (lambda A, y: split(3), "too few"),
        (lambda A, y: split(50, (70, 20, 10)), "add up to 1"),
        (lambda A, y: cross_validate(mean, A, y, kfold(N + 1)), "masks of shape"),
        (lambda A, y: cross_validate(mean, A, y, Folds(y, y)), "boolean masks"),
        (lambda A, y: cross_validate(partial(mean, weights=y), A, y), "give weights to"),
        (lambda A, y: cross_validate(mean, A, y, weights=[1]), "weights must have"),
        (lambda A, y: cross_validate(mean, A, y, predict=lambda f, x: x[:, :1]), "must end with"),
        (lambda A, y: cross_validate(partial(jf.fit_batch, "a*x"), y, y), "batched=True"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*problem(0))


@pytest.mark.thorough
@pytest.mark.parametrize("folds", [FOLDS, leave_one_out(N), forward(N, 3)])
def test_a_grid_of_ridges_with_two_outputs_equals_scikit_learn(folds):
    A, y = problem(0)
    y = np.column_stack([y, y[::-1]])
    cv = cross_validate(partial(jf.linear.ridge, intercept=True), A, y, folds, grid=LAMS)
    for j, lam in enumerate(LAMS):
        assert_allclose(cv.scores[:, j], scikit(linear_model.Ridge(lam), A, y, folds), 1e-9)
        coef = [linear_model.Ridge(lam).fit(A[m], y[m]).coef_.T for m in folds.train]
        assert_allclose(cv.coef[j], np.mean(coef, 0), 1e-8)


@pytest.mark.thorough
def test_an_order_is_chosen_by_a_path_by_degree_or_by_model():
    x = np.linspace(0, 4, 100)
    y, orders = x**2 + np.random.default_rng(0).normal(0, 0.2, 100), np.arange(4)
    parts = split(100)
    held = Folds(parts.train, parts.validation)
    path = cross_validate(jf.linear.nested, jf.basis.polynomial(x, 3), y, held)
    degrees = cross_validate(jf.linear.polyfit, x, y, held, grid=orders)
    models = cross_validate(
        lambda x, y, model: jf.fit_batch(model, x, y),
        x,
        y,
        held,
        grid=["a + b*x", "a + b*x + c*x**2"],
        batched=True,
    )
    fits = [np.polyval(np.polyfit(x[parts.train], y[parts.train], k), x) for k in orders]
    expected = np.mean((fits - y)[:, parts.validation] ** 2, 1)
    assert_allclose([path.error, degrees.error], [expected] * 2, 1e-9)
    assert_allclose(models.error, expected[1:3], 1e-6)
    assert path.best(orders) == expected.argmin()


@pytest.mark.thorough
def test_a_classifier_is_scored_by_its_own_loss():
    A, y = problem(0)
    labels, logistic = y > 0, partial(jf.linear.logistic, lam=1.0, intercept=True)
    cv = cross_validate(logistic, A, labels, FOLDS, loss=lambda y, logits: (logits > 0) != y)
    model = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    assert_allclose(cv.scores, 1 + scikit(model, A, labels, FOLDS, "accuracy"))
    assert_array_equal(cv.failed, 0)


@pytest.mark.thorough
def test_float32_stays_float32():
    A, y = (a.astype(np.float32) for a in problem(0))
    cv = cross_validate(jf.linear.ridge, A, y, grid=LAMS)
    assert cv.error.dtype == cv.stderr.dtype == cv.coef.dtype == np.float32
    sets = jf.ensemble.Ensemble(jax.random.key(0), lambda A: A[:, 0], A, 0.1)
    split = sets.bias_variance(jf.linear.lstsq, A)
    assert split.test_error.dtype == split.mean.dtype == np.float32
