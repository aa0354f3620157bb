"""Steps, and curves of growth and of response to a dose."""

from jaxfit.fitting.model import Model
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.model.forms import Formula
from jaxfit.models.curves import POSITIVE, Bounds, curve

_STEPS = {
    "erf": "erfc(-(x - centre)/width)/2",
    "logistic": "expit((x - centre)/width)",
    "arctan": "(0.5 + arctan((x - centre)/width)/pi)",
    "linear": "minimum(maximum((x - centre)/width + 0.5, 0), 1)",
    "sharp": "(x >= centre)",
}


def step(prefix: str = "", *, form: str = "erf") -> Model:
    """A step from zero to the amplitude, half way at the centre. It falls if width is negative.

    With u = (x − centre)/width, `form` is `"erf"`, (1 + erf u)/2; `"logistic"`, 1/(1 + exp(−u));
    `"arctan"`, 1/2 + arctan(u)/π; `"linear"`, a ramp of that width; or `"sharp"`, which has none.
    """
    if form not in _STEPS:
        raise ValueError(f"form must be one of {', '.join(map(repr, _STEPS))}, not {form!r}")
    return curve("step", f"amplitude*{_STEPS[form]}", prefix)


def logistic(prefix: str = "") -> Model:
    """A logistic step: amplitude/(1 + exp(−rate·(x − centre))).

    It is at half height at the centre, and falls if the rate is negative.
    """
    caption = "amplitude/(1 + exp(-rate*(x - centre)))"
    return curve("logistic", "amplitude*expit(rate*(x - centre))", prefix, caption=caption)


def gompertz(prefix: str = "") -> Model:
    """Gompertz growth: amplitude·exp(−exp(−rate·(x − centre))).

    It is steepest at the centre, at 1/e of the amplitude, and falls if the rate is negative.
    """
    # The inner exponential would overflow, and leave no slope, long after the curve is zero.
    formula = "amplitude*exp(-exp(minimum(-rate*(x - centre), 50)))"
    return curve("gompertz", formula, prefix, caption="amplitude*exp(-exp(-rate*(x - centre)))")


def weibull(prefix: str = "") -> Model:
    """Weibull growth: amplitude·(1 − exp(−(x/scale)^shape)).

    It is defined for x ≥ 0, and falls if the shape is negative.
    """
    rise = "-expm1(-exp(minimum(log(x/scale + (x == 0))*shape, 50)))"
    formula = f"amplitude*where(abs(x) > 0, {rise}, shape < 0)"
    return curve("weibull", formula, prefix, caption="amplitude*(1 - exp(-(x/scale)^shape))")


def dose_response(prefix: str = "", *, asymmetric: bool = False) -> Model:
    """The four-parameter logistic: bottom + (top − bottom)/(1 + (ec50/x)^hill).

    x is the dose itself, not its logarithm, and may be zero. hill is negative if the curve falls.

    If it is `asymmetric`, the denominator is (1 + (2^(1/asymmetry) − 1)·(ec50/x)^hill)^asymmetry.
    So ec50 is still the dose that gives half of the response.

    Examples:
        >>> result = jf.fit(jf.models.dose_response(), [0, 1, 3, 9, 27], [100, 91, 55, 19, 11.1])
        >>> [round(value) for value in result.params.values()]
        [10, 100, 3, -2]
    """
    odds = "log(x/ec50 + (x == 0))*hill"
    share, divisor, bounds = f"expit({odds})", "(1 + (ec50/x)^hill)", {}
    if asymmetric:
        share = f"expit({odds} - log(expm1(log(2)/asymmetry)))^asymmetry"
        divisor = "(1 + (2^(1/asymmetry) - 1)*(ec50/x)^hill)^asymmetry"
        bounds = {"asymmetry": POSITIVE}
    formula = f"bottom + (top - bottom)*where(abs(x) > 0, {share}, hill < 0)"
    caption = f"bottom + (top - bottom)/{divisor}"
    return _of_doses("dose_response", formula, prefix, bounds, caption)


def hill(prefix: str = "") -> Model:
    """A dose–response curve: amplitude·xⁿ/(kⁿ + xⁿ).

    It is defined for x ≥ 0 and is at half height at x = k. It falls if n is negative.
    """
    # Through the logarithm no power overflows. At zero it takes its limit.
    formula = "amplitude*where(x == 0, n < 0, expit(n*log(x/k + (x == 0))))"
    return _of_doses("hill", formula, prefix, {}, "amplitude*x^n/(k^n + x^n)")


def michaelis_menten(prefix: str = "") -> Model:
    """A saturating rate: vmax·x/(km + x)."""
    return curve("michaelis_menten", "vmax*x/(km + x)", prefix)


def _of_doses(name: str, formula: str, prefix: str, bounds: Bounds, caption: str) -> Model:
    form = Formula(Expression(formula), ("x",), name, bounds, caption=caption, takes_doses=True)
    return Model(form, prefix=prefix)
