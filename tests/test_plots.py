import io

import jax.numpy as jnp
import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats

import jaxfit as jf
from jaxfit import plots

X = np.linspace(0, 4, 20)
Y = 3 * np.exp(-0.5 * X) + np.random.default_rng(0).normal(0, 0.05, 20)
DECAY, START = "a*exp(-k*x)", {"a": 2.0, "k": 1.0}
HOSTILE = r"_cost in $ \frac{ and $"  # mathtext cannot parse it, and legends hide it


@pytest.fixture(autouse=True)
def style_is_left_alone():
    mpl.use("Agg")
    before = dict(mpl.rcParams)
    yield
    pyplot.close("all")
    assert dict(mpl.rcParams) == before


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def descent():
    solver = jf.solvers.SteepestDescent(max_steps=100)
    return jf.minimize(bowl, np.array([3.0, 2.0]), (3.0,), solver=solver, history=True)


def bowl(x, steepness):
    return x[0] ** 2 + steepness * x[1] ** 2


def line(ax, label):
    (found,) = [each for each in ax.lines if each.get_label() == label]
    points = found.get_xydata()
    return points[~np.isnan(points).any(1)].T


def legend(ax):
    return [text.get_text().strip() for text in ax.get_legend().get_texts()]


def test_a_fit_shows_the_used_points_a_smooth_curve_and_scaled_residuals():
    sigma, kept = np.linspace(0.04, 0.06, 20), np.arange(20) != 7
    result = jf.fit(DECAY, X, np.ma.array(Y, mask=~kept), START, sigma=sigma)
    top = result.plot()
    (a, k), bottom = result.params.values(), top.figure.axes[1]
    np.testing.assert_array_equal(top.lines[0].get_xydata().T, [X[kept], Y[kept]])
    grid, curve = line(top, "fit")
    assert len(grid) > 200 and (grid[0], grid[-1]) == (0, 4)
    np.testing.assert_allclose(curve, a * np.exp(-k * grid))
    scaled = (Y - a * np.exp(-k * X)) / sigma
    np.testing.assert_allclose(bottom.lines[-1].get_ydata(), scaled[kept])
    assert (bottom.get_xlabel(), bottom.get_ylabel()) == ("x", "residual / σ")


@pytest.mark.parametrize("kind", ["confidence", "prediction"])
def test_the_band_is_that_of_the_result(ax, kind):
    noise = {"sigma": np.linspace(0.04, 0.06, 20)}
    result = jf.fit(DECAY, X, Y, START, **noise)
    assert f"90% {kind} band" in legend(result.plot(ax, level=0.9, kind=kind))
    x, y = ax.collections[-1].get_paths()[0].vertices.T
    expected = np.array(result.band(X, 0.9, kind, **(noise if kind == "prediction" else {})))
    np.testing.assert_allclose(np.unique(y[x == 0]), expected[:, 0])


def test_a_sum_shows_its_parts(ax):
    result = jf.fit(jf.Model(DECAY) + jf.Model("b*x"), X, Y, {**START, "b": 0.1})
    result.plot(ax, level=None)
    parts = [line(ax, name)[1] for name in result.components(X)]
    assert len(parts) == 2
    np.testing.assert_allclose(sum(parts), line(ax, "fit")[1])


def test_given_axes_are_returned_and_no_figure_is_opened(ax):
    assert jf.fit(DECAY, X, Y, START).plot(ax=ax) is ax
    assert ax.figure.axes == [ax] and not pyplot.get_fignums()


def test_a_model_of_all_of_x_is_drawn_only_at_the_data(ax):
    x = X[::-1]
    result = jf.fit(lambda x, a: a * jnp.cumsum(x), x, Y, [1.0])
    expected = result.params["a"] * np.cumsum(x)[::-1]
    np.testing.assert_allclose(line(result.plot(ax), "fit"), [X, expected])


def test_several_variables_give_measured_against_fitted(ax):
    result = jf.fit("a*u*v", {"u": X, "v": X[::-1]}, Y, [1.0])
    result.plot(ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [result.params["a"] * X * X[::-1], Y])
    assert ax.get_xlabel() == "fitted value"


