import pickle

import numpy as np
import pytest
from agreement import assert_agrees
from scipy import optimize

import jaxfit as jf

X, T = np.linspace(0, 5, 40), np.linspace(0.2, 3, 15)
DOSE = np.logspace(-3, 2, 12)


def rise(t, a, k):
    return a * (1 - np.exp(-k * t))


def experiments(*batch, sigmas=(None, None)):
    rng = np.random.default_rng(0)
    first = rng.normal(3 * np.exp(-0.7 * X) + 0.5, 0.05, (*batch, X.size))
    second = rng.normal(rise(T, 2000, 0.7), 30, (*batch, T.size))
    return [
        jf.Dataset("a*exp(-k*x) + c", X, first, name="decay", sigma=sigmas[0]),
        jf.Dataset(rise, T, second, name="rise", sigma=sigmas[1]),
    ]


def stacked(residuals, start):
    peer = optimize.least_squares(residuals, start, "3-point", x_scale="jac", ftol=1e-14)
    return peer.x, np.sqrt(np.linalg.inv(peer.jac.T @ peer.jac).diagonal())


def peer_of(sets, first, second):
    def residuals(p):
        decay = p[0] * np.exp(-p[1] * X) + p[2]
        return np.r_[(decay - sets[0].y) / first, (rise(T, p[3], p[1]) - sets[1].y) / second]

    return stacked(residuals, [3, 0.7, 0.5, 2000])


@pytest.mark.parametrize("p0", [None, {"a": 10, "k": 1, "c": 0}])
def test_known_noise_agrees_with_scipy(p0):
    result = jf.fit_joint(sets := experiments(sigmas=(0.05, 30)), p0, separate="a")
    assert result.names == ("a_decay", "k", "c", "a_rise")
    assert_agrees(result, *peer_of(sets, 0.05, 30))


def test_each_set_gets_its_own_noise_level(each_mode):
    result = jf.fit_joint(sets := experiments(), separate="a")
    levels = [*result.noise_parameters.values()]
    assert levels == pytest.approx([0.05, 30], 0.35)
    assert_agrees(result, *peer_of(sets, *levels))
    assert result.log_likelihood == pytest.approx(
        sum(result[n].log_likelihood for n in result.datasets)
    )


def test_sets_with_nothing_in_common_are_their_own_fits():
    result = jf.fit_joint(sets := experiments(), separate=["a", "k"])
    for dataset in sets:
        alone, part = jf.fit(dataset.model, dataset.x, dataset.y), result[dataset.name]
        assert part.params == pytest.approx(alone.params, 1e-6)
        assert part.stderr == pytest.approx(alone.stderr, 1e-3)
        assert (part.rss, part.dof) == pytest.approx((alone.rss, alone.dof))


def test_a_potency_ratio_from_curves_that_reach_only_one_plateau_each():
    def curve(ec50, bottom=5, top=100, hill=1.2):
        return bottom + (top - bottom) / (1 + (ec50 / DOSE) ** hill)

    y = np.random.default_rng(1).normal([curve(0.003), curve(40)], 2)
    model = "bottom + (top - bottom)/(1 + (ec50/x)**hill)"
    sets = [jf.Dataset(model, DOSE, row, name=n, sigma=2) for n, row in zip("st", y, strict=True)]
    result = jf.fit_joint(sets, separate="ec50", tied={"ec50_t": "ratio*ec50_s"})
    peer = stacked(
        lambda p: np.ravel(y - [curve(p[0], *p[2:]), curve(p[0] * p[1], *p[2:])]) / 2,
        [0.003, 1e4, 5, 100, 1.2],
    )
    assert_agrees(result, *peer, ["ec50_s", "ratio", "bottom", "top", "hill"])


def test_one_set_has_the_errors_of_the_whole(tmp_path):
    result = jf.fit_joint(experiments(), separate="a")
    result.save(tmp_path / "joint")
    loaded = jf.load(tmp_path / "joint", ["a*exp(-k*x) + c", rise])
    for part in (
        result["rise"],
        loaded["rise"],
        pickle.loads(pickle.dumps(result["decay"]))._whole.joint["rise"],
    ):
        assert part.stderr["a"] == pytest.approx(result.stderr["a_rise"])
        width = np.diff(part.band([1.0]), axis=0).item() / 2
        assert 2.008 < width / result.derived("a_rise*(1 - exp(-k))").stderr < 2.101  # t for 50, 18
    profile = result.confidence_intervals(method="profile")["a_rise"]
    assert result["rise"].confidence_intervals(method="profile")["a"] == profile


def test_a_batch_is_its_fits():
    batch = jf.fit_joint(sets := experiments(3), separate="a")
    alone = jf.fit_joint(
        [jf.Dataset(d.model, d.x, d.y[2], name=d.name) for d in sets], separate="a"
    )
    assert batch[2].params == pytest.approx(alone.params, 1e-5)
    assert batch["rise"][2].stderr == pytest.approx(alone["rise"].stderr, 1e-3)


@pytest.mark.parametrize(
    "second, options, message",
    [
        ({"name": "decay"}, {}, "name of its own"),
        ({"y": np.full(15, np.nan)}, {}, "in data set 'rise', y has NaN"),
        ({"x": T[:2], "y": [1, 2]}, {}, "give its sigma"),
        ({"y": np.ones((2, 15))}, {}, "same leading axes"),
        ({}, {"separate": "q"}, "separate names 'q'"),
        ({}, {"separate": "a", "tied": {"c": "a/6"}}, "must say whose"),
    ],
)
def test_bad_input_names_its_cause(second, options, message):
    first, other = experiments()
    with pytest.raises(ValueError, match=message):
        jf.fit_joint([first, jf.Dataset(**vars(other) | second)], **options)


def test_a_ratio_is_the_same_whether_it_is_tied_or_derived():
    rng, x = np.random.default_rng(0), np.linspace(0, 4, 9)
    sets = [jf.Dataset("a*exp(-k*x)", x, rng.normal(np.exp(-k * x), 0.02)) for k in (0.5, 1.5)]
    derived = jf.fit_joint(sets, [1, 1, 1], separate="k").derived("k_1/k_0")
    p0 = {"a": 1, "k_0": 1, "ratio": 1}
    tied = jf.fit_joint(sets, p0, separate="k", tied={"k_1": "ratio*k_0"})
    assert (tied.params["ratio"], tied.stderr["ratio"]) == pytest.approx(derived, rel=1e-4)


def test_the_report_counts_every_step_and_shows_no_misfit_that_is_one_by_construction():
    sets = experiments()
    joint = jf.fit_joint(sets, separate=["a", "k"])
    assert joint.steps >= sum(jf.fit(each.model, each.x, each.y).steps for each in sets) > 0
    assert "reduced" not in str(joint)
    assert "reduced" in str(jf.fit_joint(experiments(sigmas=(0.05, 30)), separate="a"))