def test_maps_hold_each_parameter_with_failures_masked():
    rates = np.linspace(0.3, 1.5, 12).reshape(3, 4)
    y = 3 * np.exp(-rates[..., None] * X)
    y[1, 2, 0] = np.nan
    with pytest.warns(jf.FitWarning):
        result = jf.fit_batch(DECAY, X, y, START)
    panels = result.plot()
    assert [panel.get_title() for panel in panels] == ["a", "k"]
    image = panels[1].images[0].get_array()
    np.testing.assert_array_equal(np.argwhere(image.mask), [[1, 2]])
    np.testing.assert_allclose(image.compressed(), rates[~image.mask], 1e-6)
    with pytest.warns(jf.FitWarning):
        (gappy,) = jf.fit_batch(DECAY, X, y[1], START).plot(names=["k"])
    assert gappy.get_xlabel() == "fit (1 failed)"
    (row,) = jf.fit_batch(DECAY, X, y[0], START).plot(names=["k"])
    np.testing.assert_allclose(row.lines[0].get_ydata().astype(float), rates[0], 1e-6)
    cube = jf.fit_batch(DECAY, X, y[::2].reshape(2, 2, 2, 20), START).plot()
    assert sum(bar.get_height() for bar in cube[1].patches) == 8
    with pytest.raises(ValueError, match="1 panels for 2 parameters"):
        result.plot([row])
    with pytest.raises(ValueError, match="some of a, k"):
        result.plot(names=["b"])


def test_a_log_axis_keeps_the_control_and_the_names_of_the_columns(ax):
    dose = pd.Series(np.r_[0, np.geomspace(0.01, 100, 19)], name="dose (µM)")
    response = (dose / (1 + dose) + Y / 99).rename("effect")
    jf.fit("a*x/(k + x)", dose, response, START).plot(ax, level=None)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("dose (µM)", "effect")
    zero, least, next_ = ax.transData.transform([[0, 0], [0.01, 0], [0.1, 0]])[:, 0]
    assert ax.get_xlim()[0] < 0 and least - zero == pytest.approx(next_ - least)


def test_each_output_has_its_own_named_and_smooth_curve(ax):
    def model(x, a, k):
        return jnp.stack([a * jnp.exp(-k * x), a - a * jnp.exp(-k * x)])

    result = jf.fit(model, X, pd.DataFrame([Y, 3 - Y], ["A", "B"]), START, sigma=0.05)
    assert legend(result.plot(ax, level=None)) == ["A", "B"]
    (grid, rise), (a, k) = line(ax, "B"), result.params.values()
    np.testing.assert_allclose(rise, a - a * np.exp(-k * grid))
    np.testing.assert_allclose(np.ptp(ax.collections[0].get_segments(), axis=1)[:, 1], 0.1)
    assert len(grid) > 200


@pytest.mark.thorough
def test_the_species_of_an_ode_are_named(ax):
    model = jf.models.ode({"A": "-k*A", "B": "k*A"}, {"A": "a", "B": 0})
    assert legend(jf.fit(model, X, [Y, 3 - Y], START).plot(ax)) == ["A", "B"]
    assert len(line(ax, "B")[0]) > 200


def test_counts_are_drawn_on_their_edges(ax):
    counts = np.rint(30 * Y[1:])
    result = jf.fit(
        lambda e, a, k: -a * jnp.diff(jnp.exp(-k * e)), X, counts, [900, 1], loss="poisson"
    )
    edges, heights = line(result.plot(ax, level=None), "fit")
    np.testing.assert_allclose(
        [edges[::2], edges[1::2], heights[::2]], [X[:-1], X[1:], result.predict(X)]
    )


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "extended"), [("exp(-k*x)", False), (DECAY, True)])
def test_a_density_is_scaled_to_the_histogram_of_its_events(ax, model, extended):
    events = pd.Series(np.random.default_rng(0).exponential(1, 500) % 4, name="delay")
    jf.fit_density(model, events, range=(0, 4), extended=extended).plot(ax)
    assert ax.get_xlabel() == "delay"
    counts = ax.lines[0].get_ydata()
    assert sum(counts) == 500 == pytest.approx(line(ax, "fit")[1].mean() * len(counts), rel=1e-3)


@pytest.mark.thorough
def test_a_joint_fit_has_a_colour_or_a_panel_for_each_data_set():
    first = jf.Dataset(DECAY, pd.Series(X, name="time"), Y, name="cold")
    alike, unlike = (jf.Dataset(m, X, 2 * Y, name="warm") for m in (DECAY, "b*exp(-k*x)"))
    assert legend(jf.fit_joint([first, alike], separate="a").plot()) == ["cold", "warm"]
    each = jf.fit_joint([first, unlike]).plot()
    assert [(ax.get_title(), ax.get_xlabel()) for ax in each] == [("cold", "time"), ("warm", "x")]
    with pytest.raises(ValueError, match="plot the joint fit"):
        plots.profile(jf.fit_joint([first, unlike])["warm"])


def test_an_impedance_is_a_semicircle_above_the_axis_beside_its_bode_plot():
    omega = np.geomspace(0.01, 100, 20)
    z = 10 / (1 + 1j * omega)
    plane, size, phase = jf.fit("r/(1 + 1j*x*tau)", omega, z, [9, 2]).plot()
    real, minus_imaginary = line(plane, "fit")
    np.testing.assert_allclose(np.hypot(real - 5, minus_imaginary), 5)
    assert plane.get_ylabel() == "−Im y" and (minus_imaginary > 0).all()
    np.testing.assert_allclose(line(size, "data"), [omega, abs(z)])
    np.testing.assert_allclose(line(phase, "data")[1], -np.degrees(np.arctan(omega)))


def test_a_page_shows_the_typical_the_worst_and_the_doubtful():
    y = 3 * np.exp(-X) + np.random.default_rng(0).normal(0, 0.05, (20, 20))
    y[3, 0], y[7] = np.nan, y[7] + np.sin(2 * X)
    with pytest.warns(jf.FitWarning):
        batch = jf.fit_batch(DECAY, X, pd.DataFrame(y, [f"W{i}" for i in range(20)]), START)
    each = plots.page(batch, Figure(), level=None)
    titles = [ax.get_title() for ax in each]
    assert "typical" in titles[0] and titles[3].startswith("W7: worst") and "W3: failed" in titles
    np.testing.assert_array_equal(each[3].lines[0].get_ydata(), y[7])
    assert [ax.get_title() for ax in batch.plot(rows=[5], level=None)] == ["W5"]


def test_the_profile_and_the_contour_of_a_line_are_those_of_its_covariance(ax):
    result = jf.fit("a*x + b + c*x^2", X, Y)
    (panel,) = plots.profile(result, Figure(), names="b")
    np.testing.assert_allclose(line(panel, "profile"), line(panel, "Wald"), 1e-5, 1e-6)
    outline = plots.contour(result, "a", "c", ax, levels=[0.9]).collections[-1].get_paths()[0]
    moves = outline.vertices - [result.params["a"], result.params["c"]]
    rise = np.sum(moves @ np.linalg.inv(result.covariance[::2, ::2]) * moves, 1)
    np.testing.assert_allclose(rise, 2 * stats.f.ppf(0.9, 2, 17), 0.01)
    with pytest.raises(ValueError, match="different ones of a, b, c"):
        plots.contour(result, "a", "a")


def test_every_step_of_steepest_descent_is_drawn_at_right_angles(ax, descent):
    assert plots.path(bowl, {"path": descent}, ax, args=(3.0,)) is ax and ax.get_aspect() == 1
    moves = np.diff(line(ax, "path")).T
    moves /= np.linalg.norm(moves, axis=1, keepdims=True)
    assert len(moves) == descent.steps and abs(np.sum(moves[1:] * moves[:-1], 1)).max() < 1e-10
    (contours,) = ax.collections
    heights = bowl(contours.get_paths()[5].vertices.T, 3.0)
    np.testing.assert_allclose(heights, contours.levels[5], 0.01)


def test_convergence_is_measured_from_the_least_value(ax, descent):
    plots.convergence({"path": descent}, ax, least=-1)
    np.testing.assert_allclose(line(ax, "path")[1, :2], [22, 1 + 21 - 180**2 / (4 * 468)])
    assert ax.get_yscale() == "log"


def test_a_cobweb_alternates_between_the_map_and_the_diagonal(ax):
    corners = line(plots.cobweb(lambda x: x / 2, 8, 2, ax), "iterates")
    np.testing.assert_array_equal(corners, [[8, 8, 4, 4, 2], [8, 4, 4, 2, 2]])


def test_the_front_holds_the_undominated_models(ax):
    plots.pareto([3, 1, 2, 2, 4, 5], [1.0, 5, 6, 4, 1, np.nan], ax)
    np.testing.assert_array_equal(line(ax, "Pareto front"), [[1, 2, 3], [5, 4, 1]])


def test_curves_of_error_mark_their_least_and_use_logarithms_over_decades(ax):
    lams = np.array([0.01, 1, 100])
    plots.bias_variance(lams, [1, 2, 9], [8, 2, 1], ax)
    np.testing.assert_array_equal(line(ax, "bias² + variance")[1], [9, 4, 10])
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")
    folds = plots.cross_validation([1, 2, 3], [[4, 1, 5], [6, 3, 5]])
    assert "least at 2" in legend(folds) and folds.get_xscale() == "linear"
    np.testing.assert_allclose(folds.collections[0].get_segments()[0], [[1, 4], [1, 6]])


def test_failed_folds_and_diverging_orbits_are_drawn(ax):
    errors = [[np.nan] * 3, [3, np.inf, 2], [3, 1, 2]]
    assert "least at 1234 (1 failed)" in legend(plots.cross_validation([1, 2, 1234], errors, ax))
    for hopeless in [[np.nan] * 2], [[1, np.nan], [np.nan, 1]]:
        with pytest.raises(ValueError, match="no setting has a finite error"):
            plots.cross_validation([1, 2], hopeless)
    web = plots.cobweb(lambda x: np.where(x > 10, np.inf, x + 10), 1)
    assert web.get_xlim() == (-0.5, 12.5)


def test_boxes_leave_out_nans_and_forecasts_follow_their_series(ax):
    for samples in {}, {"a": [1, np.inf]}:
        with pytest.raises(ValueError, match="one box, and no infinity"):
            plots.boxes(samples, ax)
    plots.boxes({"a": [1, 2, 3, np.nan]}, ax)
    assert [2, 2] in [list(each.get_ydata()) for each in ax.lines]
    future = plots.forecast([1, 2, 3], [4, 5], interval=([3, 3], [5, 7]))
    np.testing.assert_array_equal(line(future, "forecast"), [[3, 4], [4, 5]])
    assert future.collections[0].get_paths()[0].vertices[:, 1].max() == 7


def test_names_are_drawn_as_text(descent):
    axes = Figure().subplots(6)
    jf.fit(DECAY, X, Y, START).plot(*axes[:2], xlabel=HOSTILE, ylabel=HOSTILE)
    plots.boxes({HOSTILE: Y}, axes[2], xlabel=HOSTILE)
    plots.regularisation_path([1, 2], [[1], [0]], axes[3], names=[HOSTILE])
    plots.convergence({HOSTILE: descent}, axes[4])
    plots.pareto(X, Y, axes[5], xlabel=HOSTILE)
    axes[0].figure.savefig(io.BytesIO())
    assert legend(axes[3]) == legend(axes[4]) == [HOSTILE] == [axes[0].get_ylabel()]
    assert axes[2].get_xticklabels()[0].get_text() == HOSTILE


def test_bad_input_is_named(descent):
    with pytest.raises(ValueError, match=r"coef must have shape \(2, p\), not \(3, 2\)"):
        plots.regularisation_path([1, 2], np.ones((3, 2)))
    with pytest.raises(ValueError, match="history=True"):
        plots.convergence(jf.Solution(descent.x, descent.value, descent.status, descent.steps))
    with pytest.raises(ValueError, match="not a batch"):
        plots.maps(jf.fit(DECAY, X, Y, START))


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")  # a dark pixel may have no minimum
def test_dark_pixels_do_not_take_the_colours_of_a_map():
    rates = np.linspace(0.5, 1.5, 100).reshape(10, 10)
    heights = np.where(np.arange(10) < 4, 0.003, 3)[:, None]
    y = heights * np.exp(-rates[..., None] * X) + np.random.default_rng(0).normal(
        0, 0.01, (10, 10, 20)
    )
    y[0, 0] = 0
    (panel,) = jf.fit_batch(DECAY, X, y, START, bounds={"k": (-1, 30)}).plot(names=["k"])
    np.testing.assert_allclose(panel.images[0].get_clim(), [0.5, 1.5], atol=0.1)
    assert panel.images[0].get_array().mask[0, 0]


def test_a_forecast_continues_the_dates_of_a_series(ax):
    series = pd.Series([1.0, 2, 3], pd.date_range("2024-01-01", periods=3, freq="MS"))
    plots.forecast(series, [4, 5], ax, interval=[[3, 4], [5, 6]])
    assert list(ax.lines[1].get_xdata()) == list(pd.to_datetime(["2024-04-01", "2024-05-01"]))


def test_residuals_with_errors_in_x_are_the_distances_that_were_fitted():
    x, y = [0, 1, 2, 3, 4], [0.5, 2, 7, 8, 13]
    result = jf.fit("a + b*x", x, y, sigma=0.2, sigma_x=0.3)
    curve, below = Figure().subplots(2)
    result.plot(curve, below)
    assert np.sum(below.lines[-1].get_ydata() ** 2) == pytest.approx(result.rss)
